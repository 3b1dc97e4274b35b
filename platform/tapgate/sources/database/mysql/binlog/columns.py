"""The commonest types of a row event, read a column at a time. Each gives None where a value needs its spelling."""

import numpy as np
import pyarrow as pa

from tapgate.schema.arrow import only_where
from tapgate.sources.database.changes import Cells, numbers_at
from tapgate.sources.database.mysql import values
from tapgate.sources.database.mysql.binlog.packed import DIGIT_BYTES, digit_groups


def integers(size: int, is_signed: bool, data: bytes, cells: Cells) -> pa.Array:
    spare_bits = 64 - 8 * size
    numbers = numbers_at(data, cells.starts, "<i8" if is_signed else "<u8") << spare_bits >> spare_bits
    return pa.array(numbers, mask=cells.sizes < 0)


def floats(size: int, data: bytes, cells: Cells) -> pa.Array:
    numbers = pa.array(numbers_at(data, cells.starts, f"<f{size}"), mask=cells.sizes < 0)
    doubles = values.without_negative_zero(numbers.cast(pa.float64()))
    return values.shortest_floats(doubles) if size == 4 else doubles


def decimals(precision: int, scale: int, data: bytes, cells: Cells) -> pa.Array | None:
    """Read those whose digits fit 64 bits. `packed.decimal` describes the layout."""
    places, has_value = cells.starts, cells.sizes >= 0
    is_negative = numbers_at(data, places, "u1") < 0x80
    numbers, sign_bit = np.zeros(len(places), np.int64), 0x80
    for digits in filter(None, digit_groups(precision, scale)):
        if (numbers[has_value] >= 9 * 10 ** (18 - digits)).any():
            return None
        size = DIGIT_BYTES[digits]
        group = _big_endian(data, places, size) ^ (sign_bit << 8 * (size - 1))
        numbers = numbers * 10**digits + np.where(is_negative, group ^ (256**size - 1), group)
        places, sign_bit = places + size, 0
    numbers = np.where(is_negative, -numbers, numbers)
    wide = pa.py_buffer(np.column_stack([numbers, numbers >> 63]).ravel())
    return only_where(has_value, pa.Array.from_buffers(pa.decimal128(precision, scale), len(numbers), [None, wide]))


def dates(data: bytes, cells: Cells) -> pa.Array | None:
    bits = numbers_at(data, cells.starts, "<i8") & 0xFFFFFF
    days = _days(bits >> 9, bits >> 5 & 15, bits & 31, cells)
    return None if days is None else pa.array(days.astype(np.int32), pa.date32(), mask=cells.sizes < 0)


def datetimes(digits: int, data: bytes, cells: Cells) -> pa.Array | None:
    bits = _big_endian(data, cells.starts, 5) & (2**39 - 1)
    years, months = np.divmod(bits >> 22, 13)
    days = _days(years, months, bits >> 17 & 31, cells)
    if days is None:
        return None
    seconds = days * 86_400 + (bits >> 12 & 31) * 3600 + (bits >> 6 & 63) * 60 + (bits & 63)
    micros = seconds * 10**6 + _micros(digits, data, cells.starts + 5)
    return pa.array(micros, pa.timestamp("us"), mask=cells.sizes < 0)


def timestamps(digits: int, data: bytes, cells: Cells) -> pa.Array | None:
    micros = _big_endian(data, cells.starts, 4) * 10**6 + _micros(digits, data, cells.starts + 4)
    if ((micros == 0) & (cells.sizes >= 0)).any():  # the zero date
        return None
    return pa.array(micros, pa.timestamp("us"), mask=cells.sizes < 0)


def _big_endian(data: bytes, places: np.ndarray, size: int) -> np.ndarray:
    numbers: np.ndarray = (numbers_at(data, places, ">u8") >> 64 - 8 * size).astype(np.int64)
    return numbers


def _micros(digits: int, data: bytes, places: np.ndarray) -> np.ndarray | int:
    size = (digits + 1) // 2
    return _big_endian(data, places, size) * 100 ** (3 - size) if size else 0


def _days(years: np.ndarray, months: np.ndarray, days: np.ndarray, cells: Cells) -> np.ndarray | None:
    """Count days from 1970. Give None where one is in no calendar, such as a zero date or 30 February."""
    month = ((years - 1970) * 12 + months - 1).astype("M8[M]")
    first, next_first = (start.astype("M8[D]").astype(np.int64) for start in (month, month + 1))
    is_real = (years > 0) & (months > 0) & (days > 0) & (days <= next_first - first)
    return first + days - 1 if (is_real | (cells.sizes < 0)).all() else None
