"""BigQuery as a destination."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from tapgate.core.capabilities import Capabilities
from tapgate.core.errors import ConfigError
from tapgate.core.load import Load, Written
from tapgate.destinations.address import Address
from tapgate.destinations.bigquery.jobs import BigQueryJob
from tapgate.destinations.bigquery.service import Service
from tapgate.destinations.bigquery.session import BigQuerySession
from tapgate.destinations.bigquery.staging import BigQueryStaging
from tapgate.destinations.metered import MARKED_TABLES, Marks
from tapgate.destinations.retry import retried
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import SqlSession
from tapgate.schema.names import Naming

T = TypeVar("T")

_MOST_TABLES = 100 - 4  # that a transaction may change, less our own


def at(address: Address) -> "BigQuery":
    return BigQuery(Service(address))


class BigQuery(SqlDestination):
    naming = Naming(
        max_bytes=300,
        ascii_only=True,
        banned_prefixes=(
            *("_table_", "_file_", "_partition", "_row_timestamp", "__root__", "_colidentifier"),
            *("_change_sequence_number", "_change_type", "_change_timestamp"),
        ),
    )
    capabilities = Capabilities(
        null_items=False,
        null_lists=False,
        json_as_spelt=False,
        required_fields=True,
        partitions=True,
        message_bytes=14 * 2**20,  # an Avro block may have 16 MB
        columns=9_990,
        # 960 commits a day: inside a table's 1,500 updates and, at 100 tables each, a project's 100,000 load jobs.
        checkpoint_seconds=90,
    )

    marks_seconds = 0.0  # its metadata is free

    def __init__(self, service: Service) -> None:
        super().__init__(service.address, service.label)
        self._service = service
        self._staging = BigQueryStaging(service)
        self._scripts: dict[str, BigQueryJob] = {}

    def connect(self, write: bool) -> AbstractContextManager[SqlSession]:
        return nullcontext(BigQuerySession(self._service, self._staging, self._scripts, self._warn_once))

    def marks(self) -> Marks:
        def look() -> Marks:
            tables = filter(None, map(self._service.table, MARKED_TABLES))
            return Marks.of({table.table_id: f"{table.modified} {table.num_rows}" for table in tables})

        return retried(look, self.address, self.label)

    def commit(self, load: Load) -> dict[str, Written]:
        changed = [part for part in load.tables if part.rows.count or part.removes or part.rekeys or part.row_ops]
        if (count := sum(1 + len(part.layout.children) for part in changed)) > _MOST_TABLES:
            raise ConfigError(
                f"This load changes {count} tables, and one BigQuery transaction has room for {_MOST_TABLES}, so it "
                "was not stored. Share the streams out among several sources with `select`, or sync fewer at a time."
            )
        return super().commit(load)

    def _using(self, work: Callable[[SqlSession], T], write: bool = False) -> T:
        try:
            return super()._using(work, write)
        finally:
            if write:
                self._staging.clear()
