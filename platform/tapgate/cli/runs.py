"""`tapgate discover` and `tapgate sync`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import dagster as dg

from tapgate.assets.attempts import record_failure
from tapgate.assets.checks.drift import headline
from tapgate.assets.jobs import discovery_job, discovery_run_config, sync_job, sync_run_config
from tapgate.assets.keys import stream_keys
from tapgate.assets.schedule import source_schedule
from tapgate.assets.shared_catalog import fetch_catalog, sharing_catalog
from tapgate.cli.recorded_run import JobRequest, execute, open_instance
from tapgate.cli.targets import run_each, streams_by_source
from tapgate.cli.terminal import Warnings, counted, one_line, say, summary, table
from tapgate.core.errors import ConfigError, TapgateError
from tapgate.project.config.options import parse_run_contract
from tapgate.project.drift_review import Review, pause_reason, way_out
from tapgate.project.project import find_project
from tapgate.project.source import Source
from tapgate.singer.catalog import Catalog


def discover_sources(name: str | None, accept: bool) -> int:
    if accept and not name:
        raise ConfigError("--accept is for one source at a time. Name it: `tapgate discover SOURCE --accept`.")
    project = find_project()
    sources = [project.source(name)] if name else list(project.all_sources().values())
    with open_instance(project) as instance:
        return run_each(partial(_discover_and_list, instance, source, accept) for source in sources)


def sync_sources(targets: Sequence[str], contract: Sequence[str], full_refresh: bool, within: str) -> int:
    project = find_project()
    wanted = streams_by_source(project, targets)
    parse_run_contract(contract, "--contract")
    for name in wanted:
        source_schedule(project.sources[name])  # refuses a bad one here, and not only when the UI loads
    with open_instance(project) as instance:
        return run_each(
            partial(_sync, instance, project.sources[name], streams, ",".join(contract), full_refresh, within)
            for name, streams in wanted.items()
        )


def _discover(instance: dg.DagsterInstance, source: Source, accept: bool = False) -> Catalog:
    request = JobRequest(
        f"Discovering {source.name}", partial(discovery_job, source), discovery_run_config(source, accept)
    )
    run_outcome = execute(instance, request)
    if run_outcome.error:
        raise run_outcome.error
    assert run_outcome.catalog is not None
    if run_outcome.review:
        _show_drift(source, run_outcome.review, accept)
    return run_outcome.catalog


def _show_drift(source: Source, review: Review, accept: bool) -> None:
    if review.finding and review.is_current:
        say(headline(source.name, review.finding))
        for change in review.finding.changes:
            kind = "breaking" if change.breaking else "additive"
            say(one_line(f"  {kind}  {change.stream}: {change.text}; {change.consequence}"))
        say(f"{way_out(source.name)}\n" if review.finding.paused else "")
    elif accept:
        say(f"{source.name} has no change to accept.\n")


def warn_if_paused(source: Source) -> None:
    with suppress(TapgateError):  # the run itself waits for the destination, or says what is wrong with it
        if reason := pause_reason(source.store.open(source.dataset, wait_seconds=0), source.name):
            say(f"Warning: {one_line(reason)} This run goes ahead.", sys.stderr)


def _discover_and_list(instance: dg.DagsterInstance, source: Source, accept: bool) -> None:
    catalog = _discover(instance, source, accept)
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
            method += f" ({chosen.unsuited})" if chosen.unsuited else ""
            rows.append([stream, key.to_user_string(), ", ".join(chosen.keys) or "-", method or "-"])
        else:
            rows.append([stream, "(not selected)", "", ""])
    say("\n".join(table(rows, left=range(4))))


def source_catalog(instance: dg.DagsterInstance, source: Source) -> Catalog:
    """Give the catalog, and discover it if no machine has."""
    fetch_catalog(instance, source)
    return source.known_catalog() or _discover(instance, source)


def catalog_to_sync(instance: dg.DagsterInstance, source: Source, names: Sequence[str] | None) -> Catalog:
    """Give the catalog. A run finds new tables by itself, but not one that the command or the settings name."""
    try:
        catalog = source_catalog(instance, source)
    except TapgateError as error:
        record_failure(instance, source, error)
        raise
    with suppress(ConfigError):
        named_streams(source, catalog, names)
        return catalog
    with sharing_catalog(instance, source):
        update = source.with_new_tables(catalog, source.store.open(source.dataset), Warnings())
    for problem in update.errors:
        say(f"Warning: {problem}", sys.stderr)
    return update.catalog


def named_streams(source: Source, catalog: Catalog, names: Sequence[str] | None) -> list[str]:
    """Give the ids of the streams that the user names, which must be selected."""
    selected = source.select(catalog).streams
    streams = list(dict.fromkeys(source.stream_id(name, catalog) for name in names or ()))
    if unselected := [stream for stream in streams if stream not in selected]:
        raise ConfigError(f"{source.where('select')}: leaves out {', '.join(unselected)}. Select it, to sync it.")
    return streams


def _sync(
    instance: dg.DagsterInstance,
    source: Source,
    names: Sequence[str] | None,
    contract: str,
    full_refresh: bool,
    within: str,
) -> None:
    destination = source.store.open(source.dataset)  # a bad URL should not wait for a tap to be installed
    catalog = catalog_to_sync(instance, source, names)
    warn_if_paused(source)
    streams = named_streams(source, catalog, names)
    keys = stream_keys(source, catalog.streams)
    request = JobRequest(
        title=f"Syncing {source.name}",
        job=partial(sync_job, source),
        config=sync_run_config(source, contract, full_refresh, within),
        assets=[keys[stream] for stream in streams] or None,
    )
    run_outcome = execute(instance, request)
    if run_outcome.report:
        say(summary(run_outcome.report, destination.label, destination.dataset))
    if run_outcome.error:
        raise run_outcome.error
