"""Arrow columns as the rows of COPY's binary format, which the server reads much faster than text."""

import sys
from collections.abc import Iterator, Sequence
from struct import pack

import pyarrow as pa
import pyarrow.compute as pc

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = pack(">h", -1)

_NULL = pack(">i", -1)
_DAYS_TO_2000 = 10_957  # Postgres counts from there
_NEGATIVE = 0x4000


def binary_rows(columns: Sequence[pa.Array], count: int) -> memoryview:
    """Encode columns, each of the type that `postgres_type` gives its field. jsonb comes from `as_jsonb`."""
    pieces = [piece for column in columns for piece in _pieces(column)]
    rows = pc.binary_join_element_wise(
        pa.repeat(pack(">h", len(columns)), count), *pieces, b"", null_handling="replace", null_replacement=_NULL
    )
    return memoryview(rows.buffers()[2]).cast("B")[: pc.sum(pc.binary_length(rows)).as_py()]


def as_jsonb(texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("\1", texts, "")  # the version of its format


def _pieces(column: pa.Array) -> Iterator[pa.Array | bytes]:
    """Encode each value's length and bytes, in one piece or two. A null piece stands for a null value."""
    kind = column.type
    if column.null_count == len(column):
        yield _NULL
    elif pa.types.is_string(kind):
        yield _big_endian(pc.binary_length(column))
        yield (column.fill_null("") if column.null_count else column).view(pa.binary())
    elif pa.types.is_decimal(kind):
        yield _numeric(column)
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
            yield from (length, _big_endian(column))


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
