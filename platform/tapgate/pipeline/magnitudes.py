"""The largest number in a column, staged or stored. A column that widens must go on holding it."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Protocol, runtime_checkable

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import place_of
from tapgate.core.load import Rows
from tapgate.core.stored import Table
from tapgate.destinations.base import Destination
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema
from tapgate.schema.evolve import walk


@runtime_checkable
class _Queryable(Protocol):
    def extremes(self, name: str, column: str) -> Sequence[object]: ...


def largest_staged(staging: Staging, batches: Sequence[StagedBatch], row: t.Struct, path: t.FieldPath) -> Decimal:
    if not (column := _column_at(row, path)):
        return Decimal(0)
    return _largest(staging.rows(batches, arrow_schema([row.base_fields()[path[0]]])), column.split("."))


def largest_stored(destination: Destination, table: Table | None, path: t.FieldPath) -> Decimal:
    """Give 0 for rows that were handed on, as converting them is up to their target."""
    column = table and _column_at(table.row, path)
    place = place_of(table, column) if table and column else None
    if not (place and table and table.loaded and destination.capabilities.holds_rows):
        return Decimal(0)
    if isinstance(destination, _Queryable) and not isinstance(place.column.type, t.Struct | t.List):
        return _magnitude(destination.extremes(place.table, place.column.name))
    return _largest(destination.scan(place.table, [place.column.name]), [place.column.name, *place.inside])


def _column_at(row: t.Struct, path: t.FieldPath) -> str | None:
    return next((column for at, column, field in walk(row) if at == path and not field.variant), None)


def _largest(rows: Rows, names: Sequence[str]) -> Decimal:
    extremes = []
    for batch in rows.batches():
        values = batch.to_struct_array()
        for name in names:
            values = pc.struct_field(values, [name])
            while pa.types.is_list(values.type):
                values = values.flatten()
        extremes += pc.min_max(values).as_py().values()
    return _magnitude(extremes)


def _magnitude(numbers: Sequence[object]) -> Decimal:
    return max((Decimal(str(number)).copy_abs() for number in numbers if number is not None), default=Decimal(0))
