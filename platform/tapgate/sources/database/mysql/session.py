"""Reading a MySQL or MariaDB server."""

import struct
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.findings import Finding
from tapgate.core.report import Observer
from tapgate.schema.scalars import NUMBER_TEXT
from tapgate.sources.database.base import (
    ChangeLog,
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
from tapgate.sources.database.mysql.binlog.log import Binlog
from tapgate.sources.database.mysql.checks import NO_RIGHT_IN_DATABASE, ServerCheck, grant_of_database
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError, quoted
from tapgate.sources.database.mysql.login import login_of
from tapgate.sources.database.mysql.snapshot import begin_snapshot
from tapgate.sources.database.mysql.splits import MySqlSplits
from tapgate.sources.database.mysql.tables import (
    BYTES,
    FLOAT,
    GEOMETRY,
    JSON,
    MOST_DIGITS,
    MySqlType,
    checksum_of,
    kind_of,
    read_rows,
    read_table_names,
    read_tables,
)
from tapgate.sources.database.mysql.waits import Patience

_NO_SUCH_TABLE = (1049, 1146)


@contextmanager
def connect(settings: DatabaseSettings, observer: Observer) -> Iterator[DatabaseSession]:
    for name, value in (("publication", settings.publication), ("slot", settings.slot)):
        if value is not None:
            raise ConfigError(
                f"`database.{name}` is only for Postgres: MySQL and MariaDB keep nothing for a reader of their binlog. "
                "Remove it."
            )
    login = login_of(settings.url, Patience(settings.timeout_seconds, observer))
    try:
        connection = MySqlConnection(login)
    except ServerError as error:
        if error.code != NO_RIGHT_IN_DATABASE:
            raise
        with MySqlConnection(replace(login, database="")) as outside:
            sql = grant_of_database(outside, login.database)
            needs = ServerCheck(outside).needs_of_the_log() if settings.checks_log else []
        lacking = [need for need in needs if need.status == "failed"]
        others = "".join(f"\n{need.subject}: {need.message}" for need in lacking)
        refusal = SourceError(f"{error} If that is the database, an administrator runs: {sql}{others}")
        refusal.sql = (sql, *(statement for need in lacking for statement in need.sql))
        raise refusal from None
    with connection:
        yield MySqlSession(connection, observer)


class MySqlSession:
    def __init__(self, connection: MySqlConnection, observer: Observer) -> None:
        self._connection, self._observer = connection, observer
        self.splits = MySqlSplits(connection, observer)

    @property
    def database(self) -> None:
        """Give None, as each schema is a database of its own."""

    def tables(self, names: Collection[TableName] | None = None) -> list[SourceTable]:
        return read_tables(self._connection, names)

    def table_names(self) -> list[TableName]:
        return read_table_names(self._connection)

    def is_dropped(self, name: TableName) -> bool:
        try:
            self._connection.rows(f"SHOW CREATE TABLE {quoted(*name)}")
        except ServerError as error:
            return error.code in _NO_SUCH_TABLE
        return False

    def snapshot(self, tables: Collection[TableName]) -> None:
        begin_snapshot(self._connection, tables)

    def end_snapshot(self) -> None:
        self._connection.close_helpers()
        if self._connection.is_open:
            self._connection.rows("ROLLBACK")

    def recover(self) -> bool:
        return self._connection.recover()

    def rows(
        self, table: SourceTable, columns: Sequence[SourceColumn], where: RowRange | None
    ) -> Generator[pa.RecordBatch]:
        return read_rows(self._connection, table.name, columns, self._condition(where))

    def count(self, table: SourceTable, where: RowRange) -> int:
        return int(self._connection.rows(self._select("COUNT(*)", table, where))[0][0])

    def has_repeats(self, table: SourceTable, keys: Sequence[str], where: RowRange | None) -> bool:
        """Say no: MySQL has no inheritance, so a primary key covers every row."""
        return False

    def highest(self, table: SourceTable, column: SourceColumn, where: RowRange, skip: int = 0) -> str | None:
        kind = kind_of(column.sql_type)
        if kind in (BYTES, JSON, GEOMETRY):
            raise ConfigError(
                f"{table.name}: `{column.name}` ({column.sql_type}) cannot be a replication key. "
                "Choose a column of numbers, times or text."
            )
        name = quoted(column.name)
        sql = self._select(kind.selected.format(name if skip else f"MAX({name})"), table, where)
        batches = list(self._connection.batches(f"{sql} ORDER BY {name} DESC LIMIT {skip:d}, 1" if skip else sql))
        return batches[0][0].cast(pa.string())[0].as_py() if batches else None

    @property
    def shows_every_transaction(self) -> bool:
        return False

    def open_transactions(self, table: SourceTable, where: RowRange, among: Sequence[str] | None) -> Sequence[str]:
        """Compare a dirty read with a clean one. That takes only SELECT, where a list of transactions takes PROCESS."""
        self._connection.rows("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        try:
            dirty = self.fingerprint(table, [where.column], where, None)
        finally:
            if self._connection.is_open:
                self._connection.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        clean = self.fingerprint(table, [where.column], where, None)
        return ["uncommitted rows"] if dirty != clean and dirty.rows >= clean.rows else []

    def fingerprint(
        self, table: SourceTable, columns: Sequence[SourceColumn], where: RowRange, earlier: Fingerprint | None
    ) -> Fingerprint:
        return Fingerprint(*checksum_of(self._connection, table.name, columns, self._condition(where)))

    def log(self, owner: str, positions: Sequence[LogPosition]) -> ChangeLog:
        return Binlog(self._connection, self._observer, positions)

    def check(self, replication_of: ReplicationOf, owner: str, positions: Sequence[LogPosition]) -> Iterable[Finding]:
        return ServerCheck(self._connection).findings(replication_of, positions)

    def interrupt(self) -> None:
        self._connection.login.patience.hurry()
        self._connection.interrupt()

    def _select(self, what: str, table: SourceTable, where: RowRange) -> str:
        return f"SELECT {what} FROM {quoted(*table.name)} WHERE {self._condition(where)}"

    def _condition(self, where: RowRange | None) -> str:
        if where is None:
            return "TRUE"
        kind = kind_of(where.column.sql_type)
        test = where.sql(quoted(where.column.name), lambda end: self._connection.literal(_bound(kind, end)))
        if where.or_null and kind.schema.get("format") in ("date", "date-time"):
            test += f" OR {quoted(where.column.name)} = '0000-00-00'"  # stands for null, and is below every bookmark
            if where.or_misfit:  # no index finds these
                name = quoted(where.column.name)
                test += f" OR NOT IFNULL(YEAR({name}) > 0 AND DAY({name}) BETWEEN 1 AND DAY(LAST_DAY({name})), 0)"
        return test


def _bound(kind: MySqlType, end: str) -> object:
    """Give a bound its column's type. MySQL would compare text as a double, and the FLOAT 1.1 is not the double 1.1."""
    if not (kind.is_number and NUMBER_TEXT.fullmatch(end)):
        return end
    if kind is FLOAT:
        with suppress(OverflowError):
            return struct.unpack("<f", struct.pack("<f", float(end)))[0]
    number = Decimal(end)
    return number if abs(number.adjusted()) < MOST_DIGITS else float(end)
