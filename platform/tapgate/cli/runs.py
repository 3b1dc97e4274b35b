"""`tapgate discover` and `tapgate sync`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import dagster as dg

from tapgate.assets.jobs import discovery_job, source_schedule, sync_job, sync_run_config
from tapgate.assets.keys import stream_keys
from tapgate.cli.recorded import Request, execute, open_instance
from tapgate.cli.summary import summary
from tapgate.cli.targets import streams_by_source
from tapgate.cli.text import counted, say, show_error, table
from tapgate.model.errors import ConfigError, TapgateError
from tapgate.project.options import parse_run_contract
from tapgate.project.project import find_project
from tapgate.project.source import Source
from tapgate.singer.catalog import Catalog


def discover_sources(name: str | None) -> int:
    project = find_project()
    sources = [project.source(name)] if name else list(project.all_sources().values())
    with open_instance(project) as instance:
        return _each(partial(_discover_and_list, instance, source) for source in sources)


def sync_sources(targets: Sequence[str], contract: Sequence[str], full_refresh: bool) -> int:
    project = find_project()
    wanted = streams_by_source(project, targets)
    parse_run_contract(contract, "--contract")
    for name in wanted:
        source_schedule(project.sources[name])  # refuses a bad one here, and not only when the UI loads
    with open_instance(project) as instance:
        return _each(
            partial(_sync, instance, project.sources[name], streams, ",".join(contract), full_refresh)
            for name, streams in wanted.items()
        )


def _each(runs: Iterable[Callable[[], None]]) -> int:
    """One source's failure does not hold up the next. Gives the highest exit code."""
    worst = 0
    for number, run in enumerate(runs):
        if number:
            say("")
        try:
            run()
        except TapgateError as error:
            show_error(error)
            worst = max(worst, error.exit_code)
    return worst


def _discover(instance: dg.DagsterInstance, source: Source) -> Catalog:
    witness = execute(instance, Request(f"Discovering {source.name}", partial(discovery_job, source)))
    if witness.error:
        raise witness.error
    assert witness.catalog is not None
    return witness.catalog


def _discover_and_list(instance: dg.DagsterInstance, source: Source) -> None:
    catalog = _discover(instance, source)
    try:
        selected = source.select(catalog).streams
    except ConfigError:
        say("\n".join(table([["stream"], *([stream] for stream in sorted(catalog.streams))], left=[0])))
        raise
    say(f"{source.name}: {counted(len(catalog.streams), 'stream')}, {len(selected):,} selected\n")
    rows = [["stream", "asset", "keys", "replication"]]
    for stream, key in sorted(stream_keys(source, catalog.streams).items()):
        if chosen := selected.get(stream):
            method = " by ".join(filter(None, [chosen.replication, chosen.replication_key]))
            rows.append([stream, key.to_user_string(), ", ".join(chosen.keys) or "-", method or "-"])
        else:
            rows.append([stream, "(not selected)", "", ""])
    say("\n".join(table(rows, left=range(4))))


def _sync(
    instance: dg.DagsterInstance, source: Source, names: Sequence[str] | None, contract: str, full_refresh: bool
) -> None:
    destination = source.store.open(source.dataset)  # a bad URL should not wait for a tap to be installed
    catalog = source.known_catalog()
    if catalog is None:
        catalog = _discover(instance, source)
    selected = source.select(catalog).streams
    streams = list(dict.fromkeys(source.stream_id(name, catalog) for name in names or ()))
    if unselected := [stream for stream in streams if stream not in selected]:
        raise ConfigError(f"{source.where('select')}: leaves out {', '.join(unselected)}. Select it, to sync it.")
    keys = stream_keys(source, catalog.streams)
    request = Request(
        title=f"Syncing {source.name}",
        job=partial(sync_job, source),
        config=sync_run_config(source, contract, full_refresh),
        assets=[keys[stream] for stream in streams] or None,
    )
    witness = execute(instance, request)
    if witness.report:
        say(summary(witness.report, destination.label, destination.dataset))
    if witness.error:
        raise witness.error
