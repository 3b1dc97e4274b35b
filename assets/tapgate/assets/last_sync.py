"""How the last run that was to sync a source went, as far as Dagster knows."""

from dataclasses import dataclass
from typing import Any, Literal

import dagster as dg

from tapgate.assets.jobs import sync_job_name
from tapgate.assets.shared_catalog import runs_are_local
from tapgate.assets.streams import known_streams, sync_op_name
from tapgate.project.source import Source

# A run that never got going would otherwise hold the sensors up for good.
PATIENCE_SECONDS = 3_600

_START, _SUCCESS, _FAILURE = (
    dg.DagsterEventType.STEP_START,
    dg.DagsterEventType.STEP_SUCCESS,
    dg.DagsterEventType.STEP_FAILURE,
)
_CUT_SHORT = ("DagsterExecutionInterruptedError", "ChildProcessCrashException", "KeyboardInterrupt")

Status = Literal["going", "ended", "cancelled", "killed"]


@dataclass(frozen=True)
class LastSync:
    status: Status
    config: dict[str, Any] | None = None  # with which to take it up again, as is `assets`
    assets: list[dg.AssetKey] | None = None  # None for all of the source's


def last_sync(instance: dg.DagsterInstance, source: Source, now: float) -> LastSync | None:
    """Find the source's latest sync. Ask only while no run holds the source's lock."""
    known = known_streams(source)
    keys = {known.keys[stream] for stream in known.selected}
    records = list(instance.get_run_records(dg.RunsFilter(job_name=sync_job_name(source)), limit=1))
    # Other jobs may hold the source's assets, as that of "Materialize all" does.
    if ids := {
        id for asset in instance.get_asset_records(list(keys)) if keys and (id := asset.asset_entry.last_run_id)
    }:
        records += instance.get_run_records(dg.RunsFilter(run_ids=list(ids)), limit=1)
    if not records:
        return None
    record = max(records, key=lambda run_record: run_record.storage_id)
    run, step = record.dagster_run, sync_op_name(source)
    status = _status(instance, run, step, is_old=now - record.create_timestamp.timestamp() > PATIENCE_SECONDS)
    assets = keys if run.asset_selection is None else keys & run.asset_selection
    if keys and not assets:  # it ran only checks, or streams that are gone
        return LastSync("ended" if status == "killed" else status)
    if run.is_success:
        return LastSync(status)
    ops: Any = run.run_config.get("ops") or {}
    return LastSync(
        status, {"ops": {step: ops[step]}} if step in ops else None, None if assets == keys else sorted(assets)
    )


def _status(instance: dg.DagsterInstance, run: dg.DagsterRun, step: str, is_old: bool) -> Status:
    if run.is_success:
        return "ended"
    if run.status in (dg.DagsterRunStatus.CANCELED, dg.DagsterRunStatus.CANCELING):
        return "cancelled"
    records = instance.get_records_for_run(run.run_id, of_type={_START, _SUCCESS, _FAILURE}).records
    events = [
        logged.event_log_entry.get_dagster_event() for logged in records if logged.event_log_entry.step_key == step
    ]
    if not events:
        return "ended" if run.is_finished or is_old else "going"
    if events[-1].event_type == _START:
        # The lock of a run on another machine cannot be seen from here, so there only Dagster can tell.
        # Nothing tells it of a killed command, which no launcher started.
        is_abandoned = run.remote_job_origin is None and is_old
        return "killed" if run.is_finished or is_abandoned or runs_are_local(instance) else "going"
    error = getattr(events[-1].event_specific_data, "error", None)
    return "killed" if error and error.cls_name in _CUT_SHORT else "ended"
