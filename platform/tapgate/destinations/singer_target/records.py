"""A table's columns as a JSON Schema, and its rows as RECORD messages that keep every digit."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from tapgate.schema import types as t
from tapgate.schema.values import encode_json

Convert = Callable[[Any], Any]

_PLAIN: dict[type, dict[str, Any]] = {
    t.Integer: {"type": ["integer"]},
    t.Double: {"type": ["number"]},
    t.Boolean: {"type": ["boolean"]},
    t.Text: {"type": ["string"]},
    # Most targets read a JSON number through a float.
    t.Numeric: {"type": ["string"], "format": "singer.decimal"},
    t.Date: {"type": ["string"], "format": "date"},
    t.Time: {"type": ["string"], "format": "time"},
    t.Timestamp: {"type": ["string"], "format": "date-time"},
    t.Json: {"type": ["object", "array", "string", "number", "boolean"]},
}


def schema_message(stream: str, fields: Sequence[t.Field], keys: Sequence[str]) -> bytes:
    properties = {field.name: _declared(field.type, field.name not in keys) for field in fields}
    schema = {"type": "object", "properties": properties}
    return encode_json({"type": "SCHEMA", "stream": stream, "schema": schema, "key_properties": keys}) + b"\n"


def _declared(type_: t.Type, nullable: bool = True) -> dict[str, Any]:
    schema: dict[str, Any]
    match type_:
        case t.Struct():
            schema = {"type": ["object"], "properties": {field.name: _declared(field.type) for field in type_.fields}}
        case t.List():
            schema = {"type": ["array"], "items": _declared(type_.item)}
        case _:
            schema = _PLAIN[type(type_)]
    return schema | {"type": [*schema["type"], "null"]} if nullable else schema


def json_values(column: pa.Array, type_: t.Type) -> list[Any]:
    """Convert a column to values that `encode_json` takes."""
    if isinstance(type_, t.Timestamp):
        column = column.cast(pa.timestamp("us"))  # a zone for each value costs more than all the rest
    values, convert = column.to_pylist(), _converter(type_)
    return values if convert is None else [None if value is None else convert(value) for value in values]


def _converter(type_: t.Type) -> Convert | None:
    """Give the function for values of that type that are not null, or None where they need no change."""
    match type_:
        case t.Struct():
            inner = [(field.name, convert) for field in type_.fields if (convert := _converter(field.type))]
            return lambda value: (
                value | {name: convert(value[name]) for name, convert in inner if value[name] is not None}
            )
        case t.List() if convert_item := _converter(type_.item):
            return lambda items: [None if item is None else convert_item(item) for item in items]
        case t.Json():
            return lambda text: msgspec.Raw(text.encode())
        case t.Numeric():
            return lambda value: f"{value:f}"
        case t.Timestamp():
            return lambda value: value.isoformat() if value.tzinfo else f"{value.isoformat()}+00:00"
        case t.Double():
            # As Python's taps spell them. The encoder would write null.
            return lambda value: value if math.isfinite(value) else msgspec.Raw(str(Decimal(value)).encode())
    return None
