"""A table in splits by its key, and further connections that share the session's snapshot."""

import re
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.report import Observer
from tapgate.schema.scalars import NUMBER_TEXT
from tapgate.sources.database.base import Bound, SourceColumn, SourceTable, Split, SplitReader, TableName, TableSize
from tapgate.sources.database.mysql.connection import MySqlConnection, quoted
from tapgate.sources.database.mysql.snapshot import logs_every_commit
from tapgate.sources.database.mysql.tables import checksum_of, kind_of, read_rows

# The types that an index sorts as `>` compares them.
_NUMBER = re.compile(r"(tiny|small|medium|big)?int\b|decimal\b")
_CHARACTERS = re.compile(r"(var)?(char|binary)\b")
_PRINTED = re.compile(r"(date|datetime|timestamp|uuid)\b")


class MySqlSplits:
    def __init__(self, connection: MySqlConnection, observer: Observer) -> None:
        self._connection, self._observer = connection, observer
        self._has_invited = False

    def sizes(self, tables: Collection[TableName]) -> Mapping[TableName, TableSize]:
        if not tables:
            return {}
        if not self._connection.is_mariadb:  # or it answers from a day-old cache
            self._connection.rows("/*!80003 SET SESSION information_schema_stats_expiry = 0 */")
        found = self._connection.rows(
            "SELECT TABLE_SCHEMA, TABLE_NAME, TABLE_ROWS, DATA_LENGTH, ENGINE FROM information_schema.TABLES "
            "WHERE TABLE_SCHEMA IN %s AND TABLE_NAME IN %s",
            *zip(*tables, strict=True),
        )
        # No snapshot covers the other engines, so only one query sees such a table as of one moment.
        sizes = {
            (schema, name): TableSize(n or 0, size or 0, kind == "InnoDB") for schema, name, n, size, kind in found
        }
        return {table: sizes.get(table, TableSize()) for table in tables}

    def invite(self, tables: Collection[TableName], count: Callable[[], int], is_logged: bool) -> None:
        """Connect now, as the helpers must begin their snapshots together with the session's."""
        connection = self._connection
        connection.close_helpers()
        self._has_invited = False
        if not (wanted := count()):
            return
        if not logs_every_commit(connection, {table.schema for table in tables}):
            self._observer.info(
                "One connection reads the snapshot. Several can share a moment only where the binlog has every "
                "change, and the user has REPLICATION CLIENT."
            )
            return
        # Under a limit on connections, leave one over: finding the snapshot's place in the binlog takes it.
        with suppress(SourceError), MySqlConnection(connection.login) if is_logged else nullcontext():
            for _ in range(wanted):
                connection.helpers.append(helper := MySqlConnection(connection.login))
                # The leader has the lock, so whoever is ahead waits for the leader.
                helper.rows("SET SESSION lock_wait_timeout = 1")
                self._has_invited = True

    def helpers(self, count: int) -> Sequence[SplitReader]:
        if self._has_invited and not self._connection.helpers:
            self._observer.info("One connection reads the snapshot, as the server's commits left no pause for more.")
        return [MySqlSplits(helper, self._observer) for helper in self._connection.helpers]

    def bound_after(self, table: SourceTable, size: TableSize, rest: Split, rows: int, by_key: bool) -> Bound | None:
        if not (size.is_divisible and (keys := _ordered_keys(table))):
            return None
        names = [quoted(key.name) for key in keys]
        found = self._connection.rows(
            f"SELECT {', '.join(map(_printed, keys))} FROM {quoted(*table.name)} WHERE {self._condition(table, rest)} "
            f"ORDER BY {', '.join(names)} LIMIT {rows - 1}, 1"
        )
        return tuple(found[0]) if found else None

    def rows(self, table: SourceTable, columns: Sequence[SourceColumn], split: Split) -> Generator[pa.RecordBatch]:
        return read_rows(self._connection, table.name, columns, self._condition(table, split))

    def proof(self, table: SourceTable, columns: Sequence[SourceColumn], split: Split, may_sum: bool) -> str | None:
        if not may_sum:
            return None
        count, digest = checksum_of(self._connection, table.name, columns, self._condition(table, split))
        return f"{count} {digest}"

    def is_unchanged(
        self, table: SourceTable, columns: Sequence[SourceColumn], split: Split, rows: int, proof: str
    ) -> bool:
        return self.proof(table, columns, split, may_sum=True) == proof

    def interrupt(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()

    def _condition(self, table: SourceTable, split: Split) -> str:
        """Compare column by column, as the server uses no index for a comparison of rows."""
        tests = []
        for bound, sign, last_sign in ((split.low, ">", ">"), (split.high, "<", "<=")):
            if isinstance(bound, tuple):
                keys = zip(_ordered_keys(table), bound, strict=True)
                *firsts, (name, value) = ((quoted(key.name), self._literal(key, text)) for key, text in keys)
                test = f"{name} {last_sign} {value}"
                for name, value in reversed(firsts):
                    test = f"{name} {sign} {value} OR {name} = {value} AND ({test})"
                tests.append(f"({test})")
        return " AND ".join(tests) or "TRUE"

    def _literal(self, key: SourceColumn, text: str) -> str:
        if _CHARACTERS.match(key.sql_type):  # in its own character set, as a conversion may give another value
            charset = "binary" if "binary" in key.sql_type else key.stamp.split()[0]
            return f"_{charset} X'{bytes.fromhex(text).hex()}'"
        return text if _NUMBER.match(key.sql_type) and NUMBER_TEXT.fullmatch(text) else self._connection.literal(text)


def _printed(key: SourceColumn) -> str:
    if _CHARACTERS.match(key.sql_type):
        return f"HEX({quoted(key.name)})"
    return f"CAST({kind_of(key.sql_type).selected.format(quoted(key.name))} AS CHAR)"


def _ordered_keys(table: SourceTable) -> list[SourceColumn]:
    """Give the first columns of the primary key, as far as their types can bound a split."""
    keys = [column for name in table.keys for column in table.columns if column.name == name]
    kinds = (_NUMBER, _CHARACTERS, _PRINTED)
    return list(takewhile(lambda key: any(kind.match(key.sql_type) for kind in kinds), keys))
