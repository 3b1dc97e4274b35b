"""What `tapgate load` and `target-tapgate` load into, and how: flags, the config file and the contract file."""

from dataclasses import dataclass
from pathlib import Path

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings


@dataclass(frozen=True)
class TargetConfig:
    to: str
    dataset: str
    source: str
    settings: LoadSettings
    is_complete: bool  # the user vouches that the tap has ended well


def target_for(
    to: str | None, dataset: str | None, source: str | None, config_file: Path | None, contract: str = ""
) -> TargetConfig:
    """Combine the flags, the config file and the contract file.

    What the command line gives wins over the file. `contract` is spelt as for `--contract`.
    """
    if config_file or contract or Path("contracts").exists():
        from tapgate.project.config.target_options import read_options  # pydantic is slow to import

        to, dataset, source, settings, is_complete = read_options(to, dataset, source, config_file, contract)
    else:
        settings, is_complete = LoadSettings(), False
    if not to:
        raise ConfigError("No destination. Give --to, or `to` in the config file, such as duckdb:///warehouse.duckdb.")
    if not dataset:
        raise ConfigError("No dataset. Give --dataset, or `dataset` in the config file: the schema to load into.")
    return TargetConfig(to, dataset, source or dataset, settings, is_complete)
