"""The config file of `tapgate load` and `target-tapgate`."""

from dataclasses import dataclass
from pathlib import Path

from tapgate.model.settings import LoadSettings
from tapgate.project.document import read_document
from tapgate.project.environment import Environment
from tapgate.project.options import LoadOptions, Text
from tapgate.project.validation import validate


class _TargetOptions(LoadOptions):
    to: Text | None = None
    dataset: Text | None = None
    source: Text | None = None


@dataclass(frozen=True)
class TargetConfig:
    to: str | None
    dataset: str | None
    source: str | None
    settings: LoadSettings


def read_target_config(path: Path, to: str | None, dataset: str | None, source: str | None) -> TargetConfig:
    """What the command line gives wins over the file."""
    document = read_document(path)
    options = validate(_TargetOptions, document)
    environment = Environment(Path.cwd())
    return TargetConfig(
        to=to or environment.fill(options.to, document.where(("to",))),
        dataset=dataset or environment.fill(options.dataset, document.where(("dataset",))),
        source=source or options.source,
        settings=options.settings(),
    )
