"""Dagster's default event log, written faster. The files are the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import sqlalchemy
from dagster._core.storage.event_log import SqliteEventLogStorage

_BUSY_SECONDS = 60


class KeptOpenEventLog(SqliteEventLogStorage):
    """Dagster's own opens each database anew for every event, which is most of the time of a sync of many streams."""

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
