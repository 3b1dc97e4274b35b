"""One JSON value as what Avro stores for a leaf. A value that changes on the way leaves a note."""

import base64
import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any, Literal

from tapgate.schema import types as t
from tapgate.schema.description import Leaf, type_name
from tapgate.schema.scalars import (
    MISFIT,
    NUMBER_TEXT,
    exact,
    fraction_digits,
    is_double,
    read_timestamp,
    reader_for,
    shortest_form,
)
from tapgate.schema.values import Number, dump_json, excerpt, is_unicode

Converter = Callable[[Any], Any]
Steps = list[str | int]

EPOCH_DAY = date(1970, 1, 1).toordinal()
_DAY_MICROS = 86_400_000_000
ZONED_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:Z|[+-]\d\d:\d\d)?", re.ASCII)
_FRACTION = re.compile(r"\.(\d+)")
_FLOAT = struct.Struct("<f")


class Misfit(Exception):
    def __init__(self, cause: str, *steps: str | int) -> None:
        self.cause = cause
        self.steps: Steps = list(steps)  # each enclosing value adds its own in front


@dataclass
class Note:
    kind: Literal["float", "double", "time", "zone", "symbol", "left out"]
    value: Any
    steps: Steps = field(default_factory=list)


def converter(source: Leaf | None, target: Leaf, notes: list[Note]) -> Converter:
    """Return the converter for any leaf but an enum. It raises `Misfit`."""
    match target.type:
        case t.Json():
            return dump_json
        case t.Text() if target.encoding:
            return _bytes(source.encoding if source else target.encoding, target)
        case t.Text():
            return _text(source is not None and source.type == t.Text(takes_numbers=True))
        case t.Double():
            return _floating(target, [] if source and source.binary_float else notes)
        case t.Numeric():
            return _decimal(target.type, target.size, bool(source and getattr(source.type, "takes_text", False)))
        case t.Time() | t.Timestamp():
            return _moment(target, notes)
        case t.Date():
            return _date(target, notes)
    read = reader_for(target.type, cast=False)

    def convert(value: Any) -> Any:
        stored = read(value)
        if stored is MISFIT or (target.narrow and not -(2**31) <= stored < 2**31):
            raise misfit(value, target)
        return stored

    return convert


def misfit(value: Any, target: Leaf, way_out: str = "") -> Misfit:
    return Misfit(f"{excerpt(value)} does not fit the type {type_name(target)}{way_out}")


def _text(takes_numbers: bool) -> Converter:
    def convert(value: Any) -> str:
        if type(value) is str and is_unicode(value):
            return value
        if takes_numbers and type(value) in (int, Number):
            return str(value)
        raise Misfit("it holds half a surrogate pair") if type(value) is str else misfit(value, Leaf(t.Text()))

    return convert


def _bytes(encoding: str | None, target: Leaf) -> Converter:
    def convert(value: Any) -> bytes:
        if type(value) is not str:
            raise misfit(value, target)
        try:
            if encoding == "base16":
                data = bytes.fromhex(value)
            else:
                data = base64.b64decode("".join(value.split()), validate=True) if encoding else value.encode()
        except ValueError:
            raise Misfit(f"{excerpt(value)} is not {encoding or 'valid text'}") from None
        if target.size not in (None, len(data)):
            raise Misfit(f"{excerpt(value)} is {len(data)} bytes, not {target.size}")
        return data

    return convert


def _floating(target: Leaf, notes: list[Note]) -> Converter:
    def convert(value: Any) -> float:
        if type(value) is not Number and type(value) is not int:
            raise misfit(value, target)
        text = str(value)
        stored = given = float(text)
        if target.narrow:
            try:
                stored = _FLOAT.unpack(_FLOAT.pack(given))[0]
            except OverflowError:
                stored = math.inf
        if len(text) > (6 if target.narrow else 15) or "e" in text or "E" in text:
            if math.isinf(stored) and exact(value).is_finite():
                raise misfit(value, target)
            if not (_is_float(exact(value), stored) if target.narrow else is_double(value)):
                notes.append(Note("float" if target.narrow else "double", value))
        return given

    return convert


def _is_float(number: Decimal, stored: float) -> bool:
    """Say whether a reader that prints the 32-bit float in its shortest form gets the number back."""
    if not number.is_finite() or number == Decimal(stored):
        return True
    spellings = (f"{stored:.{digits}e}" for digits in range(9))
    return number == Decimal(next(spelling for spelling in spellings if _reads_as(spelling, stored)))


def _reads_as(text: str, stored: float) -> bool:
    try:
        return bool(_FLOAT.unpack(_FLOAT.pack(float(text)))[0] == stored)
    except OverflowError:
        return False


def _decimal(type_: t.Numeric, size: int | None, takes_text: bool) -> Converter:
    unit: int = 10**type_.scale
    room = type_.precision - type_.scale
    way_out = ", and is never rounded. Use `--numbers decimal`, or a wider decimal in the schema or read schema"

    def unscaled(value: Any) -> int:
        if type(value) is Number:
            whole, _, fraction = value.text.partition(".")
            if len(whole) <= room and len(fraction) <= type_.scale and fraction.isdigit():  # the usual spelling
                return int(whole + fraction.ljust(type_.scale, "0"))
        given = Number(value) if type(value) is str and takes_text and NUMBER_TEXT.fullmatch(value) else value
        if (type(given) is not Number and type(given) is not int) or not (number := exact(given)).is_finite():
            raise misfit(value, Leaf(type_))
        if fraction_digits(number) > type_.scale:
            number = shortest_form(number)
        if number and (number.adjusted() >= room or fraction_digits(number) > type_.scale):
            raise misfit(value, Leaf(type_), way_out)
        numerator, denominator = number.as_integer_ratio() if number else (0, 1)
        return numerator * unit // denominator

    def convert(value: Any) -> bytes:
        number = unscaled(value)
        return number.to_bytes(size or number.bit_length() // 8 + 1, "big", signed=True)

    return convert


def _date(target: Leaf, notes: list[Note]) -> Converter:
    read = reader_for(t.Date(), cast=False)

    def convert(value: Any) -> int:
        zoned = ZONED_DATE.fullmatch(value) if type(value) is str else None
        day: date = read(zoned[1] if zoned else value)
        if day is MISFIT:
            raise misfit(value, target, " (YYYY-MM-DD)")
        if zoned and value[10:].strip("Z+-0:"):
            notes.append(Note("zone", value))
        return day.toordinal() - EPOCH_DAY

    return convert


def _moment(target: Leaf, notes: list[Note]) -> Converter:
    is_time, digits = isinstance(target.type, t.Time), 3 if target.millis else 6

    def convert(value: Any) -> int:
        micros: int = read_timestamp(f"2000-01-02T{value}" if is_time else value)
        if micros is MISFIT:
            raise misfit(value, target, " (hh:mm:ss)" if is_time else " (YYYY-MM-DDThh:mm:ss, years 1 to 9999)")
        if "." in value and (found := _FRACTION.search(value)) and found[1][digits:].strip("0"):
            notes.append(Note("time", value))
        micros = micros % _DAY_MICROS if is_time else micros
        return micros // 1000 if target.millis else micros

    return convert
