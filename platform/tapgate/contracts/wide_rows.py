"""Records too wide for a destination that limits the size of a row."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.capabilities import INLINE_BYTES, RESERVED_BYTES, is_long, may_overflow, row_bytes
from tapgate.core.layout import is_list_of_objects
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, as_mask

_Cell = tuple[t.Type, Any]
_NUMBER: _Cell = (t.Integer(), 0)  # a parent's link to its child rows, or a child's position


class RowLimit:
    def __init__(self, row_type: t.Struct, nesting: str, limit: int) -> None:
        self.row_type = row_type
        self.limit = limit
        self._nesting = nesting
        self.can_be_passed = may_overflow(self._column_types(row_type), limit)

    def size(self, row: dict[str, Any], keys: tuple[str, ...]) -> int:
        """Of the widest row that the record makes, in its table or a child table."""
        key_cells = [(field.type, row.get(field.name)) for field in self.row_type.fields if field.source in keys]
        return self._widest(self.row_type, row, [], key_cells)

    def may_be_passed(self, columns: Mapping[str, pa.Array], count: int) -> Mask:
        """Mark the rows whose `size` may pass the limit. Only for `nesting: native`."""
        total = pa.repeat(RESERVED_BYTES, count)
        for field in self.row_type.fields:
            values = columns.get(field.name)
            if values is None or values.null_count == len(values):
                continue
            if isinstance(field.type, t.Text):
                padded = pc.bit_wise_and(pc.add(pc.binary_length(values), 8), -8)
                size = pc.min_element_wise(padded, INLINE_BYTES, skip_nulls=False).fill_null(0)
            else:
                size = pc.if_else(values.is_valid(), INLINE_BYTES if is_long(field.type) else 8, 0)
            total = pc.add(total, size)
        return as_mask(pc.greater(total, self.limit))

    def _column_types(self, struct: t.Struct) -> Iterator[t.Type]:
        """Of the table and its child tables together, so no fewer than any one has."""
        for field in struct.fields:
            inner = field.type.item if isinstance(field.type, t.List) and self._is_table(field.type) else field.type
            if isinstance(inner, t.Struct) and self._nesting != "native":
                yield from (t.Integer(), *self._column_types(inner))
            else:
                yield field.type

    def _is_table(self, type_: t.Type) -> bool:
        return self._nesting == "tables" and is_list_of_objects(type_)

    def _widest(self, struct: t.Struct, row: dict[str, Any], own: list[_Cell], handed_down: list[_Cell]) -> int:
        cells, widest, inherited = list(own), 0, [*handed_down, _NUMBER]
        for type_, value in self._cells(struct, row):
            if isinstance(type_, t.List) and isinstance(type_.item, t.Struct) and self._is_table(type_):
                widest = max([widest, *(self._widest(type_.item, item or {}, inherited, inherited) for item in value)])
                cells.append(_NUMBER)
            else:
                cells.append((type_, value))
        return max(widest, row_bytes(cells))

    def _cells(self, struct: t.Struct, row: dict[str, Any]) -> Iterator[_Cell]:
        for field in struct.fields:
            if (value := row.get(field.name)) is None:
                continue
            if isinstance(field.type, t.Struct) and self._nesting != "native":
                yield from self._cells(field.type, value)
            else:
                yield field.type, value
