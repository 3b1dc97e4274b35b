"""Arrow batches to COPY in its binary format, and back from its CSV, in which only a null has no quotes."""

import io
import selectors
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import groupby
from struct import pack

import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tapgate.core.load import Rows
from tapgate.destinations.json_columns import JsonWriter, column_from_json, is_json
from tapgate.postgres.watch import WatchedConnection
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, arrow_type

_CHUNK_BYTES = 2**20
_PARSING = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
_STRING_OR_SPACE = r'("(?:[^"\\]|\\.)*")| '


HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = pack(">h", -1)

_NULL = pack(">i", -1)
_DAYS_TO_2000 = 10_957  # Postgres counts from there
_NEGATIVE = 0x4000


def copy_in(
    connection: WatchedConnection,
    target: str,
    fields: Sequence[t.Field],
    rows: Rows,
    on_quoted: Callable[[str], None],
    is_new: bool,
) -> int:
    """Copy rows to `target`, a table with its columns, and count them. `on_quoted` hears of numbers that jsonb lacks.

    The rows of a table that `is_new` in this transaction are frozen, which saves the server writing them twice.
    """
    writers = {
        field.name: JsonWriter(_jsonb_holds, partial(on_quoted, field.name)) for field in fields if is_json(field.type)
    }

    def column(batch: pa.RecordBatch, field: t.Field) -> pa.Array:
        values = batch[field.name]
        if field.name in writers:
            return as_jsonb(writers[field.name].column(values, field.type).cast(pa.string()))
        return values if values.type == arrow_type(field.type) else values.cast(arrow_type(field.type))

    options = "FORMAT binary, FREEZE" if is_new else "FORMAT binary"
    cursor = connection.cursor()
    with cursor.copy(f"COPY {target} FROM STDIN ({options})") as copy:
        copy.write(HEADER)
        for batch in rows.batches():
            for part in _slices(batch):
                copy.write(binary_rows([column(part, field) for field in fields], len(part)))
                _flush(connection)
        copy.write(TRAILER)
    return cursor.rowcount


def copy_out(connection: psycopg.Connection, query: str, fields: Sequence[t.Field]) -> Iterator[pa.RecordBatch]:
    chunk = bytearray()
    with connection.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)") as copy:
        for row in copy:
            chunk += row
            if len(chunk) >= 4 * _CHUNK_BYTES:
                yield from _parsed(chunk, fields)
                chunk = bytearray()
    if chunk:
        yield from _parsed(chunk, fields)


def _jsonb_holds(number: Decimal) -> bool:
    return number.is_finite() and number.adjusted() < 131_072 and int(number.as_tuple().exponent) >= -16_383


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut batches small enough that the server reads one while the next is written."""
    step = max(256, len(batch) * _CHUNK_BYTES // max(1, batch.nbytes))
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _flush(connection: WatchedConnection) -> None:
    """Wait until all is sent. Left alone, libpq would buffer all that the server is not yet ready for."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ | selectors.EVENT_WRITE)
        while connection.pgconn.flush():
            began, ready = time.monotonic(), selector.select(1)
            connection.note_wait(began, bool(ready))
            if any(events & selectors.EVENT_READ for _, events in ready):
                connection.pgconn.consume_input()


def _parsed(chunk: bytearray, fields: Sequence[t.Field]) -> Iterator[pa.RecordBatch]:
    types = {field.name: pa.string() if is_json(field.type) else arrow_type(field.type) for field in fields}
    names = [str(place) for place in range(len(fields))]  # a column may be asked for twice
    converting = pyarrow.csv.ConvertOptions(
        column_types={name: types[field.name] for name, field in zip(names, fields, strict=True)},
        null_values=[""],
        true_values=["t"],
        false_values=["f"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    reading = pyarrow.csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False)
    schema = arrow_schema(fields)
    for batch in pyarrow.csv.read_csv(io.BytesIO(chunk), reading, _PARSING, converting).to_batches():
        columns = [_typed(values, field.type) for values, field in zip(batch.columns, fields, strict=True)]
        yield pa.record_batch(columns, schema=schema)


def _typed(values: pa.Array, type_: t.Type) -> pa.Array:
    if isinstance(type_, t.Json):
        return pc.replace_substring_regex(values, _STRING_OR_SPACE, r"\1")  # jsonb prints spaces of its own
    return column_from_json(values, type_) if is_json(type_) else values


# Arrow columns as the rows of COPY's binary format, which the server reads much faster than text.


def binary_rows(columns: Sequence[pa.Array], count: int) -> memoryview:
    """Encode columns, each of the type that `postgres_type` gives its field. jsonb comes from `as_jsonb`."""
    pieces = [pack(">h", len(columns)), *(piece for column in columns for piece in _pieces(column))]
    joined: list[pa.Array] = []
    for has_any_width, run in groupby(pieces, lambda piece: isinstance(piece, pa.Array)):
        neighbours = list(run)
        joined += neighbours if has_any_width else [_side_by_side(neighbours, count)]
    rows = pc.binary_join_element_wise(*joined, b"", null_handling="replace", null_replacement=_NULL)
    return memoryview(rows.buffers()[2]).cast("B")[: pc.sum(pc.binary_length(rows)).as_py()]


def as_jsonb(texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("\1", texts, "")  # the version of its format


def _side_by_side(pieces: Sequence[np.ndarray | bytes], count: int) -> pa.Array:
    """Join constants and big-endian numbers. Arrow's join takes as long for each of them as for a text."""
    forms = [f"V{len(piece)}" if isinstance(piece, bytes) else piece.dtype.newbyteorder(">") for piece in pieces]
    rows = np.empty(count, [(str(place), form) for place, form in enumerate(forms)])
    for place, piece in enumerate(pieces):
        rows[str(place)] = piece
    return pa.Array.from_buffers(pa.binary(rows.itemsize), count, [None, pa.py_buffer(rows.view("u1"))]).cast(
        pa.binary()
    )


def _pieces(column: pa.Array) -> Iterator[pa.Array | np.ndarray | bytes]:
    """Encode each value's length and bytes, in one piece or two. A null piece stands for a null value."""
    kind = column.type
    if column.null_count == len(column):
        yield _NULL
    elif pa.types.is_string(kind):
        yield pc.binary_length(column).fill_null(-1).to_numpy()
        yield (column.fill_null("") if column.null_count else column).view(pa.binary())
    elif pa.types.is_decimal(kind):
        yield _numeric(column)
    elif pa.types.is_boolean(kind) and not column.null_count:
        yield from (pack(">i", 1), column.to_numpy(zero_copy_only=False))
    elif pa.types.is_boolean(kind):
        yield pc.if_else(column, pack(">i?", 1, True), pack(">i?", 1, False))
    else:
        if pa.types.is_date32(kind):
            column = pc.subtract(column.view(pa.int32()), pa.scalar(_DAYS_TO_2000, pa.int32()))
        elif pa.types.is_timestamp(kind):
            column = pc.subtract(column.view(pa.int64()), _DAYS_TO_2000 * 86_400 * 10**6)
        length = pack(">i", kind.byte_width)
        if column.null_count:
            yield pc.binary_replace_slice(_big_endian(column), 0, 0, length)
        else:
            yield from (length, column.view(pa.from_numpy_dtype(f"i{kind.byte_width}")).to_numpy())


def _big_endian(numbers: pa.Array) -> pa.Array:
    native = numbers.view(pa.binary(numbers.type.byte_width)).cast(pa.binary())
    return pc.binary_reverse(native) if sys.byteorder == "little" else native


def _numeric(column: pa.Array) -> pa.Array:
    """Encode the length, how many digits of base 10,000, the place of the first, sign, scale and digits."""
    scale = column.type.scale
    unscaled = column.view(pa.decimal128(38, 0)).cast(pa.string())
    text = pc.ascii_ltrim(unscaled, "-")
    before = (max(1, pc.max(pc.binary_length(text)).as_py() - scale) + 3) // 4
    count = before + (scale + 3) // 4
    text = pc.ascii_rpad(pc.ascii_lpad(text, 4 * before + scale, "0"), 4 * count, "0").view(pa.binary())
    digits = (_big_endian(pc.binary_slice(text, 4 * n, 4 * n + 4).cast(pa.int16())) for n in range(count))
    heads = (pack(">i4h", 8 + 2 * count, count, before - 1, sign, scale) for sign in (_NEGATIVE, 0))
    return pc.binary_join_element_wise(pc.if_else(pc.starts_with(unscaled, "-"), *heads), *digits, b"")
