"""Weigh and delete what Dagster has recorded of a run, in SQLite or on a server."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import dagster as dg
import sqlalchemy as sa

from tapgate.assets.dagster_compat import TABLES, SqlEventLogStorage, SqliteEventLogStorage, SqlRunStorage

_RUNS, _SNAPSHOTS = TABLES["runs"], TABLES["snapshots"]
_EVENTS, _TAGS = TABLES["event_logs"], TABLES["asset_event_tags"]
_ASSETS, _CHECKS = TABLES["asset_keys"], TABLES["asset_check_executions"]

_Type = dg.DagsterEventType
_NO_RUN = ""  # the run of what sensors and the daemon report
_BYTES_A_CHARACTER = 2  # of an event: with its tags, its check's execution, the indexes and the pages' slack
_BYTES_A_RUN = 4_096
_IDS_A_STATEMENT = 500


class RecordedRun(NamedTuple):
    id: str
    job: str
    status: dg.DagsterRunStatus
    created: datetime


@dataclass(frozen=True)
class RunHistory:
    instance: dg.DagsterInstance
    runs: SqlRunStorage
    events: SqlEventLogStorage

    def of_jobs(self, jobs: Collection[str]) -> list[RecordedRun]:
        """List the runs of those jobs, newest first."""
        query = sa.select(_RUNS.c.run_id, _RUNS.c.pipeline_name, _RUNS.c.status, _RUNS.c.create_timestamp)
        with self.runs.connect() as connection:
            rows = connection.execute(query.where(_RUNS.c.pipeline_name.in_(jobs)).order_by(_RUNS.c.id.desc())).all()
        return [
            RecordedRun(id, job, dg.DagsterRunStatus(status), at.replace(tzinfo=UTC)) for id, job, status, at in rows
        ]

    def size(self, run_id: str) -> int:
        """Estimate the bytes that the run takes."""
        query = sa.select(sa.func.sum(sa.func.length(_EVENTS.c.event))).where(_EVENTS.c.run_id == run_id)
        with self.events.index_connection() as connection:
            characters = int(connection.execute(query).scalar() or 0)
        files = [*self._event_files(run_id), *self._logs(run_id).rglob("*")]
        return _BYTES_A_RUN + _BYTES_A_CHARACTER * characters + sum(file.stat().st_size for file in files)

    def holds_a_latest(self, run_id: str) -> bool:
        """Tell whether the run is an asset's latest, or has its latest materialization or a check's latest result."""
        later, later_check = _EVENTS.alias(), _CHECKS.alias()
        materializations = sa.select(_EVENTS.c.id).where(
            _EVENTS.c.run_id == run_id,
            # By an expression, or SQLite would go through every materialization by the index on their type.
            sa.func.lower(_EVENTS.c.dagster_event_type) == _Type.ASSET_MATERIALIZATION.value.lower(),
            ~_has_successor(later),
        )
        results = sa.select(_CHECKS.c.id).where(
            _CHECKS.c.id.in_(_executions_of(run_id)),
            _CHECKS.c.execution_status != "PLANNED",
            ~sa.exists().where(
                later_check.c.asset_key == _CHECKS.c.asset_key,
                later_check.c.check_name == _CHECKS.c.check_name,
                later_check.c.id > _CHECKS.c.id,
                later_check.c.execution_status != "PLANNED",
            ),
        )
        assets = sa.select(_ASSETS.c.id).where(_ASSETS.c.last_run_id == run_id)
        with self.events.index_connection() as connection:
            return any(connection.execute(query.limit(1)).first() for query in (assets, materializations, results))

    def delete(self, run: dg.DagsterRun, created: datetime) -> None:
        """Delete all of the run. Dagster's own way leaves its files, its checks' executions and its snapshots.

        The run's row goes last, so that the next try finds what an interrupted one has left.
        """
        self._delete_observations(run.run_id, created)
        with self.events.index_connection() as connection:
            _delete(connection, _CHECKS.c.id, connection.scalars(_executions_of(run.run_id)).all())
            ids = connection.scalars(sa.select(_EVENTS.c.id).where(_EVENTS.c.run_id == run.run_id)).all()
            _delete_events(connection, ids)
        for file in self._event_files(run.run_id):
            file.unlink(missing_ok=True)
        self.instance.compute_log_manager.delete_logs(prefix=[run.run_id])
        shutil.rmtree(self._logs(run.run_id), ignore_errors=True)  # a command's instance has no manager for these
        self.runs.delete_run(run.run_id)
        with self.runs.connect() as connection:
            for snapshot in filter(None, (run.job_snapshot_id, run.execution_plan_snapshot_id)):
                is_used = sa.exists().where(_RUNS.c.run_body.contains(snapshot))
                connection.execute(_SNAPSHOTS.delete().where(_SNAPSHOTS.c.snapshot_id == snapshot, ~is_used))

    def _delete_observations(self, run_id: str, before: datetime) -> None:
        """Delete what sensors had observed of the run's assets by then, except for each one's latest."""
        with self.events.index_connection() as connection:
            keys = set(connection.scalars(sa.select(_EVENTS.c.asset_key).where(_EVENTS.c.run_id == run_id))) - {None}
        query = sa.select(_EVENTS.c.id).where(
            _EVENTS.c.run_id == _NO_RUN,
            _EVENTS.c.asset_key.in_(keys),
            _EVENTS.c.dagster_event_type.in_([_Type.ASSET_OBSERVATION.value, _Type.FRESHNESS_STATE_CHANGE.value]),
            _EVENTS.c.timestamp < before.replace(tzinfo=None),
            _has_successor(_EVENTS.alias()),
        )
        with self.events.index_connection() as connection:
            ids = connection.scalars(query).all()
            _delete_events(connection, ids)
        if ids and isinstance(self.events, SqliteEventLogStorage):  # which has each of them twice
            with self.events.run_connection(_NO_RUN) as connection:
                _delete_events(connection, connection.scalars(query).all())

    def _event_files(self, run_id: str) -> list[Path]:
        if not isinstance(self.events, SqliteEventLogStorage):
            return []
        files = (Path(self.events.path_for_shard(run_id) + suffix) for suffix in ("", "-wal", "-shm"))
        return [file for file in files if file.exists()]

    def _logs(self, run_id: str) -> Path:
        return Path(self.instance.storage_directory(), run_id)


def _has_successor(later: sa.FromClause) -> sa.Exists:
    return sa.exists().where(
        later.c.asset_key == _EVENTS.c.asset_key,
        later.c.dagster_event_type == _EVENTS.c.dagster_event_type,
        later.c.id > _EVENTS.c.id,
    )


def _executions_of(run_id: str) -> sa.Select[int]:
    """Select only their ids, which an index has, as the rows are large and no index starts with the run."""
    executions = _CHECKS.alias()
    return sa.select(executions.c.id).where(executions.c.run_id == run_id)


def _delete_events(connection: sa.Connection, ids: Sequence[int]) -> None:
    _delete(connection, _TAGS.c.event_id, ids)
    _delete(connection, _EVENTS.c.id, ids)


def _delete(connection: sa.Connection, column: sa.Column[int], ids: Sequence[int]) -> None:
    for start in range(0, len(ids), _IDS_A_STATEMENT):
        connection.execute(column.table.delete().where(column.in_(ids[start : start + _IDS_A_STATEMENT])))
