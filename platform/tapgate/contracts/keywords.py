"""The JSON Schema keywords that judge a value alone, on exact numbers."""

import operator
from collections.abc import Callable, Hashable
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, InvalidOperation
from typing import Any, NamedTuple

from tapgate.schema.scalars import exact
from tapgate.schema.values import Number, excerpt

_KINDS = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_NUMBERS = ("integer", "number")
_DIVISION = Context(prec=2000, Emax=MAX_EMAX, Emin=MIN_EMIN)

BOUNDS: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}


class Test(NamedTuple):
    keyword: str
    kinds: tuple[str, ...] | None  # what it applies to; None for every value
    holds: Callable[[Any], bool]
    wording: str


def kind_of(value: Any) -> str:
    if type(value) is Number:
        number = value.decimal()
        return "integer" if number.is_finite() and number == number.to_integral_value() else "number"
    return _KINDS[type(value)]


def _comparable(value: Any) -> Hashable:
    """Equal where JSON values are: 1 and 1.0, but not 1 and true."""
    match kind_of(value):
        case "integer" | "number":
            return exact(value)
        case "boolean":
            return ("boolean", value)
        case "array":
            return ("array", *map(_comparable, value))
        case "object":
            return frozenset((name, _comparable(item)) for name, item in value.items())
    hashable: Hashable = value
    return hashable


def _is_multiple(number: Decimal, step: Decimal) -> bool:
    try:
        return number.is_finite() and not _DIVISION.remainder(number, step)
    except InvalidOperation:  # a quotient of thousands of digits
        return False


def test_for(keyword: str, limit: Any) -> Test:
    if keyword in BOUNDS:
        within = BOUNDS[keyword]
        return Test(keyword, _NUMBERS, lambda v: (n := exact(v)).is_nan() or within(n, limit), f"{keyword} {limit}")
    if keyword[3:] in _SIZES:
        fits = operator.ge if keyword.startswith("min") else operator.le
        return Test(keyword, (_SIZES[keyword[3:]],), lambda v: fits(len(v), limit), f"{keyword} {limit}")
    match keyword:
        case "multipleOf":
            return Test(keyword, _NUMBERS, lambda v: _is_multiple(exact(v), limit), f"multipleOf {limit}")
        case "pattern":
            return Test(keyword, ("string",), lambda v: bool(limit.search(v)), f"pattern {excerpt(limit.pattern)}")
        case "enum" | "const":
            allowed = set(map(_comparable, limit if keyword == "enum" else [limit]))
            return Test(keyword, None, lambda v: _comparable(v) in allowed, f"{keyword} {excerpt(limit, 200)}")
        case "uniqueItems":
            return Test(keyword, ("array",), lambda v: len(set(map(_comparable, v))) == len(v), keyword)
    return Test(keyword, None, lambda _: False, "a schema that allows no value")
