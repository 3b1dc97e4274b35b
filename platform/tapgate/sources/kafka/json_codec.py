"""JSON and text. A JSON value is passed on as it was spelt, so its numbers keep their digits."""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from tapgate.schema import types as t
from tapgate.schema.description import Array, FieldShape, Leaf, Map, RecordShape, Shape
from tapgate.schema.jsonschema.from_description import json_schema_of
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.schema.values import Number, dump_json, is_unicode, parse_json
from tapgate.sources.kafka.values import Form, Undecodable, decimal_value, row_type, temporal_reader

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_ENVELOPE = {"schema", "payload"}
_NULL = msgspec.Raw(b"null")
_MOST_ENVELOPES = 10_000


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


# The schema in the envelope that Kafka Connect's JSON converter writes.


class Envelope(NamedTuple):
    form: Form
    convert: Convert


def envelope_of(schema: Any) -> Envelope | None:
    """Read a schema of Connect's. Give None for anything else, which is then a field like any other."""
    try:
        shape, convert = _read_schema(schema)
        described = json_schema_of(shape, for_loading=True)
        version = schema.get("version")
        form = Form(isinstance(shape, RecordShape), described, schema, version if type(version) is int else 0)
        row_type(form.row_schema("value"))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return None
    return Envelope(form, convert)


def _same(value: Any) -> Any:
    return value


def _read_schema(schema: dict[str, Any]) -> tuple[Shape, Convert]:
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
        item, convert = _read_schema(schema["items"])
        return Array(item, True), lambda value: list(map(convert, value)) if type(value) is list else value
    return _map(schema) if kind == "map" else (_PRIMITIVES[kind], _same)


def _struct(schema: dict[str, Any]) -> tuple[Shape, Convert]:
    record, converters = RecordShape(str(schema.get("name", "record"))), {}
    for field in schema["fields"]:
        shape, converters[field["field"]] = _read_schema(field)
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
    (_, of_key), (item, of_item) = _read_schema(schema["keys"]), _read_schema(schema["values"])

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


# JSON and text.


class TextCodec:
    _form = Form(False, {"type": "string"})

    def decode(self, data: bytes) -> tuple[Form, Any]:
        return self._form, _text(data)


class JsonCodec:
    """Without a schema, it takes the one in Connect's envelope or leaves the types to inference."""

    def __init__(self, schema: Any = None, origin: Any = None, rank: int = 0, unwraps: bool = False) -> None:
        """Raise `SchemaError` for a schema that cannot be used."""
        if schema is not None and not isinstance(schema, dict):
            raise SchemaError("it is not a JSON Schema object")
        self._record, self._other = (Form(is_record, schema, origin, rank) for is_record in (True, False))
        row_type(schema or {})
        self._unwraps = unwraps
        self._envelopes: dict[bytes, Envelope | None] = {}

    def decode(self, data: bytes) -> tuple[Form, Any]:
        value = _read(data)
        if self._unwraps and type(value) is dict and value.keys() == _ENVELOPE:
            if value["schema"] == _NULL:
                value = _read(bytes(value["payload"]))
            elif envelope := self._envelope(bytes(value["schema"])):
                value = _spelt(envelope.convert(_parsed(bytes(value["payload"]))), envelope.form.is_record)
                if envelope.form.is_record == (type(value) is dict) and self._record.schema is None:
                    return envelope.form, value
        return self._record if type(value) is dict else self._other, value

    def _envelope(self, schema: bytes) -> Envelope | None:
        if schema not in self._envelopes:
            if len(self._envelopes) >= _MOST_ENVELOPES:  # then the field is data, and no schema
                self._envelopes = {text: envelope for text, envelope in self._envelopes.items() if envelope}
            self._envelopes[schema] = envelope_of(_parsed(schema))
        return self._envelopes[schema]


def with_references(schema: Any, references: Mapping[str, Any]) -> Any:
    """Make one document, which holds each of the others under the name that it is referred to by."""
    if not references or not isinstance(schema, dict):
        return schema
    held = dict(schema.get("$defs") or {})
    for number, (name, other) in enumerate(references.items()):
        is_nameless = isinstance(other, dict) and not other.keys() & {"$id", "id"}
        held[f"_tapgate_reference_{number}"] = {"$id": name} | (other if is_nameless else {"allOf": [other]})
    return schema | {"$defs": held}


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise Undecodable(f"is not UTF-8 at byte {error.start + 1}") from None


def _read(data: bytes) -> Any:
    """Give an object as its fields' spellings, None for null, and anything else as its spelling, all on one line."""
    if not data.isascii():
        _text(data)
    try:
        compact = msgspec.json.format(data, indent=-1)
        if not compact.startswith(b"{"):
            return None if compact == b"null" else msgspec.Raw(compact)
        fields = _decode_fields(compact)
        if len(msgspec.json.encode(fields)) == len(compact):  # so no field came twice
            return fields
    except (ValueError, RecursionError):
        pass  # Python's parser takes NaN and half surrogate pairs, and names the place of a fault
    return _spelt(_parsed(data), as_fields=True)


def _spelt(value: Any, as_fields: bool) -> Any:
    if not (as_fields and type(value) is dict):
        return None if value is None else msgspec.Raw(dump_json(value).encode())
    if not all(map(is_unicode, value)):
        raise Undecodable("has half a surrogate pair in the name of a field")
    return {name: msgspec.Raw(dump_json(item).encode()) for name, item in value.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[name] != value for name, value in pairs):
        raise Undecodable("gives one field two values")
    return fields


_parse = json.JSONDecoder(
    parse_float=Number, parse_int=parse_json, parse_constant=Number, object_pairs_hook=_without_repeats
).decode


def _parsed(data: bytes) -> Any:
    try:
        return _parse(_text(data).removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        cause = error.msg.lower().removesuffix(" at")
        raise Undecodable(f"is not JSON ({cause} at character {error.pos + 1})") from None
    except RecursionError:
        raise Undecodable("is nested too deeply") from None
