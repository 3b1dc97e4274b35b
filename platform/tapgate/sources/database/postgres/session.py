"""Reading a Postgres database."""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa

from tapgate.core.errors import ConfigError
from tapgate.core.findings import Finding
from tapgate.core.report import Observer
from tapgate.sources.database.base import (
    DatabaseSession,
    DatabaseSettings,
    Fingerprint,
    LogPosition,
    ReplicationOf,
    RowRange,
    SourceColumn,
    SourceTable,
    TableName,
)
from tapgate.sources.database.postgres import late_commits
from tapgate.sources.database.postgres.checks import findings
from tapgate.sources.database.postgres.connection import (
    ATTEMPTS,
    PgConnection,
    begin_snapshot,
    no_snapshot,
    quoted,
)
from tapgate.sources.database.postgres.log import PgLog
from tapgate.sources.database.postgres.rows import read_rows
from tapgate.sources.database.postgres.splits import PgSplits
from tapgate.sources.database.postgres.tables import as_pg_table, read_table_names, read_tables


@contextmanager
def connect(settings: DatabaseSettings, observer: Observer) -> Iterator[DatabaseSession]:
    with closing(PgConnection.to(settings, observer)) as connection:
        yield PgSession(connection, settings, observer)


class PgSession:
    def __init__(self, connection: PgConnection, settings: DatabaseSettings, observer: Observer) -> None:
        self._settings = settings
        self._connection = connection
        self._observer = observer
        self.splits = PgSplits(connection)

    @property
    def database(self) -> str:
        return str(self._connection.value("SELECT current_database()"))

    def tables(self, names: Collection[TableName] | None = None) -> list[SourceTable]:
        return list(read_tables(self._connection, names))

    def table_names(self) -> list[TableName]:
        return read_table_names(self._connection)

    def is_dropped(self, name: TableName) -> bool:
        tables = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
        return not self._connection.rows(f"SELECT 1 FROM {tables} WHERE n.nspname = $1 AND c.relname = $2", *name)

    def snapshot(self, tables: Collection[TableName]) -> None:
        if not any(begin_snapshot(self._connection, tables) for _ in range(ATTEMPTS)):
            raise no_snapshot(self._connection)

    def end_snapshot(self) -> None:
        self._connection.roll_back()

    def recover(self) -> bool:
        return self._connection.recover()

    def rows(
        self, table: SourceTable, columns: Sequence[SourceColumn], where: RowRange | None
    ) -> Generator[pa.RecordBatch]:
        yield from read_rows(self._connection, table.name, columns, [self._from(table, where)])

    def count(self, table: SourceTable, where: RowRange) -> int:
        return int(self._connection.value(f"SELECT count(*) {self._from(table, where)}"))

    def has_repeats(self, table: SourceTable, keys: Sequence[str], where: RowRange | None) -> bool:
        key = ", ".join(map(quoted, keys))
        among = f"WHERE ({key}) IN (SELECT {key} {self._from(table, where)})" if where else ""
        return bool(
            self._connection.rows(
                f"SELECT 1 FROM {quoted(*table.name)} {among} GROUP BY {key} HAVING count(*) > 1 LIMIT 1"
            )
        )

    def highest(self, table: SourceTable, column: SourceColumn, where: RowRange, skip: int = 0) -> str | None:
        name = quoted(column.name)
        finite = f"lower({name}::text) NOT IN ('infinity', '-infinity', 'nan')"
        row = self._connection.printed_row(
            f"SELECT {name} {self._from(table, where)} AND {finite} ORDER BY 1 DESC LIMIT 1 OFFSET {skip:d}"
        )
        return row[0] if row else None

    @property
    def shows_every_transaction(self) -> bool:
        return not late_commits.is_replica(self._connection)

    def open_transactions(self, table: SourceTable, where: RowRange, among: Sequence[str] | None) -> Sequence[str]:
        return late_commits.open_transactions(self._connection, among)

    def fingerprint(
        self, table: SourceTable, columns: Sequence[SourceColumn], where: RowRange, earlier: Fingerprint | None
    ) -> Fingerprint:
        return late_commits.fingerprint(self._connection, table, columns, self._from(table, where), earlier)

    def log(self, owner: str, positions: Sequence[LogPosition]) -> PgLog:
        return PgLog(self._connection, self._settings, owner, positions, self._observer)

    def check(self, replication_of: ReplicationOf, owner: str, positions: Sequence[LogPosition]) -> Iterable[Finding]:
        return findings(self._connection, self.log(owner, positions), replication_of, positions)

    def interrupt(self) -> None:
        self._connection.interrupt()

    def _from(self, table: SourceTable, where: RowRange | None) -> str:
        if where is None:
            return f"FROM {quoted(*table.name)}"
        column = where.column
        if column.sql_type == "money":  # what its literals mean depends on the locale
            raise ConfigError(f"{table.name}: the money column `{column.name}` cannot bound a read. Choose another.")
        cast = "::bigint" if "integer" in column.schema.get("type", ()) else ""  # an end may pass a smaller type
        condition = where.sql(quoted(column.name), lambda end: self._connection.literal(end) + cast)
        if where.or_misfit and column.schema.get("format") in ("date", "date-time"):
            condition += f" OR {quoted(column.name)} < '0001-01-01'"
        if where.or_in_children:
            condition += f" OR tableoid <> {as_pg_table(table).oid}"
        return f"FROM {quoted(*table.name)} WHERE ({condition})"
