"""The config file of `tapgate load` and `target-tapgate`."""

from pathlib import Path

from tapgate.core.settings import LoadSettings
from tapgate.project.config.document import Document, read_document
from tapgate.project.config.environment import Environment
from tapgate.project.config.options import LoadOptions, parse_run_contract
from tapgate.project.config.transform_options import with_keys_filled
from tapgate.project.config.validation import Text, validate
from tapgate.project.contracts.file import settings_under_contract


class _TargetOptions(LoadOptions):
    to: Text | None = None
    dataset: Text | None = None
    source: Text | None = None
    complete: bool = False


def read_options(
    to: str | None, dataset: str | None, source: str | None, file: Path | None, contract: str
) -> tuple[str | None, str | None, str | None, LoadSettings, bool]:
    document = read_document(file) if file else Document("", {})
    options = validate(_TargetOptions, document)
    environment = Environment(Path.cwd())
    to = to or environment.fill(options.to, document.where(("to",)))
    dataset = dataset or environment.fill(options.dataset, document.where(("dataset",)))
    source = source or options.source or dataset
    run_contract = parse_run_contract([contract], "--contract")
    settings = settings_under_contract(options, Path.cwd(), source or "", run_contract)
    settings = with_keys_filled(settings, environment, document.where(("transforms",)))
    return to, dataset, source, settings, options.complete
