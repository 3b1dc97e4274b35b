"""All that Tapgate takes from Dagster's private modules. Check this file before you raise the cap on its version."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import dagster as dg
import sqlalchemy
from dagster._check import CheckError
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.unresolved_asset_job_definition import UnresolvedAssetJobDefinition
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus
from dagster._core.launcher.sync_in_memory_run_launcher import SyncInMemoryRunLauncher
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus
from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._utils.schedules import get_next_cron_tick

__all__ = [
    "CheckError",
    "CheckRunHealthResult",
    "DefinitionsLoadContext",
    "DefinitionsLoadType",
    "KeptOpenEventLog",
    "SyncInMemoryRunLauncher",
    "UnresolvedAssetJobDefinition",
    "WorkerStatus",
    "get_next_cron_tick",
    "last_evaluation",
]

_BUSY_SECONDS = 60


def last_evaluation(instance: dg.DagsterInstance, check: dg.AssetCheckKey) -> dg.AssetCheckEvaluation | None:
    ended = {AssetCheckExecutionRecordStatus.SUCCEEDED, AssetCheckExecutionRecordStatus.FAILED}
    records = instance.event_log_storage.get_asset_check_execution_history(check, limit=1, status=ended)
    return records[0].evaluation if records else None


class KeptOpenEventLog(SqliteEventLogStorage):
    """Dagster's default event log, with the same files, but with its databases kept open.

    Dagster's own opens them anew for every event, which doubles the time of a sync of 50 small streams.
    """

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        super().__init__(base_dir, inst_data)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        return cls(inst_data=inst_data, **config_value)

    def run_connection(self, run_id: str | None = None) -> Any:
        assert run_id is not None
        return self._connection(run_id)

    def index_connection(self) -> Any:
        return self._connection("index")

    def dispose(self) -> None:
        super().dispose()
        while self._engines:
            self._engines.popitem()[1].dispose()

    @contextmanager
    def _connection(self, shard: str) -> Iterator[sqlalchemy.Connection]:
        if shard not in self._engines:
            with super().run_connection(shard):  # creates the tables
                url = self.conn_string_for_shard(shard)
            self._engines[shard] = sqlalchemy.create_engine(url, connect_args={"timeout": _BUSY_SECONDS})
        with self._engines[shard].begin() as connection:
            yield connection
