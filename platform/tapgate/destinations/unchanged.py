"""Whether a row has changed. Values count, and not how a source spelt them or a destination gave them back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import ChildLayout
from tapgate.core.load import NO_ROWS, SEQUENCE, SEQUENCE_FIELD, Rows, TableLoad
from tapgate.destinations.json_columns import may_be_quoted
from tapgate.destinations.key_histories import Numbers
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, arrow_schema, as_mask, conform, has_value
from tapgate.schema.values import Number, canonical_json, parse_json

_NUMBERS = (t.Integer, t.Double, t.Numeric)


class ChildRows:
    """The rows of one child table that the load brings, or that belong to its `stored` parents."""

    def __init__(
        self,
        part: TableLoad,
        child: ChildLayout,
        stored: Rows,
        read: Callable[[ChildLayout, Rows], Iterable[pa.RecordBatch]],
    ) -> None:
        self.child = child
        self.fields = child.columns[len(child.keys) :]
        self._schema = schema = arrow_schema((*self.fields, SEQUENCE_FIELD))
        self._brought = part.child_rows.get(child.name, NO_ROWS)
        links = (pa.record_batch({SEQUENCE: batch[child.link].drop_null()}) for batch in stored.batches())
        wanted = Rows.spooled(links, arrow_schema([SEQUENCE_FIELD]))
        self._stored = Rows.spooled(read(child, wanted) if wanted.count else (), schema)

    def lists(self, links: pa.Array) -> pa.Array:
        """Give the items of each link as a list. A replayed record's take the place of those that it stored before."""
        brought = self._with_links(self._brought, links)
        stored = self._with_links(self._stored, links.filter(pc.invert(pc.is_in(links, brought[SEQUENCE]))))
        order = [(name, "ascending") for name in (SEQUENCE, *self.child.positions)]
        items = pa.concat_batches([brought, stored]).sort_by(order)
        numbers, wanted = items[SEQUENCE].to_numpy(), links.fill_null(-1).to_numpy()
        starts, ends = np.searchsorted(numbers, wanted), np.searchsorted(numbers, wanted, "right")
        offsets = np.append(0, np.cumsum(ends - starts))
        places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], ends - starts)
        values = items.drop_columns(SEQUENCE).take(places).to_struct_array()
        return pa.ListArray.from_arrays(offsets.astype(np.int32), values, mask=links.is_null())

    def _with_links(self, rows: Rows, links: pa.Array) -> pa.RecordBatch:
        found = (conform(batch.filter(pc.is_in(batch[SEQUENCE], links)), self._schema) for batch in rows.batches())
        return pa.concat_batches(list(chain([pa.RecordBatch.from_pylist([], self._schema)], found)))


class RowComparison:
    def __init__(self, part: TableLoad, children: Sequence[ChildRows]) -> None:
        assert part.history
        uncompared = {*part.history.uncompared, *part.table.key_columns}
        self._fields = [place.column for place in part.layout.places if place.column.name not in uncompared]
        self._children = children
        self._capabilities = part.history.capabilities

    def are_same(self, rows: pa.RecordBatch, first: Numbers, second: Numbers) -> Mask:
        """Compare the rows at those places, pair by pair."""
        are_same = self._same_fields(
            dict(zip(rows.schema.names, rows.columns, strict=True)), self._fields, first, second
        )
        for children in self._children:
            links, open_ = rows[children.child.link], np.flatnonzero(are_same)
            lists = children.lists(links.take(np.append(first[open_], second[open_])))
            old, new = lists[: len(open_)], lists[len(open_) :]
            same_items = self._same_lists(old, new, t.Struct(children.fields))
            are_same[open_] = same_items & (has_value(old) == has_value(new))
        return are_same

    def _same_fields(
        self, columns: Mapping[str, pa.Array], fields: Sequence[t.Field], first: Numbers, second: Numbers
    ) -> Mask:
        """Compare each field only in the pairs that are the same so far."""
        are_same = np.ones(len(first), bool)
        for homes in _homes_of_values(fields):
            open_ = np.flatnonzero(are_same)
            old, new = ([columns[home.name].take(rows[open_]) for home in homes] for rows in (first, second))
            same = np.all([self._same(a, b, home.type) for home, a, b in zip(homes, old, new, strict=True)], axis=0)
            has_moved = np.any([has_value(a) != has_value(b) for a, b in zip(old[1:], new[1:], strict=True)], axis=0)
            for row in np.flatnonzero(has_moved).tolist():  # from a variant to its column, which has been widened
                same[row] = _value_in(old, row) == _value_in(new, row)
            are_same[open_] = same
        return are_same

    def _same(self, old: pa.Array, new: pa.Array, type_: t.Type) -> Mask:
        has_old, has_new = has_value(old), has_value(new)
        if isinstance(type_, t.List):
            same = self._same_lists(old, new, type_.item)
            return same & (has_old == has_new) if self._capabilities.null_lists else same
        if isinstance(type_, t.Struct):
            both, places = pa.concat_arrays([old, new]), np.arange(len(old))
            columns = dict(zip(both.type.names, both.flatten(), strict=True))
            same = self._same_fields(columns, type_.fields, places, places + len(old))
        else:
            same = as_mask(pc.equal(old, new)).copy()
        if isinstance(type_, t.Double):
            same |= as_mask(pc.and_(pc.is_nan(old), pc.is_nan(new)))
        if isinstance(type_, t.Json):
            rows = np.flatnonzero(~same & has_old & has_new)
            texts = zip(old.take(rows).to_pylist(), new.take(rows).to_pylist(), strict=True)
            same[rows] = [self._same_json(parse_json(before), parse_json(after)) for before, after in texts]
        return np.where(has_old & has_new, same, has_old == has_new)

    def _same_lists(self, old: pa.Array, new: pa.Array, item: t.Type) -> Mask:
        """Take null for an empty list."""
        same = as_mask(pc.equal(*(pc.list_value_length(lists).fill_null(0) for lists in (old, new)))).copy()
        rows = np.flatnonzero(same & has_value(old) & has_value(new))
        old, new = old.take(rows), new.take(rows)
        differs = ~self._same(old.flatten(), new.flatten(), item)
        same[rows[pc.list_parent_indices(old).to_numpy()[differs]]] = False
        return same

    def _same_json(self, old: Any, new: Any) -> bool:
        if type(old) is dict and type(new) is dict:
            return old.keys() == new.keys() and all(self._same_json(old[name], new[name]) for name in old)
        if type(old) is list and type(new) is list:
            return len(old) == len(new) and all(map(self._same_json, old, new))
        if type(old) is str and type(new) in (int, Number):
            return not self._capabilities.json_as_spelt and old == str(new) and may_be_quoted(old)
        return repr(canonical_json(old)) == repr(canonical_json(new))


def _homes_of_values(fields: Sequence[t.Field]) -> list[list[t.Field]]:
    """Group each column of numbers with its variants of numbers, and one of text with its variant of text."""
    kinds = [{field.name for field in fields if isinstance(field.type, kind)} for kind in (_NUMBERS, t.Text)]
    homes: dict[str, list[t.Field]] = {}
    for field in sorted(fields, key=lambda field: field.variant is not None):
        base = field.name.rpartition("__v_")[0] if field.variant else field.name
        is_alike = any({base, field.name} <= names for names in kinds)
        homes.setdefault(base if is_alike else field.name, []).append(field)
    return list(homes.values())


def _value_in(columns: Sequence[pa.Array], row: int) -> str | None:
    """Spell the exact value, which a variant has where its column holds it only roughly."""
    values = (column[row].as_py() for column in reversed(columns))
    value = next((value for value in values if value is not None), None)
    return value if value is None or isinstance(value, str) else repr(canonical_json(Number(str(value))))
