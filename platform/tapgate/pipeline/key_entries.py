"""Where a stream's keys have been, among its tables. A scratch database holds an entry for each record or row."""

from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import pyarrow as pa

from tapgate.core.load import COMMITTED_AT, DELETED_AT, EXTRACTED_AT, PRESENT, SEQUENCE, VERSION, Rows
from tapgate.core.stored import STREAM
from tapgate.destinations.base import HOME, Located
from tapgate.destinations.changes import kept_key, key_type
from tapgate.destinations.scratch import Scratch, literal, quote, result_of
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

NOWHERE = -1  # the table of a delete that names none

_COLUMNS = (
    "0 AS home, 0::BIGINT AS sequence, TRUE AS is_live, '' AS origin, TRUE AS is_partial, "
    "NULL::TIMESTAMPTZ AS deleted_at, NULL::TIMESTAMPTZ AS extracted_at, 0::BIGINT AS version, "
    "NULL::TIMESTAMPTZ AS committed_at"
)


class Clash(NamedTuple):
    """Two tables, by their numbers, and how many keys they share."""

    first: int
    second: int
    keys: int


class KeyEntries:
    """`keys` has the key columns of each table, which is known by its place there."""

    def __init__(self, scratch: Scratch, keys: Sequence[Sequence[t.Field]]) -> None:
        self._scratch = scratch
        self._keys = keys
        self._names = [f"key_{place}" for place in range(len(keys[0]))]
        self._key = ", ".join(self._names)
        # The tables may differ in a key's type, and the union finds one that holds all.
        typed = {", ".join(f"NULL::{key_type(key)} AS {name}" for key, name in self._named(own)) for own in keys}
        union = " UNION ALL ".join(f"SELECT {columns}" for columns in typed)
        scratch.execute(f"CREATE TABLE entries AS SELECT *, {_COLUMNS} FROM ({union}) LIMIT 0")
        self._types = {name: type_ for name, type_, *_ in scratch.execute("DESCRIBE entries").fetchall()}

    def add_staged(self, table: int, rows: Rows, is_partial: str = "FALSE") -> None:
        """`is_partial` is SQL on their `PRESENT`."""
        columns = f"{EXTRACTED_AT} AS extracted_at, {VERSION} AS version, {is_partial} AS is_partial"
        columns += f", {COMMITTED_AT} AS committed_at"
        self._add_rows(table, rows, "staged", f", {DELETED_AT} AS deleted_at, {columns} FROM given")

    def add_stored(self, table: int, stream: str, rows: Rows) -> None:
        self._add_rows(table, rows, "stored", f" FROM given WHERE {STREAM} = {literal(stream)}")

    def _add_rows(self, table: int, rows: Rows, origin: Literal["staged", "stored"], rest: str) -> None:
        keys = ", ".join(f"{quote(key.name)} AS {name}" for key, name in self._named(self._keys[table]))
        self._insert(
            f"SELECT {keys}, {table} AS home, {SEQUENCE} AS sequence, {DELETED_AT} IS NULL AS is_live, "
            f"'{origin}' AS origin{rest}",
            rows,
        )

    def add_kept(self, table: int, records: pa.Table) -> None:
        """Add bad records, which a replay would bring into the table."""
        keys = ", ".join(f"{kept_key(key)} AS {name}" for key, name in self._named(self._keys[table]))
        others = f"{table} AS home, {SEQUENCE} AS sequence, TRUE AS is_live, 'kept' AS origin"
        self._insert(f"SELECT {keys}, {others} FROM given AS b", records)

    def mark_as_nowhere(self, deletes: Collection[int]) -> None:
        """Note by their sequence numbers the deletes that were only checked in a table."""
        self._scratch.register("given", pa.table({"sequence": pa.array(deletes, pa.int64())}))
        self._scratch.execute(
            f"UPDATE entries SET home = {NOWHERE} WHERE origin = 'staged' AND sequence IN (FROM given)"
        )

    def wanted(self, keys: Sequence[t.Field]) -> Rows:
        """Give the staged keys as those columns, for `Destination.locate`."""
        columns = ", ".join(
            f"TRY_CAST({name} AS {key_type(key)}) AS {quote(key.name)}" for key, name in self._named(keys)
        )
        # A key that a cast changes, as "01" to 1, is not one of theirs.
        casts = (f"CAST(TRY_CAST({name} AS {key_type(key)}) AS {self._types[name]})" for key, name in self._named(keys))
        fits = " AND ".join(f"{cast} = {name}" for cast, name in zip(casts, self._names, strict=True))
        rows = result_of(
            self._scratch,
            f"SELECT {columns}, min(sequence) FILTER (origin = 'staged') AS {SEQUENCE}, "
            f"if(min(home) = max(home), min(home), {NOWHERE}) AS {HOME} FROM entries "
            f"WHERE origin <> 'stored' AND {fits} GROUP BY {self._key} HAVING bool_or(origin = 'staged')",
        )
        schema = arrow_schema([*keys, *t.named_fields(**{SEQUENCE: t.Integer(), HOME: t.Integer()})])
        return Rows(schema, rows.count, lambda: (conform(batch, schema) for batch in rows.batches()))

    def add_located(self, found: Sequence[Located]) -> None:
        if found:
            self._insert(
                f"SELECT {self._key}, g.table AS home, g.sequence, g.is_live, 'stored' AS origin "
                "FROM given AS g JOIN entries AS e ON e.sequence = g.wanted AND e.origin = 'staged'",
                pa.table(dict(zip(Located._fields, map(list, zip(*found, strict=True)), strict=True))),
            )

    def find_moves(self, may_move: Callable[[int, int], bool]) -> list[int]:
        """Find, for each key and each table that it was live in, a later entry elsewhere. List those tables.

        A move is final if the key does not come back. Otherwise it only clears the row for what does come.
        """
        key, run = self._key, self._scratch.execute
        contested = f"SELECT {key} FROM entries GROUP BY ALL HAVING min(home) <> max(home)"
        run(f"CREATE TABLE contested AS FROM entries SEMI JOIN ({contested}) USING ({key})")
        run(
            f"CREATE TABLE homes AS SELECT {key}, home, min(sequence) FILTER (is_live) AS first_live, "
            "coalesce(max(sequence) FILTER (origin <> 'kept'), 0) AS last_row, "
            "arg_max(origin, sequence) FILTER (origin <> 'kept') AS last_origin, "
            "arg_max(is_live, sequence) AS ends_live FROM contested "
            f"WHERE home <> {NOWHERE} GROUP BY {key}, home HAVING bool_or(is_live)"
        )
        later = f"homes AS h JOIN contested AS c USING ({key}) WHERE c.origin <> 'kept' AND c.home <> h.home"
        pairs = run(f"SELECT DISTINCT h.home, c.home FROM {later}").fetchall()
        allowed = [(old, new) for old, new in pairs if new == NOWHERE or may_move(old, new)]
        is_allowed = f"(h.home, c.home) IN ({', '.join(map(str, allowed))})" if allowed else "FALSE"
        run(
            f"CREATE TABLE moves AS FROM (SELECT {key}, h.home, c.home AS other, c.origin, last_origin, ends_live, "
            "c.sequence, c.sequence > last_row AS is_final, c.sequence < last_row AS comes_back, c.deleted_at, "
            f"c.extracted_at, c.version, c.committed_at FROM {later} AND c.sequence > first_live AND {is_allowed} "
            f"QUALIFY row_number() OVER (PARTITION BY {key}, h.home "
            f"ORDER BY c.home = {NOWHERE} AND c.sequence > last_row DESC, c.sequence DESC, c.is_live DESC) = 1) "
            "WHERE (is_final AND ends_live) OR (comes_back AND last_origin = 'staged')"
        )
        return [table for (table,) in run("SELECT DISTINCT home FROM moves").fetchall()]

    def moved_rows(self) -> Clash | None:
        return self._clash(f"SELECT home, other FROM moves WHERE other <> {NOWHERE} AND last_origin IS NOT NULL")

    def stored_twice(self) -> Clash | None:
        return self._clash("SELECT home, other FROM moves WHERE origin = 'stored' AND last_origin = 'stored'")

    def deleted_twice(self) -> Clash | None:
        """Find keys that a delete without a table meets in two."""
        deletes = f"moves WHERE other = {NOWHERE} GROUP BY {self._key} HAVING count(*) > 1"
        return self._clash(f"SELECT min(home), max(home) FROM {deletes}")

    def moved_in_part(self) -> Clash | None:
        """Find partial records that follow a live row in another table."""
        return self._clash(
            "SELECT lag(home) OVER turns, home FROM contested WHERE origin <> 'kept' "
            f"WINDOW turns AS (PARTITION BY {self._key} ORDER BY sequence, is_live) "
            "QUALIFY is_live AND is_partial AND lag(is_live) OVER turns AND lag(home) OVER turns <> home"
        )

    def deletes(self, table: int, row: t.Struct, at_each_move: bool) -> Rows:
        """Give the staged rows that take the moved keys out of that table: in the end, or else each time they leave."""
        keys, moves = self._keys[table], f"moves WHERE home = {table}"
        if at_each_move:
            moves = (
                f"(FROM contested SEMI JOIN (FROM {moves}) USING ({self._key}) WHERE origin <> 'kept' "
                f"WINDOW turns AS (PARTITION BY {self._key} ORDER BY sequence, is_live) "
                f"QUALIFY home <> {table} AND lag(home) OVER turns = {table} AND lag(is_live) OVER turns)"
            )
        columns = ", ".join(f"CAST({name} AS {key_type(key)}) AS {quote(key.name)}" for key, name in self._named(keys))
        now, mask = literal(datetime.now(UTC).isoformat()), "".join("01"[field in keys] for field in row.fields)
        return result_of(
            self._scratch,
            f"SELECT {columns}, sequence AS {SEQUENCE}, coalesce(deleted_at, {now}::TIMESTAMPTZ) AS {DELETED_AT}, "
            f"extracted_at AS {EXTRACTED_AT}, version AS {VERSION}, '{mask}' AS {PRESENT}, "
            f"committed_at AS {COMMITTED_AT} FROM {moves}",
        )

    def count_final(self, table: int, since: int) -> int:
        moves = f"moves WHERE home = {table} AND is_final AND sequence >= {since:d}"
        return int(self._scratch.execute(f"SELECT count(*) FROM {moves}").fetchall()[0][0])

    def _clash(self, pairs: str) -> Clash | None:
        found = self._scratch.execute(f"SELECT *, count(*) FROM ({pairs}) GROUP BY ALL ORDER BY ALL LIMIT 1").fetchall()
        return Clash(*found[0]) if found else None

    def _insert(self, select: str, given: Rows | pa.Table) -> None:
        self._scratch.register("given", given)
        self._scratch.execute(f"INSERT INTO entries BY NAME {select}")

    def _named(self, keys: Sequence[t.Field]) -> list[tuple[t.Field, str]]:
        return list(zip(keys, self._names, strict=True))
