"""JSON values that keep every digit: an integer is an `int`, any other number a `Number`."""

import json
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

_LONGEST_INT = 100  # digits; Python converts long ones slowly, or refuses to
_FAR_EXPONENT = 10**6


class Number:
    """A number as it was spelt, `NaN` and `Infinity` included."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def decimal(self) -> Decimal:
        try:
            return Decimal(self.text)
        except InvalidOperation:  # an exponent past Decimal's range; one that no column holds stands in for it
            digits, _, exponent = self.text.lower().partition("e")
            return Decimal(f"{digits}e{-_FAR_EXPONENT if exponent.startswith('-') else _FAR_EXPONENT}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


def _integer(text: str) -> int | Number:
    return int(text) if len(text) <= _LONGEST_INT and text != "-0" else Number(text)


def _as_raw(value: Any) -> msgspec.Raw:
    if type(value) is not Number:
        raise TypeError(f"{type(value).__name__} is not a JSON value")
    return msgspec.Raw(b"0" if value.text == "-0" else value.text.encode())


_decode = json.JSONDecoder(parse_float=Number, parse_int=_integer, parse_constant=Number).decode
_encode = msgspec.json.Encoder(enc_hook=_as_raw, decimal_format="number").encode
_spell = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text), decimal_format="number").encode


def parse_json(text: str) -> Any:
    """Raises `json.JSONDecodeError`, or `RecursionError` for very deep input."""
    return _decode(text)


def encode_json(value: Any) -> bytes:
    """Compact UTF-8. Raises `UnicodeEncodeError` on half a surrogate pair."""
    return _encode(value)


def dump_json(value: Any) -> str:
    """Compact text that is always valid Unicode: half a surrogate pair is written as its escape."""
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:
        return _dump_escaped(value)


def spell_json(value: Any) -> str:
    """As `dump_json`, but -0 keeps its sign, as a text column would store it."""
    try:
        return _spell(value).decode()
    except UnicodeEncodeError:
        return _dump_escaped(value)


def _dump_escaped(value: Any) -> str:
    if isinstance(value, str):
        return printable(json.dumps(value, ensure_ascii=False))
    if isinstance(value, dict):
        return "{" + ",".join([f"{_dump_escaped(key)}:{_dump_escaped(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_dump_escaped, value)) + "]"
    return _encode(value).decode()


def printable(text: str) -> str:
    """The text with half surrogate pairs spelt as escapes, so that it can be stored."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def is_unicode(text: str) -> bool:
    return text.isascii() or printable(text) == text


def excerpt(value: Any, length: int = 80) -> str:
    """A value as messages quote it."""
    text = dump_json(value)
    return text if len(text) <= length else f"{text[:length]}…"


def is_deeper(value: Any, levels: int) -> bool:
    """Whether objects and arrays nest past `levels`, the value itself being the first."""
    layer = [value]
    for _ in range(levels + 1):
        containers = [item for item in layer if type(item) is dict or type(item) is list]
        if not containers:
            return False
        layer = [child for item in containers for child in (item.values() if type(item) is dict else item)]
    return True


def canonical_json(value: Any) -> Any:
    """Give parsed JSON in one spelling, so that the order of fields and the form of numbers do not count."""
    if isinstance(value, dict):
        return {name: canonical_json(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [canonical_json(item) for item in value]
    if type(value) not in (int, Number):
        return value
    sign, digits, exponent = (value.decimal() if isinstance(value, Number) else Decimal(value)).as_tuple()
    spelt = "".join(map(str, digits)).rstrip("0")
    if not isinstance(exponent, int):  # NaN or Infinity
        return value
    return Number(f"{'-' * sign}{spelt}e{exponent + len(digits) - len(spelt)}") if spelt else 0
