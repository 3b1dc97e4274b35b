"""A table in splits, by pages or by its key, and further connections that share the session's snapshot."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from tapgate.core.errors import SourceError, SourceUnavailableError
from tapgate.sources.database.base import Bound, SourceColumn, SourceTable, Split, SplitReader, TableName, TableSize
from tapgate.sources.database.postgres.connection import SAVEPOINT, PgConnection, quoted
from tapgate.sources.database.postgres.rows import read_rows

_SIZES = """
    SELECT place, sum(greatest(c.reltuples, 0)) FILTER (WHERE c.relkind <> 'p')::bigint,
        sum(abs(pages - greatest(c.relpages, 0)))::bigint, coalesce(sum(pg_table_size(c.oid)), 0)::bigint,
        coalesce(max(pages), 0), coalesce(sum(pages), 0)::bigint,
        bool_and(c.relkind IN ('r', 'm', 'p') AND (c.relkind = 'p' OR NOT c.relhassubclass))
            AND has_table_privilege(root, 'SELECT')
    FROM unnest($1::text[]::regclass[]) WITH ORDINALITY given (root, place),
        LATERAL (SELECT root::oid UNION SELECT relid FROM pg_partition_tree(root)) tree (oid)
            JOIN pg_class c USING (oid),
        LATERAL (SELECT pg_relation_size(c.oid) / current_setting('block_size')::int) size (pages)
    GROUP BY place, root ORDER BY place
"""
# Transaction ids mean the same only on one cluster and timeline.
_MOMENT = """
    SELECT system_identifier || '/' || CASE WHEN pg_is_in_recovery() THEN (pg_control_checkpoint()).timeline_id::text
        ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END, txid_snapshot_xmin(txid_current_snapshot())
    FROM pg_control_system()
"""
_COMPARABLE_IDS = 2**30  # a row's id has 32 bits, and wraps around
_SCANS_PAGES_FROM = 140000
_FEW_PAGES = 4
_SAMPLED_PAGES = 1_000


class PgSplits:
    def __init__(self, connection: PgConnection) -> None:
        self._connection = connection

    def sizes(self, tables: Collection[TableName]) -> Mapping[TableName, TableSize]:
        """Count the rows of some pages, where the statistics are old or missing, as after a large load."""
        sizes = {}
        found = self._connection.rows(_SIZES, [quoted(*table) for table in tables])
        for table, (_, rows, new_pages, size, pages, all_pages, is_divisible) in zip(tables, found, strict=True):
            if is_divisible and new_pages > max(_FEW_PAGES, all_pages / 20):
                share = min(_SAMPLED_PAGES / all_pages, 1)
                sample = f"SELECT count(*) FROM {quoted(*table)} TABLESAMPLE SYSTEM ({100 * share})"
                rows = int(row[0] or 0) / share if (row := self._if_allowed(sample)) else rows
            sizes[table] = TableSize(round(rows or 0), size, is_divisible, pages)
        return sizes

    def invite(self, tables: Collection[TableName], count: Callable[[], int], is_logged: bool) -> None:
        """Do nothing, as a helper can join a snapshot at any time."""

    def helpers(self, count: int) -> Sequence[SplitReader]:
        if not count:
            return []
        self._connection.rows(f"RELEASE {SAVEPOINT}")  # only the transaction itself may export
        exported = self._connection.value("SELECT pg_export_snapshot()")
        self._connection.rows(f"SAVEPOINT {SAVEPOINT}")
        return [_Helper(self._connection.another(), exported) for _ in range(count)]

    def bound_after(self, table: SourceTable, size: TableSize, rest: Split, rows: int, by_key: bool) -> Bound | None:
        if size.is_divisible and not by_key and self._connection.server_version >= _SCANS_PAGES_FROM:
            assert not isinstance(rest.low, tuple)
            assert not isinstance(rest.high, tuple)
            page = (rest.low or 0) + max(size.pages * rows // max(size.rows, 1), 1)
            return page if page < (rest.high or size.pages) else None
        if not table.keys or table.has_children:
            return None
        keys, source = ", ".join(map(quoted, table.keys)), _from(self._connection, table, rest)
        row = self._if_allowed(f"SELECT {keys} {source} ORDER BY {keys} OFFSET {rows - 1} LIMIT 1")
        return tuple(map(str, row)) if row else None

    def rows(self, table: SourceTable, columns: Sequence[SourceColumn], split: Split) -> Generator[pa.RecordBatch]:
        yield from read_rows(self._connection, table.name, columns, [_from(self._connection, table, split)])

    def proof(self, table: SourceTable, columns: Sequence[SourceColumn], split: Split, may_sum: bool) -> str | None:
        """Name the oldest transaction that the snapshot may not have seen."""
        row = self._if_allowed(_MOMENT)
        return f"{row[0]} {row[1]}" if row else None

    def is_unchanged(
        self, table: SourceTable, columns: Sequence[SourceColumn], split: Split, rows: int, proof: str
    ) -> bool:
        """Look for a row that has been written since. Without one, a row can only have gone."""
        cluster, _, unseen = proof.partition(" ")
        now = self._if_allowed(_MOMENT)
        if not now or now[0] != cluster or not 0 <= int(now[1] or 0) - int(unseen) < _COMPARABLE_IDS:
            return False
        written = f"count(*) FILTER (WHERE age(xmin) BETWEEN 0 AND age('{int(unseen) % 2**32}'::xid))"
        counts = self._connection.rows(f"SELECT count(*), {written} {_from(self._connection, table, split)}")
        return counts == [(rows, 0)]

    def interrupt(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()

    def _if_allowed(self, query: str) -> list[str | None] | None:
        """Give None where the server refuses, as for a key whose type has no `>`. The table is read without it."""
        try:
            with suppress(UnicodeDecodeError):
                return self._connection.printed_row(query)
        except SourceError as error:
            if isinstance(error, SourceUnavailableError) or not self._connection.recover():
                raise
        return None


class _Helper(PgSplits):
    """Connects and joins the snapshot for its first split."""

    def __init__(self, connection: PgConnection, exported: str) -> None:
        super().__init__(connection)
        self._exported: str | None = exported

    def rows(self, table: SourceTable, columns: Sequence[SourceColumn], split: Split) -> Generator[pa.RecordBatch]:
        if self._exported:
            self._connection.rows(
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; "
                f"SET TRANSACTION SNAPSHOT {self._connection.literal(self._exported)}; "
                "SET LOCAL lock_timeout = '200ms'"  # the leader has the lock, so whoever is ahead waits for the leader
            )
            self._exported = None
        yield from super().rows(table, columns, split)


def _from(connection: PgConnection, table: SourceTable, split: Split) -> str:
    low, high = split
    keys, tests = list(map(quoted, table.keys)), []
    # By a shared beginning as an equality, or the server would scan all the keys that begin so.
    while isinstance(low, tuple) and isinstance(high, tuple) and len(keys) > 1 and low[0] == high[0]:
        tests.append(f"{keys.pop(0)} = {connection.literal(low[0])}")
        low, high = low[1:], high[1:]
    for bound, by_page, by_key in ((low, ">=", ">"), (high, "<", "<=")):
        if isinstance(bound, int):
            tests.append(f"ctid {by_page} '({bound},0)'")
        elif bound is not None:
            tests.append(f"({', '.join(keys)}) {by_key} ({', '.join(map(connection.literal, bound))})")
    return f"FROM {quoted(*table.name)} WHERE {' AND '.join(tests) or 'TRUE'}"
