"""A load's rows for one table, brought down to one change for each key, as if each were applied in turn."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.load import DELETED_AT, PRESENT, SEQUENCE, STAGED_COLUMNS, VERSION, Rows, TableLoad
from tapgate.core.routed import STREAM
from tapgate.destinations.scratch import Scratch, duckdb_type, listed, literal, quote
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

# Null for a whole row, `REMOVE`, or for a patch a 1 or 0 for each of `Changes.groups`: whether it is set.
CHANGE = "_tapgate_change"
REMOVE = "-"

_ROWS_A_BATCH = 16_384
_KEYS_IN_MEMORY = 2**21


class Changes:
    """Without `part.merge`, every row is a change. `earlier` are the stored rows of a table that now gets its keys."""

    def __init__(self, scratch: Scratch, part: TableLoad, run_sequence: int, earlier: pa.Table | None = None) -> None:
        self.groups = list(dict.fromkeys(part.layout.set_by.values()))
        self.fields = (*part.layout.columns, *STAGED_COLUMNS)
        self.keys = tuple(field for name in part.table.key_columns for field in self.fields if field.name == name)
        self.count = part.rows.count
        # By stream, the changes that this run's records make, less its stored rows among `earlier`.
        self.own = Counter({share.stream: share.rows for share in part.shares})
        self.removals = self.patches = 0
        self._scratch = scratch
        self._part = part
        self._given = part.rows
        name = uuid4().hex
        self._arrived, self._last, self._folded = (f"{what}_{name}" for what in ("arrived", "last", "folded"))
        self._dropped: pa.ChunkedArray | None = None  # the sequence numbers of rows that are no change as they stand
        self._database: str | None = None  # that holds the folded rows, if there are any
        self._is_merged = part.merge and bool(part.rows.count or earlier)
        if earlier is not None:
            stored = [conform(batch, part.rows.schema) for batch in earlier.to_batches()]
            self._given = Rows(part.rows.schema, len(earlier) + self.count, lambda: chain(stored, part.rows.batches()))
        self._run_sequence = run_sequence
        self._has_last = False
        if self._is_merged and not self._needs_no_merge():
            self._merge()
        if earlier is not None:
            again = earlier.filter(pc.field(SEQUENCE) >= run_sequence)
            self.own.subtract(again[STREAM].to_pylist() if part.routed else {part.table.stream: len(again)})

    @property
    def is_plain(self) -> bool:
        """Every change is a whole row, and `rows` has no column `CHANGE`."""
        return not (self.removals or self.patches)

    def rows(self) -> Rows:
        schema = arrow_schema(self.fields)
        schema = schema if self.is_plain else schema.append(pa.field(CHANGE, pa.string()))
        return Rows(schema, self.count, lambda: (conform(batch, schema) for batch in self._batches()))

    def unset(self, change: str) -> list[str]:
        """The columns that a value of `CHANGE` leaves as they are."""
        groups = {group for group, flag in zip(self.groups, change, strict=False) if flag == "0"}
        return [name for name, group in self._part.layout.set_by.items() if group in groups]

    def superseded(self, kept: pa.Table) -> pa.ChunkedArray:
        """The ids of those kept records whose key has a later change."""
        if not (self._is_merged and len(kept)):
            return kept["id"][:0]
        if not self._has_last:
            self._merge()
        self._scratch.register("kept", kept)
        same = (f"CAST(l.{quote(key.name)} AS {_key_type(key)}) = {_key_part(key)}" for key in self.keys)
        later = f"{' AND '.join(same)} AND l.{SEQUENCE} > b.{SEQUENCE}"
        query = f"SELECT b.id FROM kept AS b SEMI JOIN {self._last} AS l ON {later}"
        return self._scratch.sql(query).to_arrow_table()["id"].cast(pa.string())

    def spared(self, kept: pa.Table, since: int, version: int | None) -> pa.Table:
        """The keys whose row outlives a range or that version's activation, as their new record was kept aside."""
        self._scratch.register("kept", kept.filter(pc.invert(pc.is_in(kept["id"], self.superseded(kept)))))
        parts = ", ".join(f"{_key_part(key)} AS {quote(key.name)}" for key in self.keys)
        is_new = f"b.{SEQUENCE} >= {since:d}"
        is_new = is_new if version is None else f"coalesce(b.{VERSION} >= {version:d}, {is_new})"
        found = self._scratch.sql(f"SELECT DISTINCT {parts} FROM kept AS b WHERE {is_new}").to_arrow_table()
        return found.cast(arrow_schema(self.keys)).drop_null()

    def _needs_no_merge(self) -> bool:
        """Whole rows with distinct keys, the usual case, which Arrow tells in a fraction of the time."""
        part, key = self._part, self.keys[0]
        if part.keyed_from or part.has_partial_rows or part.has_deletes or self.count > _KEYS_IN_MEMORY:
            return False
        if len(self.keys) > 1 or not isinstance(key.type, t.Integer | t.Text):
            return False
        keys = pa.chunked_array(batch[key.name] for batch in part.rows.batches())
        return pc.all(pc.less(keys[:-1], keys[1:])).as_py() or len(keys.unique()) == self.count

    def _merge(self) -> None:
        part, run = self._part, self._scratch.execute
        self._has_last = True
        self._scratch.register(f"{self._arrived}_rows", self._given)
        keyed = " AND ".join(f"{quote(key.name)} IS NOT NULL" for key in self.keys)
        removes = part.hard_deletes and (part.has_deletes or part.keyed_from)
        # Only a row from before the table had keys can lack one, and then it is left as it is.
        run(
            f"CREATE VIEW {self._arrived} AS SELECT * EXCLUDE ({PRESENT}), {self._present(keyed)} AS {PRESENT}, "
            f"{f'{DELETED_AT} IS NOT NULL AND {keyed}' if removes else 'false'} AS _tapgate_removed, "
            f"{f'CASE WHEN NOT ({keyed}) THEN {SEQUENCE} END' if part.keyed_from else '0'} AS _tapgate_keyless "
            f"FROM {self._arrived}_rows"
        )
        keys = listed(key.name for key in self.keys)
        removed = f"arg_max(_tapgate_removed, {SEQUENCE})" if removes else "false"
        may_be_partial = part.has_partial_rows or part.keyed_from
        partial = f"arg_max({PRESENT} IS NOT NULL AND NOT _tapgate_removed, {SEQUENCE})" if may_be_partial else "false"
        run(
            f"CREATE TABLE {self._last} AS SELECT {keys}, max({SEQUENCE}) AS {SEQUENCE}, "
            f"{removed} AS _tapgate_removed, {partial} AS _tapgate_partial "
            f"FROM {self._arrived} GROUP BY {keys}, _tapgate_keyless"
        )
        since = self._run_sequence if part.keyed_from else -1
        found = run(
            f"SELECT {STREAM if part.routed else 'NULL'}, count(*) FILTER ({SEQUENCE} >= {since:d}), count(*), "
            f"count(*) FILTER (_tapgate_removed), count(*) FILTER (_tapgate_partial) FROM {self._last} GROUP BY 1"
        ).fetchall()
        self.own = Counter({stream or part.table.stream: own for stream, own, *_ in found})
        self.count, self.removals, partials = (sum(row[place] for row in found) for place in (2, 3, 4))
        if partials or self.count < self._given.count:
            whole = f"SELECT {SEQUENCE} FROM {self._last} WHERE NOT _tapgate_partial"
            dropped = f"SELECT {SEQUENCE} FROM {self._arrived} WHERE {SEQUENCE} NOT IN ({whole})"
            self._dropped = self._scratch.sql(dropped).to_arrow_table()[SEQUENCE]
        if partials:
            self._fold()

    def _present(self, keyed: str) -> str:
        part = self._part
        if not part.keyed_from:
            return PRESENT
        # A row from before the keys does not tell a missing field from a null. A null is taken as missing.
        is_partial = "true" if part.keeps_missing else f"{DELETED_AT} IS NOT NULL"
        flags = ["'0'"] * len(part.table.row.fields)
        for group in self.groups:
            columns = [name for name, position in part.layout.set_by.items() if position == group]
            flags[group] = f"({' OR '.join(f'{quote(name)} IS NOT NULL' for name in columns)})::TINYINT"
        is_early = f"{SEQUENCE} < {part.keyed_from:d}"
        return f"CASE WHEN NOT {is_early} THEN {PRESENT} WHEN {is_partial} AND {keyed} THEN concat({', '.join(flags)}) END"

    def _fold(self) -> None:
        """For keys that end in a partial row: each column from the last row that sets it."""

        def sets(group: int) -> str:
            return f"({PRESENT} IS NULL OR substr({PRESENT}, {group + 1}, 1) = '1')"

        keys = [quote(key.name) for key in self.keys]
        # Not FILTER, whose memory grows with the square of the number of columns.
        latest = [
            f"arg_max_null({quote(name)}, CASE WHEN {sets(group)} THEN {SEQUENCE} ELSE -1 END) AS {quote(name)}"
            for name, group in self._part.layout.set_by.items()
        ]
        latest += [f"arg_max_null({field.name}, {SEQUENCE}) AS {field.name}" for field in STAGED_COLUMNS]
        flags = ", ".join(f"max({sets(group)}::TINYINT)" for group in self.groups)
        mask = f"CASE WHEN max(_tapgate_removal) IS NULL THEN nullif(concat({flags}), '{'1' * len(self.groups)}') END"
        removal = f"max({SEQUENCE}) FILTER (_tapgate_removed) OVER (PARTITION BY {', '.join(keys)})"
        self._scratch.execute(
            f"CREATE TABLE {self._folded} AS WITH history AS (SELECT *, {removal} AS _tapgate_removal "
            f"FROM {self._arrived} SEMI JOIN (SELECT {', '.join(keys)} FROM {self._last} WHERE _tapgate_partial) "
            f"USING ({', '.join(keys)})) "
            f"SELECT {', '.join(latest)}, {mask} AS {CHANGE} FROM history AS _tapgate_h "
            f"WHERE {SEQUENCE} > coalesce(_tapgate_removal, -1) GROUP BY {', '.join(f'_tapgate_h.{k}' for k in keys)}"
        )
        self._database = self._scratch.execute("SELECT current_database()").fetchall()[0][0]
        self.patches = self._scratch.execute(f"SELECT count({CHANGE}) FROM {self._folded}").fetchall()[0][0]

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self._given.batches():
            if self._dropped is not None and len(batch):
                least, most = pc.min_max(batch[SEQUENCE]).values()
                near = pc.and_(pc.greater_equal(self._dropped, least), pc.less_equal(self._dropped, most))
                batch = batch.filter(pc.invert(pc.is_in(batch[SEQUENCE], self._dropped.filter(near))))
            if self.removals:
                removed = batch[DELETED_AT].is_valid()
                for key in self.keys:
                    removed = pc.and_(removed, batch[key.name].is_valid())
                batch = batch.append_column(CHANGE, pc.if_else(removed, REMOVE, None))
            if len(batch):
                yield batch
        if self._database:
            with self._scratch.cursor() as cursor:  # a destination may read from its own thread
                yield from cursor.sql(f"FROM {self._database}.{self._folded}").to_arrow_reader(_ROWS_A_BATCH)


def _key_type(key: t.Field) -> str:
    return "VARCHAR" if isinstance(key.type, t.Json) else duckdb_type(key.type)


def _key_part(key: t.Field) -> str:
    """Of the kept record `b`."""
    if key.name == STREAM:
        return "b.stream"
    return f"TRY_CAST(json_extract_string(b.key, {literal(f'$.{quote(key.name)}')}) AS {_key_type(key)})"
