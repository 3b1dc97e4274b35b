"""The schema in the envelope that Kafka Connect's JSON converter writes."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

from tapgate.schema import types as t
from tapgate.schema.description import Array, FieldShape, Leaf, Map, RecordShape, Shape
from tapgate.schema.jsonschema.from_description import json_schema_of
from tapgate.schema.values import Number
from tapgate.sources.kafka.forms import Form, row_type
from tapgate.sources.kafka.logical_values import decimal_value, temporal_reader

# A value that is not of its type passes unchanged, for the contract to judge.
Convert = Callable[[Any], Any]

_PRIMITIVES = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), Leaf(t.Integer())),
    **dict.fromkeys(("float", "double", "float32", "float64"), Leaf(t.Double())),
    "boolean": Leaf(t.Boolean()),
    "string": Leaf(t.Text()),
    "bytes": Leaf(t.Text(), encoding="base64"),
}
_TEMPORAL = {
    "org.apache.kafka.connect.data.Date": Leaf(t.Date()),
    "org.apache.kafka.connect.data.Time": Leaf(t.Time(), millis=True),
    "org.apache.kafka.connect.data.Timestamp": Leaf(t.Timestamp(), millis=True),
    "io.debezium.time.Date": Leaf(t.Date()),
    "io.debezium.time.Time": Leaf(t.Time(), millis=True),
    "io.debezium.time.MicroTime": Leaf(t.Time()),
    "io.debezium.time.Timestamp": Leaf(t.Timestamp(), millis=True),
    "io.debezium.time.MicroTimestamp": Leaf(t.Timestamp()),
    "io.debezium.time.ZonedTimestamp": Leaf(t.Timestamp()),
}
_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_WIDEST_SCALE = 20_000  # past any database's; a value is spelt with that many digits


class Envelope(NamedTuple):
    form: Form
    convert: Convert


def envelope_of(schema: Any) -> Envelope | None:
    """Read a schema of Connect's. Give None for anything else, which is then a field like any other."""
    try:
        shape, convert = _read(schema)
        described = json_schema_of(shape, for_loading=True)
        version = schema.get("version")
        form = Form(isinstance(shape, RecordShape), described, schema, version if type(version) is int else 0)
        row_type(form.row_schema("value"))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return None
    return Envelope(form, convert)


def _same(value: Any) -> Any:
    return value


def _read(schema: dict[str, Any]) -> tuple[Shape, Convert]:
    kind, name = schema["type"], schema.get("name")
    if "optional" not in schema and "fields" not in schema:  # which tells it from a JSON Schema
        raise KeyError("optional")
    if name == _DECIMAL:
        return _decimal(schema["parameters"])
    if leaf := _TEMPORAL.get(name or ""):
        read = temporal_reader(leaf)
        return leaf, lambda value: read(value) if type(value) is int else value
    if kind == "struct":
        return _struct(schema)
    if kind == "array":
        item, convert = _read(schema["items"])
        return Array(item, True), lambda value: list(map(convert, value)) if type(value) is list else value
    return _map(schema) if kind == "map" else (_PRIMITIVES[kind], _same)


def _struct(schema: dict[str, Any]) -> tuple[Shape, Convert]:
    record, converters = RecordShape(str(schema.get("name", "record"))), {}
    for field in schema["fields"]:
        shape, converters[field["field"]] = _read(field)
        record.members.append(
            FieldShape(field["field"], shape, nullable=bool(field.get("optional")), doc=field.get("doc"))
        )

    def convert(value: Any) -> Any:
        if type(value) is not dict:
            return value
        return {name: converters.get(name, _same)(item) for name, item in value.items()}

    return record, convert


def _map(schema: dict[str, Any]) -> tuple[Shape, Convert]:
    """Read a map, which Connect writes as an object where the keys are strings, and else as a list of pairs."""
    (_, of_key), (item, of_item) = _read(schema["keys"]), _read(schema["values"])

    def pair(entry: Any) -> Any:
        return [of_key(entry[0]), of_item(entry[1])] if type(entry) is list and len(entry) == 2 else entry

    def convert(value: Any) -> Any:
        if type(value) is dict:
            return {key: of_item(entry) for key, entry in value.items()}
        return list(map(pair, value)) if type(value) is list else value

    return Map(item, True) if schema["keys"]["type"] == "string" else Leaf(t.Json()), convert


def _decimal(parameters: dict[str, Any]) -> tuple[Shape, Convert]:
    scale = int(parameters["scale"])
    if abs(scale) > _WIDEST_SCALE:
        raise ValueError(scale)
    precision = max(int(parameters.get("connect.decimal.precision", t.MAX_PRECISION)) - min(scale, 0), scale)

    def convert(value: Any) -> Any:
        if type(value) in (int, Number):  # under `decimal.format=NUMERIC`
            return str(value) if precision > t.MAX_PRECISION else value
        try:
            return decimal_value(base64.b64decode(value, validate=True), precision, scale) if value else value
        except (TypeError, ValueError):
            return value

    return Leaf(t.Numeric(precision, max(scale, 0))), convert
