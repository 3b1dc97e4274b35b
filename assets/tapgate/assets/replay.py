"""The job `<source>_replay`."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

import dagster as dg
from pydantic import Field

from tapgate.assets.checks.streams import stored_verdicts
from tapgate.assets.keys import stream_keys
from tapgate.assets.run_outcome import RunOutcome
from tapgate.assets.shared_catalog import sharing_catalog
from tapgate.assets.streams import known_streams, routed_events
from tapgate.core.bad_records import Action, BadRecordFilter, Reason
from tapgate.core.errors import ConfigError
from tapgate.core.report import ReplayReport, StreamReplay
from tapgate.destinations.base import Destination
from tapgate.project.bad_record_filter import parse_since, with_stream_ids
from tapgate.project.config.options import parse_run_contract
from tapgate.project.config.validation import nearest
from tapgate.project.source import Source
from tapgate.resources.contract_check import CONTRACT
from tapgate.resources.io_managers import io_manager_for, store_of
from tapgate.resources.reports import table_metadata


class ReplayConfig(dg.Config):
    streams: list[str] = Field([], description="Only records of these streams.")
    fields: list[str] = Field([], description="Only where one of these dotted fields decided.")
    reasons: list[str] = Field([], description=f"Only for these reasons: {', '.join(get_args(Reason))}.")
    actions: list[str] = Field([], description=f"Only with these actions: {', '.join(get_args(Action))}.")
    ids: list[str] = Field([], description="Only these bad records.")
    load_ids: list[str] = Field([], description="Only records of these loads.")
    since: str = Field("", description="Only from this time on, such as `2025-03-01` (UTC) or `12h`.")
    contract: str = Field("", description="Overrides for this replay: a mode, or such as `columns=evolve`.")
    dry_run: bool = Field(False, description="Log what would happen, and commit nothing.")


def _op_name(source: Source) -> str:
    return f"{source.name}_bad_records"


def replay_job(
    source: Source, run_outcome: RunOutcome, on_report: Callable[[ReplayReport], None] = lambda _: None
) -> dg.JobDefinition:
    """Define the job that replays bad records, without resources."""

    @dg.op(name=_op_name(source), required_resource_keys={source.destination_name}, out={})
    def replay(context: dg.OpExecutionContext, config: ReplayConfig) -> Iterator[Any]:
        with run_outcome.watching(context) as observer, sharing_catalog(context.instance, source):
            contract = parse_run_contract([config.contract], "run config `contract`")
            destination = store_of(getattr(context.resources, source.destination_name)).open(source.dataset, observer)
            which = with_stream_ids(_filter(config), source, destination)
            report = source.replay(destination, observer, which, contract, config.dry_run)
            on_report(report)
            observer.info(_outcome(report, config.dry_run))
            if not config.dry_run:
                yield from _events(source, destination, report)

    return dg.GraphDefinition(f"{source.name}_replay", node_defs=[replay]).to_job(
        description=f"Sends the kept bad records of {source.name} through today's contract.",
        executor_def=dg.in_process_executor,
    )


def replay_command(
    source: Source, which: BadRecordFilter, contract: str, on_report: Callable[[ReplayReport], None]
) -> tuple[Callable[[RunOutcome], dg.JobDefinition], dict[str, Any]]:
    """Return the job and its run config, for a command to execute."""

    def job(run_outcome: RunOutcome) -> dg.JobDefinition:
        bare = replay_job(source, run_outcome, on_report)
        resources = {source.destination_name: io_manager_for(source.store)}
        return dg.Definitions(jobs=[bare], resources=resources).resolve_job_def(bare.name)

    lists = ("ids", "streams", "fields", "reasons", "actions", "load_ids")
    config: dict[str, Any] = {name: list(getattr(which, name)) for name in lists}
    config |= {"since": which.since.isoformat() if which.since else "", "contract": contract}
    return job, {"ops": {_op_name(source): {"config": config}}}


def _filter(config: ReplayConfig) -> BadRecordFilter:
    for name, given, valid in (("reasons", config.reasons, Reason), ("actions", config.actions, Action)):
        if unknown := [word for word in given if word not in get_args(valid)]:
            raise ConfigError(f"run config `{name}`: `{unknown[0]}` is not one. {nearest(unknown[0], get_args(valid))}")
    return BadRecordFilter(
        ids=config.ids,
        streams=config.streams,
        fields=config.fields,
        reasons=config.reasons,
        actions=config.actions,
        load_ids=config.load_ids,
        since=parse_since(config.since, "run config `since`"),
    )


def _counts(replayed: StreamReplay) -> dict[str, int]:
    """Name a replay's counts apart from a sync's, so that the UI does not plot the two as one."""
    return {
        "replay_tried": replayed.tried,
        "replay_replayed": replayed.replayed,
        "replay_trimmed": replayed.trimmed,
        "replay_superseded": replayed.superseded,
        "replay_refused": replayed.refused,
        "replay_left": replayed.left.total(),
    }


def _outcome(report: ReplayReport, dry_run: bool) -> str:
    lines = ["Dry run: nothing is committed."] if dry_run else []
    for stream, replayed in report.streams.items():
        counts = ", ".join(f"{count:,} {name.removeprefix('replay_')}" for name, count in _counts(replayed).items())
        lines.append(f"{stream}: {counts}.")
        lines += [f"{stream}: {count:,} left: {cause}." for cause, count in replayed.left.items()]
    if report.unreadable_lines:
        lines.append(f"Lines of no stream, which stay kept: {report.unreadable_lines:,}.")
    return "\n".join(lines if report.streams or report.unreadable_lines else [*lines, "No kept bad record matches."])


def _events(source: Source, destination: Destination, report: ReplayReport) -> Iterator[Any]:
    known = known_streams(source).keys
    keys = known | stream_keys(source, [stream for stream in report.streams if stream not in known])
    for stream, replayed in report.streams.items():
        key, counts = keys[stream], _counts(replayed)
        if report.load_id and (replayed.replayed or replayed.trimmed):
            table = table_metadata(replayed.report, destination.dataset)
            metadata = {**table, **counts, "destination": destination.label}
            yield dg.AssetMaterialization(key, "Replayed bad records.", metadata)
        else:
            yield dg.AssetObservation(key, "A replay of bad records changed no row.", counts)
    if report.load_id:
        yield from routed_events(source, (replayed.report for replayed in report.streams.values()), destination)
    for stream, verdicts in stored_verdicts(source, destination, report.streams).items():
        yield verdicts[CONTRACT].evaluation(dg.AssetCheckKey(keys[stream], CONTRACT))
