"""Which of a stream's stored rows a run has sent again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import layout_of
from tapgate.core.load import DELETED_AT, SEQUENCE, SEQUENCE_FIELD, Rows, staged_schema
from tapgate.core.stored import STREAM
from tapgate.destinations.base import Destination
from tapgate.destinations.scratch import Scratch, digest, in_scratch, quote
from tapgate.pipeline.planner import parent_rows
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.pipeline.table import TableLoader
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform
from tapgate.schema.values import canonical_json, parse_json

_BY_KEY = "SELECT digest IN (SELECT digest FROM sent) AS is_sent FROM stored"
# Each sent row stands for one stored row that is equal to it. `sequence` is null where it has none.
_PAIRED = """
    WITH o AS (SELECT *, row_number() OVER (PARTITION BY digest ORDER BY sequence DESC) AS n FROM stored),
        s AS (SELECT *, row_number() OVER (PARTITION BY digest) AS n FROM sent)
    SELECT coalesce(o.value, s.value) AS value, o.sequence, s.n IS NOT NULL AS is_sent
    FROM o FULL JOIN s ON o.digest = s.digest AND o.n = s.n
"""


class Overlap(NamedTuple):
    again: int
    missing: int


class Resent(NamedTuple):
    sequences: list[int]  # of the stored rows that came again as they are
    values: list[str]  # of the replication key, for which the tap has sent all rows again
    oldest: int | None  # the lowest sequence number among the stored rows from `low` on that are neither


@dataclass(frozen=True)
class Comparison:
    """Compares the rows of earlier runs with those that wait for a commit."""

    destination: Destination
    staging: Staging

    def overlap(self, loaders: Sequence[TableLoader], since: int = 0) -> Overlap:
        """Count the live rows from that sequence number on that came again, by key or else by all their values."""
        stored = [self._stored(loader, since) for loader in loaders if loader.stored and loader.stored.loaded]
        if not any(rows.count for rows in stored):
            return Overlap(0, 0)
        sent = [self._sent(loader) for loader in loaders if _compared(loader)]
        rows = _BY_KEY if any(loader.shape.keys for loader in loaders) else f"FROM ({_PAIRED}) WHERE sequence NOTNULL"
        counts = f"SELECT count(*) FILTER (is_sent), count(*) FILTER (NOT is_sent) FROM ({rows})"

        def count(scratch: Scratch) -> Overlap:
            _register(scratch, "NULL", stored=stored, sent=sent)
            return Overlap(*scratch.sql(counts).fetchall()[0])

        return in_scratch(count)

    def resent(self, loader: TableLoader, key: str, low: pa.Scalar, since: int, bookmark: pa.Scalar | None) -> Resent:
        """Compare the sealed rows, whose lowest key is `low`. Without a bookmark, the tap read from its start."""
        field = pc.field(key)
        stored = self._stored(loader, since, field.is_null() | (field >= low))
        ends = [pc.max(batch[key]) for batch in stored.batches()] + ([] if bookmark is None else [bookmark])
        high = pc.max(pa.array(ends, low.type))
        sent = self._sent(loader, field.is_null() | (field <= high), with_open=False)
        # A tap that looks back sends a successor for each row that it does not send as it is. One late row does not.
        values = """
            WITH by_value AS (
                SELECT value, bool_or(is_sent) AS is_sent,
                    count(*) FILTER (NOT is_sent) <= count(*) FILTER (sequence IS NULL) AS is_whole
                FROM paired WHERE value IS NOT NULL GROUP BY value
            )
            SELECT value FROM by_value WHERE is_sent
        """
        if bookmark is None:
            values += "AND EXISTS (FROM paired WHERE is_sent AND sequence NOTNULL)"
        else:
            values += """
                AND (SELECT bool_or(is_sent) FROM by_value, mark WHERE value = place)
                AND (value >= (FROM mark) OR (SELECT bool_and(is_whole) FROM by_value, mark WHERE value < place))
            """
        oldest = "SELECT min(sequence) FROM paired ANTI JOIN replaced USING (value) WHERE NOT is_sent AND value NOTNULL"

        def compare(scratch: Scratch) -> Resent:
            _register(scratch, quote(key), stored=[stored], sent=[sent])
            scratch.register("mark", pa.table({"place": pa.array([bookmark], low.type)}))
            scratch.execute(f"CREATE TABLE paired AS {_PAIRED}; CREATE TABLE replaced AS {values}")
            again = scratch.sql("SELECT sequence FROM paired WHERE is_sent AND sequence NOTNULL").to_arrow_table()
            replaced = scratch.sql("FROM replaced").to_arrow_table()["value"].cast(pa.string())
            return Resent(again["sequence"].to_pylist(), replaced.to_pylist(), scratch.sql(oldest).fetchall()[0][0])

        return in_scratch(compare)

    def column(self, loader: TableLoader, column: t.Field, with_open: bool = False) -> Iterator[pa.Array]:
        """Yield one column of the sealed rows."""
        for batch in self.staging.rows(_waiting(loader, with_open), arrow_schema([column])).batches():
            yield batch[column.name]

    def _stored(self, loader: TableLoader, since: int, wanted: pc.Expression | None = None) -> Rows:
        assert loader.stored
        fields, has = _compared(loader), {column.name for column in layout_of(loader.stored).columns}
        names = [field.name for field in fields if field.name in has] + [SEQUENCE]
        is_own = pc.field(SEQUENCE) < loader.stream.first_sequence
        if loader.shape.keys:
            names, is_own = [*names, DELETED_AT], is_own & pc.field(DELETED_AT).is_null()
        if loader.routed:
            names, is_own = [*names, STREAM], is_own & (pc.field(STREAM) == loader.plan.id)
        if since >= loader.stream.first_sequence:
            return self._comparable(fields, iter(()), None)
        rows = self.destination.scan(loader.stored.name, names, since - 1 if since else None, current=True)
        return self._comparable(fields, (batch.filter(is_own) for batch in rows.batches() if len(batch)), wanted)

    def _sent(self, loader: TableLoader, wanted: pc.Expression | None = None, with_open: bool = True) -> Rows:
        table = loader.shape.table
        rows = self.staging.rows(_waiting(loader, with_open), staged_schema(table.row))
        rows = parent_rows(rows, layout_of(table)) if table.unnesting else rows
        return self._comparable(_compared(loader), rows.batches(), wanted)

    def _comparable(
        self, fields: Sequence[t.Field], batches: Iterator[pa.RecordBatch], wanted: pc.Expression | None
    ) -> Rows:
        """Keep those columns, in a form that is the same before and after the destination has stored them."""
        can = self.destination.capabilities
        is_exact = can.json_as_spelt and can.null_lists and can.null_items
        loose = [field for field in fields if not is_exact and isinstance(field.type, t.Json | t.Struct | t.List)]
        schema = arrow_schema([*fields, SEQUENCE_FIELD])
        plain = pa.schema(f.with_type(pa.string()) if f.name in {f.name for f in loose} else f for f in schema)

        def converted() -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                batch = conform(batch, schema)
                batch = batch if wanted is None else batch.filter(wanted)
                for field in loose:
                    texts = [repr(_plain(value, field.type)) for value in batch[field.name].to_pylist()]
                    batch = batch.set_column(schema.names.index(field.name), field.name, pa.array(texts, pa.string()))
                yield batch

        return Rows.spooled(converted(), plain)


def _waiting(loader: TableLoader, with_open: bool) -> list[StagedBatch]:
    return loader.sealed.rows + loader.open.rows if with_open else loader.sealed.rows


def _compared(loader: TableLoader) -> list[t.Field]:
    table = loader.shape.table
    columns = {place.column.name: place.column for place in layout_of(table).places}
    return [columns[name] for name in table.key_columns or columns]


def _register(scratch: Scratch, value: str, **sides: Sequence[Rows]) -> None:
    """Make a view of each side, with a digest of every row."""
    for side, tables in sides.items():
        selects = ["SELECT NULL::UBIGINT AS digest, NULL AS value, NULL::BIGINT AS sequence WHERE FALSE"]
        for number, rows in enumerate(tables):
            scratch.register(f"{side}_{number}", rows)
            selects.append(f"SELECT {digest(rows.schema.names[:-1])}, {value}, {SEQUENCE} FROM {side}_{number}")
        scratch.execute(f"CREATE TEMPORARY VIEW {side} AS {' UNION ALL '.join(selects)}")


def _plain(value: Any, type_: t.Type) -> Any:
    match type_:
        case t.List():
            return [_plain(item, type_.item) for item in value or () if item is not None]
        case t.Struct():
            return [_plain((value or {}).get(field.name), field.type) for field in type_.fields]
        case t.Json() if value is not None:
            return canonical_json(parse_json(value))
    return value
