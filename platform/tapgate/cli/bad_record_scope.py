"""Whose bad records a command is about: a project's source, or what `tapgate load` wrote."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapgate.cli.progress import Warnings
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.destinations.base import Destination
from tapgate.project.bad_record_filter import parse_since, with_stream_ids
from tapgate.project.project import Project, find_project
from tapgate.project.target_config import target_for


@dataclass(frozen=True)
class BadRecordScope:
    name: str
    destination: Destination
    which: BadRecordFilter
    origin: Project | LoadSettings


def scope_of(
    source: str | None,
    to: str | None,
    dataset: str | None,
    config: Path | None,
    since: str | None,
    contract: str = "",
    **filters: Any,
) -> BadRecordScope:
    which = BadRecordFilter(**filters, since=parse_since(since, "--since"))
    if to or dataset or config:
        target = target_for(to, dataset, source, config, contract)
        destination = open_destination(Address(target.to, target.dataset, Path.cwd(), Warnings()))
        _require_loaded(destination, target.source)
        return BadRecordScope(target.source, destination, which, target.settings)
    if source is None:
        raise ConfigError("No source. Name one of the project's, or give --to and --dataset as for `tapgate load`.")
    project = find_project()
    found = project.source(source)
    destination = found.store.open(found.dataset, Warnings())
    return BadRecordScope(source, destination, with_stream_ids(which, found, destination), project)


def _require_loaded(destination: Destination, source: str) -> None:
    """Refuse a source that was never loaded, as a misspelt name would seem to have no bad records."""
    if not destination.read_source(source).revision and not destination.count_bad_records(source, BadRecordFilter()):
        raise ConfigError(
            f"{destination.label} holds nothing of a source `{source}` in the dataset {destination.dataset}. "
            "Give --to, --dataset and SOURCE as for `tapgate load`; the source defaults to the dataset's name."
        )
