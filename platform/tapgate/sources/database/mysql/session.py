"""Reading a MySQL or MariaDB server."""

import struct
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from decimal import Decimal

import pyarrow as pa

from tapgate.core.errors import ConfigError
from tapgate.core.report import Observer
from tapgate.schema.scalars import NUMBER_TEXT
from tapgate.sources.database.base import (
    ChangeLog,
    DatabaseSession,
    LogPosition,
    RowRange,
    SourceColumn,
    SourceTable,
    TableName,
)
from tapgate.sources.database.mysql.binlog.log import Binlog
from tapgate.sources.database.mysql.connection import MySqlConnection, login_of, quoted
from tapgate.sources.database.mysql.snapshot import begin_snapshot
from tapgate.sources.database.mysql.tables import (
    BYTES,
    FLOAT,
    GEOMETRY,
    JSON,
    MOST_DIGITS,
    MySqlType,
    kind_of,
    read_tables,
)


@contextmanager
def connect(url: str, observer: Observer) -> Iterator[DatabaseSession]:
    with MySqlConnection(login_of(url)) as connection:
        yield MySqlSession(connection, observer)


class MySqlSession:
    def __init__(self, connection: MySqlConnection, observer: Observer) -> None:
        self._connection, self._observer = connection, observer

    @property
    def database(self) -> None:
        """Give None, as each schema is a database of its own."""

    def tables(self, names: Collection[TableName] | None = None) -> list[SourceTable]:
        return read_tables(self._connection, names)

    def snapshot(self, tables: Collection[TableName]) -> None:
        begin_snapshot(self._connection, tables)

    def end_snapshot(self) -> None:
        if self._connection.is_open:
            self._connection.rows("ROLLBACK")

    def recover(self) -> bool:
        return self._connection.recover()

    def rows(
        self, table: SourceTable, columns: Sequence[SourceColumn], where: RowRange | None
    ) -> Generator[pa.RecordBatch]:
        kinds = {column.name: kind_of(column.sql_type) for column in columns}
        selected = ", ".join(kind.selected.format(quoted(name)) for name, kind in kinds.items())
        with closing(self._connection.batches(self._select(selected, table, where))) as batches:
            for batch in batches:
                arrays = [kind.convert(cells) for kind, cells in zip(kinds.values(), batch, strict=True)]
                yield pa.record_batch(arrays, names=list(kinds))

    def count(self, table: SourceTable, where: RowRange) -> int:
        return int(self._connection.rows(self._select("COUNT(*)", table, where))[0][0])

    def has_repeats(self, table: SourceTable, keys: Sequence[str], where: RowRange | None) -> bool:
        """Say no: MySQL has no inheritance, so a primary key covers every row."""
        return False

    def highest(self, table: SourceTable, column: SourceColumn, where: RowRange) -> str | None:
        kind = kind_of(column.sql_type)
        if kind in (BYTES, JSON, GEOMETRY):
            raise ConfigError(
                f"{table.name}: `{column.name}` ({column.sql_type}) cannot be a replication key. "
                "Choose a column of numbers, times or text."
            )
        [[cells]] = self._connection.batches(
            self._select(kind.selected.format(f"MAX({quoted(column.name)})"), table, where)
        )
        highest: str | None = cells.cast(pa.string())[0].as_py()
        return highest

    def log(self, owner: str, positions: Sequence[LogPosition]) -> ChangeLog:
        return Binlog(self._connection, self._observer, positions)

    def interrupt(self) -> None:
        self._connection.interrupt()

    def _select(self, what: str, table: SourceTable, where: RowRange | None) -> str:
        sql = f"SELECT {what} FROM {quoted(*table.name)}"
        if where is None:
            return sql
        kind = kind_of(where.column.sql_type)
        test = where.sql(quoted(where.column.name), lambda end: self._connection.literal(_bound(kind, end)))
        if where.or_null and kind.schema.get("format") in ("date", "date-time"):
            test += f" OR {quoted(where.column.name)} = '0000-00-00'"  # stands for null, and is below every bookmark
        return f"{sql} WHERE {test}"


def _bound(kind: MySqlType, end: str) -> object:
    """Give a bound its column's type. MySQL would compare text as a double, and the FLOAT 1.1 is not the double 1.1."""
    if not (kind.is_number and NUMBER_TEXT.fullmatch(end)):
        return end
    if kind is FLOAT:
        with suppress(OverflowError):
            return struct.unpack("<f", struct.pack("<f", float(end)))[0]
    number = Decimal(end)
    return number if abs(number.adjusted()) < MOST_DIGITS else float(end)
