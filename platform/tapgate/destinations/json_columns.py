"""Structs, lists and free-form values in a warehouse's JSON type, with every digit kept."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, date, time
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_type
from tapgate.schema.scalars import exact, read_timestamp
from tapgate.schema.values import Number, dump_json, parse_json

# Any JSON type holds a finite number of 15 digits with a short exponent.
_MAY_NOT_FIT = r"[0-9.]{16}|[eE][+-]?[0-9]{2}|NaN|Infinity"


def is_json(type_: t.Type) -> bool:
    """Tell whether a warehouse may store it as JSON."""
    return isinstance(type_, t.Json | t.Struct | t.List)


def may_be_quoted(number: str) -> bool:
    """Tell whether `JsonWriter` may write a number of that spelling as a string."""
    return bool(re.search(_MAY_NOT_FIT, number))


def with_text_keys(fields: Iterable[t.Field], keys: Collection[str]) -> tuple[t.Field, ...]:
    """Give JSON keys the type text. As jsonb or a VARIANT, 1 and 1.0 would be one key."""
    return tuple(
        replace(field, type=t.Text()) if field.name in keys and isinstance(field.type, t.Json) else field
        for field in fields
    )


class JsonWriter:
    """A number that the warehouse's JSON type would round or refuse is written as a string of its digits."""

    def __init__(self, holds: Callable[[Decimal], bool], on_quoted: Callable[[], None]) -> None:
        self._holds = holds
        self._on_quoted = on_quoted

    def column(self, values: pa.Array, type_: t.Type) -> pa.Array:
        """Write a column of that type as JSON texts."""
        if isinstance(type_, t.Json) and not pc.any(pc.match_substring_regex(values, _MAY_NOT_FIT)).as_py():
            return values
        return pa.array(
            [None if value is None else self.text(value, type_) for value in values.to_pylist()], pa.string()
        )

    def text(self, value: Any, type_: t.Type) -> str:
        """Write a value, as Arrow gives it to Python, as JSON text."""
        return dump_json(self._typed(value, type_))

    def _typed(self, value: Any, type_: t.Type) -> Any:
        if value is None:
            return None
        match type_:
            case t.Struct():
                return {field.name: self._typed(value[field.name], field.type) for field in type_.fields}
            case t.List():
                return [self._typed(item, type_.item) for item in value]
            case t.Json():
                return self._free(parse_json(value))
            case t.Timestamp():
                return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
            case t.Date() | t.Time():
                return value.isoformat()
            case t.Numeric():
                return self._free(Number(f"{value:f}"))
            case t.Double():
                return self._free(Number(repr(value) if math.isfinite(value) else str(Decimal(value))))
        return value

    def _free(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self._free(item) for name, item in value.items()}
        if type(value) is list:
            return [self._free(item) for item in value]
        if type(value) in (int, Number) and not self._holds(exact(value)):
            self._on_quoted()
            return str(value)
        return value


def quoted_numbers(table: str, column: str) -> str:
    """Word the warning for `on_quoted`."""
    return f"{table}.{column}: numbers that this destination's JSON type cannot hold exactly are stored as strings"


def column_from_json(texts: pa.Array, type_: t.Type) -> pa.Array:
    if isinstance(type_, t.Json):
        return texts.cast(pa.string())
    return pa.array(
        [text and value_from_json(parse_json(text), type_) for text in texts.to_pylist()], arrow_type(type_)
    )


def value_from_json(value: Any, type_: t.Type) -> Any:
    """Convert a parsed value that `JsonWriter` wrote to what Arrow takes."""
    if value is None:
        return None
    match type_:
        case t.Struct():
            return {field.name: value_from_json(value.get(field.name), field.type) for field in type_.fields}
        case t.List():
            return [value_from_json(item, type_.item) for item in value]
        case t.Json():
            return dump_json(value)
        case t.Timestamp():
            return read_timestamp(value)
        case t.Date():
            return date.fromisoformat(value)
        case t.Time():
            return time.fromisoformat(value)
        case t.Numeric():
            return Decimal(str(value))
        case t.Double():
            return float(str(value))
    return value
