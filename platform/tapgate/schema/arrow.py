"""Arrow types for the type model, and batches of them."""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from tapgate.schema import types as t

TIMESTAMP = pa.timestamp("us", "UTC")
Mask = npt.NDArray[np.bool_]

_PLAIN = {
    t.Integer: pa.int64(),
    t.Double: pa.float64(),
    t.Boolean: pa.bool_(),
    t.Text: pa.string(),
    t.Json: pa.string(),
    t.Date: pa.date32(),
    t.Time: pa.time64("us"),
    t.Timestamp: TIMESTAMP,
}


def arrow_type(type_: t.Type) -> pa.DataType:
    match type_:
        case t.Numeric():
            return pa.decimal128(type_.precision, type_.scale)
        case t.Struct():
            return pa.struct(arrow_fields(type_))
        case t.List():
            return pa.list_(arrow_type(type_.item))
    return _PLAIN[type(type_)]


def arrow_fields(struct: t.Struct) -> list[pa.Field]:
    return [pa.field(field.name, arrow_type(field.type)) for field in struct.fields]


def arrow_schema(fields: Iterable[t.Field]) -> pa.Schema:
    return pa.schema(arrow_fields(t.Struct(tuple(fields))))


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A batch made under an earlier schema, widened, and with the fields added since then as nulls."""
    if batch.schema == schema:
        return batch
    present = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = []
    for field in schema:
        column = present.get(field.name)
        if column is None:
            column = pa.nulls(len(batch), field.type)
        columns.append(column if column.type == field.type else cast_wider(column, field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def cast_wider(column: pa.Array, type_: pa.DataType) -> pa.Array:
    """Cast by way of whole decimals, as Arrow takes no integers to a decimal of fewer than 19 whole digits."""

    def step(old: pa.DataType, new: pa.DataType) -> pa.DataType:
        if pa.types.is_list(old) and pa.types.is_list(new):
            return pa.list_(step(old.value_type, new.value_type))
        if pa.types.is_struct(old) and pa.types.is_struct(new):
            known = {field.name: field.type for field in old}
            return pa.struct((field.name, step(known.get(field.name, field.type), field.type)) for field in new)
        return pa.decimal128(t.MAX_PRECISION, 0) if pa.types.is_integer(old) and pa.types.is_decimal(new) else new

    return column.cast(step(column.type, type_)).cast(type_)


def grouped(batches: Iterable[pa.RecordBatch], group_bytes: int) -> Iterator[pa.Table]:
    """A group ends with the batch that brings it to that size."""
    group, size = [], 0
    for batch in filter(len, batches):
        group.append(batch)
        size += batch.nbytes
        if size >= group_bytes:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)


def as_mask(truths: pa.BooleanArray) -> Mask:
    """Give a NumPy mask in which null is false."""
    mask: Mask = (truths.fill_null(False) if truths.null_count else truths).to_numpy(zero_copy_only=False)
    return mask


def has_value(column: pa.Array) -> Mask:
    return as_mask(column.is_valid()) if column.null_count else np.ones(len(column), bool)


def only_where(mask: Mask, column: pa.Array) -> pa.Array:
    """Give a flat column with null outside the mask. Its values are not copied."""
    if mask.all():
        return column
    bits = np.packbits(np.concatenate([np.zeros(column.offset, bool), mask & has_value(column)]), bitorder="little")
    return pa.Array.from_buffers(
        column.type, len(column), [pa.py_buffer(bits), *column.buffers()[1:]], offset=column.offset
    )


def patched(column: pa.Array, rows: Mask, values: pa.Array, places: np.ndarray) -> pa.Array:
    """Give the column with `values[places]` in those rows."""
    picks = np.arange(len(column))
    picks[rows] = len(column) + places
    return pa.concat_arrays([column, values]).take(picks)
