"""`tapgate sync --dry-run`. It materializes nothing, so it is no Dagster run."""

from collections.abc import Sequence
from functools import partial

from tapgate.cli.targets import run_each, streams_by_source
from tapgate.cli.terminal import dry_run_summary, say, watching
from tapgate.core.scopes import Range
from tapgate.project.config.options import ContractOptions, parse_run_contract
from tapgate.project.project import find_project
from tapgate.project.source import Source


def rehearse_sources(targets: Sequence[str], contract: Sequence[str], full_refresh: bool, within: Range | None) -> int:
    project = find_project()
    wanted = streams_by_source(project, targets)
    run_contract = parse_run_contract(contract, "--contract")
    return run_each(
        partial(_rehearse, project.sources[name], streams, run_contract, full_refresh, within)
        for name, streams in wanted.items()
    )


def _rehearse(
    source: Source, names: Sequence[str] | None, contract: ContractOptions, full_refresh: bool, within: Range | None
) -> None:
    with watching(f"Reading {source.name}") as observer:
        destination = source.store.open(source.dataset, observer)
        catalog = source.known_catalog() or source.discover(observer)
        streams = names and [source.stream_id(name, catalog) for name in names]
        report = source.sync(destination, observer, streams, contract, full_refresh, dry_run=True, within=within)
    say(dry_run_summary(report, destination.label, destination.dataset))
    if report.error:
        raise report.error
