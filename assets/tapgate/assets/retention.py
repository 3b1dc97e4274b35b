"""Keep Dagster's record of Tapgate's runs and ticks within `retention`, a little at a time."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import dagster as dg
import msgspec
from sqlalchemy.exc import SQLAlchemyError

from tapgate.assets.dagster_compat import TickStatus, sql_storages
from tapgate.assets.run_history import RecordedRun, RunHistory
from tapgate.project.retention import Retention

# What follows a source's name in the names of its definitions.
_JOBS = ("sync", "discover", "verify", "replay", "dismiss")
_STEPS = ("streams", "catalog", "matches_source", "bad_records", "dismissal")
_TICKING = ("drift", "state", "lag", "schedule", "verify_schedule")
_ASSET_JOB = "__ASSET_JOB"  # Dagster's, for assets that are materialized in the UI or by an automation condition

_DELETED_AT_ONCE = 10
_WEIGHED_AT_ONCE = 100
_SKIPPED_TICKS = timedelta(hours=6)  # a sensor has thousands a day, each with its cursor
_FAILURE_AGING = 0.1  # so Friday's failure is still there on Monday
_FINISHED = (dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED)


class _Ledger(msgspec.Struct):
    """Spares looking at a run twice. Whatever a race loses of it is found out again."""

    pruned_at: float = 0
    sizes: dict[str, int | None] = {}  # by finished run; None for one that is not Tapgate's


def prune(
    context: dg.OpExecutionContext | dg.SensorEvaluationContext, retention: Retention, unless_within: float = 0
) -> None:
    """Delete some of what is past `retention`, unless that was done within those seconds. A failure only warns."""
    instance = context.instance
    if not (retention.applies_to(Path(instance.root_directory)) and (storages := sql_storages(instance))):
        return
    key, now = f"tapgate/retention/{min(retention.sources)}", datetime.now(UTC)
    try:
        text = instance.daemon_cursor_storage.get_cursor_values({key}).get(key, "{}")
        ledger = msgspec.json.decode(text, type=_Ledger)
        if 0 <= now.timestamp() - ledger.pruned_at < unless_within:
            return
        history = RunHistory(instance, *storages)
        for run, created in islice(_Runs(history, retention, ledger.sizes, now).to_delete(), _DELETED_AT_ONCE):
            history.delete(run, created)
        _prune_ticks(instance, retention, now)
        ledger.pruned_at = now.timestamp()
        instance.daemon_cursor_storage.set_cursor_values({key: msgspec.json.encode(ledger).decode()})
    except (SQLAlchemyError, OSError, dg.DagsterError) as error:
        cause = str(getattr(error, "orig", error)).strip().rstrip(".")
        context.log.warning(f"Old runs could not be deleted, as `retention` asks: {cause}. The next run tries again.")


def _names(retention: Retention, endings: tuple[str, ...]) -> set[str]:
    return {f"{source}_{ending}" for source in retention.sources for ending in endings}


class _Runs:
    def __init__(self, history: RunHistory, retention: Retention, sizes: dict[str, int | None], now: datetime) -> None:
        self._history = history
        self._retention = retention
        self._sizes = sizes
        self._now = now
        self._runs = history.of_jobs({*_names(retention, _JOBS), _ASSET_JOB})
        for gone in sizes.keys() - {run.id for run in self._runs}:
            del sizes[gone]

    def to_delete(self) -> Iterator[tuple[dg.DagsterRun, datetime]]:
        """Yield the runs that are too old or have no room, and that nothing needs, oldest first."""
        expired = self._too_old() | self._without_room()
        latest = {(run.job, run.status): run.id for run in reversed(self._runs)}
        succeeded = {run.job: run.created for run in reversed(self._runs) if run.status == dg.DagsterRunStatus.SUCCESS}
        for run in reversed(self._runs):
            if run.id not in expired or self._sizes.get(run.id, 0) is None:
                continue
            if run.status in _FINISHED:
                is_needed = latest[run.job, run.status] == run.id
            else:  # it was killed if a later one has had the source's lock
                is_needed = succeeded.get(run.job, run.created) <= run.created
            if not is_needed and (own := self._own(run)) and not self._history.holds_a_latest(run.id):
                yield own, run.created

    def _too_old(self) -> set[str]:
        days = self._retention.days
        return {run.id for run in self._runs if days and self._now - run.created > timedelta(days)}

    def _without_room(self) -> set[str]:
        if self._retention.megabytes is None:
            return set()
        room, weighed = self._retention.megabytes * 2**20, 0
        runs = sorted((run for run in self._runs if run.status in _FINISHED), key=self._age)
        for index, run in enumerate(runs):
            if run.id not in self._sizes:
                if (weighed := weighed + 1) > _WEIGHED_AT_ONCE:
                    break
                if self._own(run):
                    self._sizes[run.id] = self._history.size(run.id)
            room -= self._sizes[run.id] or 0
            if room < 0:
                return {run.id for run in runs[index:]}
        return set()

    def _age(self, run: RecordedRun) -> timedelta:
        return (self._now - run.created) * (_FAILURE_AGING if run.status == dg.DagsterRunStatus.FAILURE else 1)

    def _own(self, run: RecordedRun) -> dg.DagsterRun | None:
        """Give the run if all its steps are Tapgate's."""
        found = self._history.instance.get_run_by_id(run.id)
        steps = found and found.step_keys_to_execute
        if found and not steps and found.execution_plan_snapshot_id:  # a launched run names only a subset
            steps = self._history.instance.get_execution_plan_snapshot(
                found.execution_plan_snapshot_id
            ).step_keys_to_execute
        if steps and _names(self._retention, _STEPS).issuperset(steps):
            return found
        self._sizes[run.id] = None
        return None


def _prune_ticks(instance: dg.DagsterInstance, retention: Retention, now: datetime) -> None:
    if not (retention.days or retention.megabytes) or instance.schedule_storage is None:
        return
    names = _names(retention, _TICKING)
    for state in instance.all_instigator_state():
        if state.instigator_name not in names:
            continue
        ids = state.instigator_origin_id, state.selector_id
        if state.instigator_type.value == "SENSOR":
            instance.purge_ticks(*ids, (now - _SKIPPED_TICKS).timestamp(), [TickStatus.SKIPPED])
        if retention.days:
            before = (now - timedelta(retention.days)).timestamp()
            instance.purge_ticks(*ids, before)
            logs = Path(instance.storage_directory(), state.repository_selector.repository_name, state.instigator_name)
            for file in logs.glob("*.*"):
                if file.stat().st_mtime < before:
                    file.unlink(missing_ok=True)
