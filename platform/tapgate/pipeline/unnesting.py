"""Staged rows, which are nested, as the rows of flattened tables and child tables."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import ChildLayout, ColumnPath, TableLayout
from tapgate.core.load import PRESENT, SEQUENCE, STAGED_COLUMNS, Rows, staged_schema
from tapgate.schema import types as t

_OURS = [field.name for field in STAGED_COLUMNS]


def parent_rows(rows: Rows, layout: TableLayout) -> Rows:
    return _converted(rows, layout.columns, partial(_parent_columns, layout), rows.count)


def child_rows(rows: Rows, child: ChildLayout) -> Rows:
    count = sum(len(_items(batch.to_struct_array(), child)[0]) for batch in rows.batches())
    return _converted(rows, child.columns, partial(_child_columns, child), count)


def _converted(
    rows: Rows, columns: tuple[t.Field, ...], convert: Callable[[pa.StructArray], list[pa.Array]], count: int
) -> Rows:
    schema = staged_schema(t.Struct(columns))
    return Rows(
        schema,
        count,
        lambda: (
            pa.RecordBatch.from_arrays(convert(batch.to_struct_array()), schema=schema) for batch in rows.batches()
        ),
    )


def _at(structs: pa.StructArray, path: ColumnPath) -> pa.Array:
    return pc.struct_field(structs, list(path))


def _parent_columns(layout: TableLayout, rows: pa.StructArray) -> list[pa.Array]:
    links = (pc.if_else(_at(rows, link.path).is_valid(), rows.field(SEQUENCE), None) for link in layout.links)
    return [*(_at(rows, place.path) for place in layout.places), *links, *map(rows.field, (*_OURS, PRESENT))]


def _child_columns(child: ChildLayout, rows: pa.StructArray) -> list[pa.Array]:
    items, parents, positions = _items(rows, child)
    return [
        *(_at(rows, key.path).take(parents) for key in child.keys),
        *positions,
        *(_at(items, place.path) for place in child.places),
        *(rows.field(name).take(parents) for name in _OURS),
        pa.nulls(len(items), pa.string()),
    ]


def _items(rows: pa.StructArray, child: ChildLayout) -> tuple[pa.StructArray, pa.Array, list[pa.Array]]:
    """Give the items of the innermost list, the row of each, and its position in each list on the way."""
    items, carried = rows, [pa.arange(0, len(rows))]
    for path in child.lists:
        lists = _at(items, path)
        given = lists.is_valid()
        lists = lists.filter(given)
        items, owners = pc.list_flatten(lists), pc.list_parent_indices(lists)
        position = pc.subtract(pa.arange(0, len(items)), lists.offsets.take(owners))
        carried = [*(column.filter(given).take(owners) for column in carried), position]
    return items, carried[0], carried[1:]
