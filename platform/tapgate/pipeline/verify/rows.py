"""One side of a comparison: a stream's live rows in one table, and a fingerprint of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import ChildLayout
from tapgate.core.load import DELETED_AT, SEQUENCE, Rows
from tapgate.core.stored import STREAM
from tapgate.destinations.scratch import Scratch, in_scratch, quote
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, arrow_type, conform, has_value
from tapgate.schema.values import canonical_json, dump_json, parse_json

_POSITION = "_tapgate_row"
# DuckDB gives some unequal values of other types one hash, such as the decimals 0 and -0.01, or [] and null.
_HASHED_AS_IT_IS = (t.Integer, t.Double, t.Boolean, t.Text, t.Json, t.Date, t.Time, t.Timestamp)


@dataclass(frozen=True)
class Compared:
    """What counts when two rows are compared."""

    columns: Sequence[t.Field]
    children: Sequence[ChildLayout]
    null_lists: bool  # as in `Capabilities`

    @property
    def names(self) -> list[str]:
        return [*(column.name for column in self.columns), *(child.name for child in self.children)]

    @property
    def has_spellings(self) -> bool:
        """Tell whether equal values may be stored in more than one way."""
        fields = (*self.columns, *(column for child in self.children for column in child.columns))
        return any(self.may_be_respelt(field.type) for field in fields)

    def may_be_respelt(self, type_: t.Type) -> bool:
        if isinstance(type_, t.Struct):
            return any(self.may_be_respelt(field.type) for field in type_.fields)
        if isinstance(type_, t.List):
            return not self.null_lists or self.may_be_respelt(type_.item)
        return isinstance(type_, t.Json)


@dataclass(frozen=True)
class Side:
    """Masks go by a row's position in `rows`, whichever of those are `chosen`."""

    rows: Rows
    children: Mapping[str, Rows]  # by table
    chosen: Mask

    @staticmethod
    def live(rows: Rows, children: Mapping[str, Rows], stream: str | None) -> "Side":
        """Choose the rows that are not deleted, and in a routed table are of that stream."""
        side = Side(rows, children, np.ones(rows.count, bool))
        side = side.only(side.where(lambda batch: ~has_value(batch[DELETED_AT])))
        if stream is None:
            return side
        return side.only(side.where(lambda batch: pc.equal(batch[STREAM], stream).fill_null(False)))

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.chosen))

    def only(self, mask: Mask) -> "Side":
        return replace(self, chosen=self.chosen & mask)

    def first(self, count: int) -> "Side":
        return self.only(self._mask_at(np.flatnonzero(self.chosen)[:count]))

    def among(self, flags: Mask) -> "Side":
        """Narrow it by one flag for each chosen row."""
        return self.only(self._mask_at(np.flatnonzero(self.chosen)[flags]))

    def _mask_at(self, positions: np.ndarray) -> Mask:
        mask = np.zeros(self.rows.count, bool)
        mask[positions] = True
        return mask

    def where(self, test: Callable[[pa.RecordBatch], Any]) -> Mask:
        """Mark the chosen rows for which the test, which gives a flag for each row of a batch, holds."""
        mask = np.zeros(self.rows.count, bool)
        for positions, batch in self._chosen_batches():
            mask[positions] = np.asarray(test(batch))
        return mask

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for _, batch in self._chosen_batches())

    def _chosen_batches(self) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
        start = 0
        for batch in self.rows.batches() if self.chosen.any() else ():
            keep = self.chosen[start : start + len(batch)]
            if keep.any():
                yield start + np.flatnonzero(keep), batch if keep.all() else batch.filter(keep)
            start += len(batch)

    def fingerprints(self, scratch: Scratch, name: str, compared: Compared, by_value: bool) -> str:
        """Give a query of each chosen row's `position`, its `parts` (a hash for each compared name) and its `hash`."""

        def numbered() -> Iterator[pa.RecordBatch]:
            return (batch.append_column(_POSITION, pa.array(places)) for places, batch in self._chosen_batches())

        def register(table: str, rows: Rows, fields: Sequence[t.Field]) -> None:
            scratch.register(table, _respelt(rows, fields, compared) if by_value else rows)

        schema = self.rows.schema.append(pa.field(_POSITION, pa.int64()))
        register(name, Rows(schema, self.count, numbered), compared.columns)
        parts, joins = [_hashable(column, name) for column in compared.columns], ""
        for number, child in enumerate(compared.children):
            items, link = f"{name}_{number}", f"{name}.{quote(child.link)}"
            register(items, self.children[child.name], child.columns)
            item = ", ".join(_hashable(column, items) for column in child.columns)
            sums = f"SELECT {SEQUENCE}, sum(hash({item})) AS items FROM {items} GROUP BY ALL"
            joins += f" LEFT JOIN ({sums}) AS {items}_sums ON {items}_sums.{SEQUENCE} = {link}"
            parts.append(f"concat({link} IS NULL, {items}_sums.items)")
        listed = ", ".join(f"hash({part})" for part in parts)
        return (
            f"SELECT {_POSITION} AS position, [{listed}] AS parts, hash({', '.join(parts)}) AS hash FROM {name}{joins}"
        )


def key_hashes(batches: Iterator[pa.RecordBatch], keys: Sequence[t.Field]) -> np.ndarray:
    """Give a number for the key of each row, in their order."""
    schema = pa.schema([(key.name, arrow_type(key.type)) for key in keys])
    found = [np.zeros(0, np.uint64)]
    for batch in batches:

        def run(scratch: Scratch, batch: pa.RecordBatch = batch) -> np.ndarray:
            scratch.register("keys", conform(batch, schema))
            hashes = scratch.sql(f"SELECT hash({', '.join(_hashable(key, 'keys') for key in keys)}) FROM keys")
            return np.asarray(hashes.to_arrow_table()[0])

        found.append(in_scratch(run))
    return np.concatenate(found)


def _hashable(column: t.Field, table: str) -> str:
    name = f"{table}.{quote(column.name)}"
    return name if isinstance(column.type, _HASHED_AS_IT_IS) else f"CAST({name} AS VARCHAR)"


# One spelling for each value, as a tap may reorder an object's fields, and a warehouse may respell JSON.


def _respelt(rows: Rows, fields: Sequence[t.Field], compared: Compared) -> Rows:
    def batches() -> Iterator[pa.RecordBatch]:
        for batch in rows.batches():
            for field in fields:
                if compared.may_be_respelt(field.type):
                    values = [_by_value(cell, field.type, compared) for cell in batch[field.name].to_pylist()]
                    column = pa.array(values, arrow_type(field.type))
                    batch = batch.set_column(batch.schema.names.index(field.name), field.name, column)
            yield batch

    return replace(rows, batches=batches)


def _by_value(cell: Any, type_: t.Type, compared: Compared) -> Any:
    if isinstance(type_, t.List) and (cell is not None or not compared.null_lists):
        return [_by_value(item, type_.item, compared) for item in cell or ()]
    if cell is not None and isinstance(type_, t.Struct):
        return {field.name: _by_value(cell[field.name], field.type, compared) for field in type_.fields}
    if cell is not None and isinstance(type_, t.Json):
        try:
            return dump_json(canonical_json(parse_json(cell)))
        except (ValueError, RecursionError):  # someone has changed it by hand
            return cell
    return cell
