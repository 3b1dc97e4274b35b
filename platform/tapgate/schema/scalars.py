"""Read one JSON value as one scalar type. Nothing converts unless it loses nothing."""

import math
import re
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.values import Number, parse_json

# Takes a value that is not null and gives what Arrow stores for it, or MISFIT.
Reader = Callable[[Any], Any]
MISFIT: Any = object()

NUMBER_TEXT = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|NaN|-?Infinity", re.ASCII)
_INTEGER_TEXT = re.compile(r"-?(?:0|[1-9]\d*)(?:\.0+)?", re.ASCII)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,9})?)?"
_ZONE = r"(?: ?(?:[Zz]|UTC|(?P<sign>[+-])(?P<h>[01]\d|2[0-3])(?::?(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d))?)?))?"
_TIMESTAMP = re.compile(rf"(?P<local>\d{{4}}-\d\d-\d\d(?P<clock>[Tt ]{_CLOCK})?)(?(clock){_ZONE})", re.ASCII)
_TIME = re.compile(f"(?P<local>{_CLOCK}){_ZONE}", re.ASCII)

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
FIRST_MICROS, LAST_MICROS = ((limit - _EPOCH) // _MICROSECOND for limit in (datetime.min, datetime.max))
_DOUBLE_DIGITS = 17  # enough to spell any double
SURE_DIGITS = 15  # a double gives back any number of so many
BELOW_A_MICROSECOND = r"\.\d{6}0*[1-9]"
_WIDE = Context(prec=2 * t.MAX_PRECISION, rounding=ROUND_HALF_UP)


def reader_for(type_: t.Type, cast: bool) -> Reader:
    match type_:
        case t.Integer():
            return partial(_read_integer, cast)
        case t.Double():
            return partial(_read_double, cast)
        case t.Numeric():
            return partial(_read_decimal, type_, cast or type_.takes_text)
        case t.Boolean():
            return partial(_read_boolean, cast)
        case t.Text():
            return partial(_read_text, cast, cast or type_.takes_numbers)
        case t.Date():
            return partial(_read_date, cast)
        case t.Time():
            return _read_time
        case t.Timestamp():
            return read_timestamp
    raise TypeError(f"{t.describe(type_)} is not a scalar type")


def exact(value: int | Number) -> Decimal:
    return value.decimal() if isinstance(value, Number) else Decimal(value)


def fraction_digits(number: Decimal) -> int:
    """Count how many digits a finite number needs after the point."""
    _, digits, exponent = number.as_tuple()
    assert isinstance(exponent, int)
    trailing_zeros = len(digits) - len(bytes(digits).rstrip(b"\0"))
    return max(0, -exponent - trailing_zeros) if number else 0


def shortest_form(number: Decimal) -> Decimal:
    """Return what was meant by a long literal that is a double written out in full; any other number as it is."""
    if number.is_finite() and len(number.as_tuple().digits) > _DOUBLE_DIGITS and fraction_digits(number):
        double = float(number)
        if Decimal(double) == number:
            return Decimal(repr(double))
    return number


def is_double(value: int | Number) -> bool:
    """Say whether a double holds this number without loss."""
    number = exact(value)
    if not number.is_finite():
        return True
    double = float(number)
    return math.isfinite(double) and number in (Decimal(repr(double)), Decimal(double))


def is_rounded(value: Any, double: float) -> bool:
    """Say whether storing `double` for this value loses digits. Text is read only where it does not."""
    if type(value) is str or (len(str(value)) <= SURE_DIGITS and abs(double) >= sys.float_info.min):
        return False
    return not is_double(value)


def is_printed_double(value: Any, double: float) -> bool:
    """Say whether the value is that double to 17 digits, as C and R print one."""
    return type(value) is Number and value.decimal() == Decimal(f"{double:.{_DOUBLE_DIGITS}g}")


def is_cut(value: str) -> bool:
    """Say whether a timestamp or a time has digits that its column drops."""
    return re.search(BELOW_A_MICROSECOND, value) is not None


def nearest(column: t.Double | t.Numeric, cast: bool, value: Any) -> Any:
    """Round a number that the column's reader has refused. Give MISFIT for anything else, or outside its range."""
    if isinstance(column, t.Double):
        is_number = type(value) is str and cast and NUMBER_TEXT.fullmatch(value)
        return _read_double(False, Number(value)) if is_number else MISFIT
    number = _as_finite(column, cast or column.takes_text, value)
    if number is None or number.adjusted() >= t.MAX_PRECISION:
        return MISFIT
    return _read_decimal(column, False, Number(str(number.quantize(Decimal(f"1e-{column.scale}"), context=_WIDE))))


def variant_for(value: Any) -> str:
    """Name the variant that holds a misfit."""
    if type(value) is bool:
        return "boolean"
    if type(value) is int:
        if t.INT64_MIN <= value <= t.INT64_MAX:
            return "integer"
        return "decimal" if abs(value) < 10**t.MAX_PRECISION else "string"
    if type(value) is Number:
        return "double" if is_double(value) else "string"
    return "string" if type(value) is str else "json"


def _read_integer(cast: bool, value: Any) -> Any:
    if type(value) is int:
        return value if t.INT64_MIN <= value <= t.INT64_MAX else MISFIT
    if type(value) is str and cast and _INTEGER_TEXT.fullmatch(value):
        value = Number(value)
    if type(value) is not Number:
        return MISFIT
    number = value.decimal()
    fits = number.is_finite() and t.INT64_MIN <= number <= t.INT64_MAX and not fraction_digits(number)
    return int(number) if fits else MISFIT


def _read_double(cast: bool, value: Any) -> Any:
    if type(value) is int:
        return float(value)
    if type(value) is str and cast and NUMBER_TEXT.fullmatch(value):
        number = parse_json(value)
        return float(value) if is_double(number) else MISFIT
    if type(value) is not Number:
        return MISFIT
    double = float(value.text)
    out_of_range = (double == 0 or math.isinf(double)) and value.decimal() != Decimal(double)
    return MISFIT if out_of_range else double


def _as_finite(column: t.Numeric, takes_text: bool, value: Any) -> Decimal | None:
    if type(value) is str and takes_text and (NUMBER_TEXT if column.scale else _INTEGER_TEXT).fullmatch(value):
        value = Number(value)
    if type(value) is not int and type(value) is not Number:
        return None
    number = exact(value)
    return number if number.is_finite() else None


def _read_decimal(column: t.Numeric, takes_text: bool, value: Any) -> Any:
    if (number := _as_finite(column, takes_text, value)) is None:
        return MISFIT
    if fraction_digits(number) > column.scale:
        number = shortest_form(number)
    if not number:
        return Decimal(0)
    if fraction_digits(number) > column.scale or number.adjusted() >= column.precision - column.scale:
        return MISFIT
    return number.quantize(Decimal(f"1e-{column.scale}"), context=_WIDE)


def _read_boolean(cast: bool, value: Any) -> Any:
    if type(value) is bool:
        return value
    return value == "true" if cast and value in ("true", "false") else MISFIT


def _read_text(takes_booleans: bool, takes_numbers: bool, value: Any) -> Any:
    if type(value) is str:
        return value
    if type(value) is bool:
        return str(value).lower() if takes_booleans else MISFIT
    return str(value) if takes_numbers and type(value) in (int, Number) else MISFIT


def _offset_micros(found: re.Match[str]) -> int:
    seconds = int(found["h"] or 0) * 3600 + int(found["m"] or 0) * 60 + int(found["s"] or 0)
    return seconds * (-1_000_000 if found["sign"] == "-" else 1_000_000)


def read_timestamp(value: Any) -> Any:
    """Read a time as microseconds since 1970 in UTC."""
    found = _TIMESTAMP.fullmatch(value) if type(value) is str else None
    if not found:
        return MISFIT
    try:
        # The pattern has vetted the spelling; Python checks the calendar, and cuts the fraction to six digits.
        micros = (datetime.fromisoformat(found["local"]) - _EPOCH) // _MICROSECOND
    except ValueError:
        return MISFIT
    if found["sign"]:
        micros -= _offset_micros(found)
    return micros if FIRST_MICROS <= micros <= LAST_MICROS else MISFIT


def spelt_time(micros: int | None) -> str | None:
    return None if micros is None else f"{(_EPOCH + micros * _MICROSECOND).isoformat()}Z"


def _read_date(cast: bool, value: Any) -> Any:
    found = _TIMESTAMP.fullmatch(value) if type(value) is str else None
    if not found:
        return MISFIT
    # Midnight in UTC is how many taps spell a date; any other time would be lost.
    if found["clock"] and (not cast or found["clock"][1:].strip("0:.") or _offset_micros(found)):
        return MISFIT
    try:
        return date.fromisoformat(value[:10])
    except ValueError:
        return MISFIT


def _read_time(value: Any) -> Any:
    found = _TIME.fullmatch(value) if type(value) is str else None
    return time.fromisoformat(found["local"]) if found and not _offset_micros(found) else MISFIT
