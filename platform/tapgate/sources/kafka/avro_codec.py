"""Avro data under the schema that it was written with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any

import fastavro
import msgspec

from tapgate.schema import types as t
from tapgate.schema.avro.from_avro import describe_avro
from tapgate.schema.description import Array, Either, Leaf, Map, RecordShape, Shape
from tapgate.schema.jsonschema.from_description import json_schema_of
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.sources.kafka.values import Codec, Form, Undecodable, decimal_value, row_type, temporal_reader

TYPE_FIELD = "_avro_type"

_OURS = "tapgate_json"  # before a logical type whose reader gives a value that is ready to be written as JSON
_TEMPORAL = {
    "int": ("date", "time-millis"),
    "long": ("time-micros", "timestamp-millis", "timestamp-micros", "local-timestamp-millis", "local-timestamp-micros"),
}
_NOT_FINITE = {"nan": msgspec.Raw(b"NaN"), "inf": msgspec.Raw(b"Infinity"), "-inf": msgspec.Raw(b"-Infinity")}


PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_NAMED = ("record", "error", "enum", "fixed")


# Avro schemas taken apart by their named types, so that one can borrow from others and a branch can stand alone.


def full_name(schema: dict[str, Any]) -> str:
    return ".".join(filter(None, (schema["namespace"], schema["name"])))


class Names:
    """Malformed schemas raise `LookupError`, `TypeError` or `AttributeError`."""

    def __init__(self) -> None:
        self._definitions: dict[str, dict[str, Any]] = {}
        self._unions: list[list[Any]] = []

    def learn(self, schema: Any, namespace: str = "") -> Any:
        """Note a schema's named types, and give it back with a full name in place of each definition."""
        if isinstance(schema, list):
            self._unions.append([self.learn(branch, namespace) for branch in schema])
            return self._unions[-1]
        if isinstance(schema, str):
            full = f"{namespace}.{schema}"
            return full if schema not in PRIMITIVES and full in self._definitions else schema
        kind = schema["type"]
        if kind in ("array", "map"):
            inner = "items" if kind == "array" else "values"
            return {"type": kind, inner: self.learn(schema[inner], namespace)}
        if kind not in _NAMED:
            return schema if kind in PRIMITIVES else self.learn(kind, namespace)
        qualifier, _, short = schema["name"].rpartition(".")
        namespace = qualifier or schema.get("namespace", namespace) or ""
        full = f"{namespace}.{short}" if namespace else short
        definition = self._definitions[full] = {**schema, "name": short, "namespace": namespace}
        if kind in ("record", "error"):
            # A writer's defaults are never used in reading, and registries hold some that are not of their type.
            fields = [{key: value for key, value in field.items() if key != "default"} for field in schema["fields"]]
            definition["fields"] = [field | {"type": self.learn(field["type"], namespace)} for field in fields]
        return full

    def rival_records(self) -> set[str]:
        """Name the records that share a union with another, from which only their name may tell them."""
        records = {name for name, schema in self._definitions.items() if "fields" in schema}
        by_union = ([name for name in union if isinstance(name, str) and name in records] for union in self._unions)
        return {name for names in by_union if len(names) > 1 for name in names}

    def whole(self, learnt: Any, changed: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Any:
        """Define each named type where it is first used. `changed` may replace any type but a union."""
        defined: set[str] = set()

        def spelt(schema: Any) -> Any:
            if isinstance(schema, list):
                return [spelt(branch) for branch in schema]
            if schema in PRIMITIVES:
                return own if len(own := changed({"type": schema})) > 1 else schema
            if isinstance(schema, str):
                if schema in defined:
                    return schema
                if schema not in self._definitions:
                    raise SchemaError(f"it does not define the type {schema!r}")
                defined.add(schema)
                schema = self._definitions[schema]
            inner = {key: spelt(schema[key]) for key in ("items", "values") if key in schema}
            if "fields" in schema:
                inner["fields"] = [field | {"type": spelt(field["type"])} for field in schema["fields"]]
            return changed(schema | inner)

        return spelt(learnt)


# Avro data under the schema that it was written with.


def _floating(number: float, _writer: Any, _reader: Any) -> float | msgspec.Raw:
    """Spell what is not finite, for which msgspec would write null."""
    return number if number - number == 0 else _NOT_FINITE[repr(number)]


def _decimal(data: bytes, schema: dict[str, Any], _reader: Any) -> Any:
    return decimal_value(data, schema["precision"], schema.get("scale", 0))


def _register_readers() -> None:
    readers: dict[str, Any] = fastavro.read.LOGICAL_READERS
    readers[f"null-{_OURS}-name"] = lambda _, schema, _reader: schema["of"]
    readers |= {f"{kind}-{_OURS}-floating": _floating for kind in ("float", "double")}
    readers |= {f"{kind}-{_OURS}-decimal": _decimal for kind in ("bytes", "fixed")}
    for kind, names in _TEMPORAL.items():
        for name in names:
            leaf = describe_avro({"type": kind, "logicalType": name})
            assert isinstance(leaf, Leaf)
            readers[f"{kind}-{_OURS}-{name}"] = temporal_reader(leaf)


_register_readers()


def avro_codec(schema: Any, references: Sequence[Any], rank: int, is_framed: bool) -> Codec:
    """Build a codec, or raise `SchemaError`. `references` define borrowed types, each after those that it needs."""
    try:
        names = Names()
        for reference in references:
            names.learn(reference)
        learnt = names.learn(schema)
        if isinstance(learnt, list):
            return _Branches([_Avro(names, branch, names.whole(branch), rank) for branch in learnt])
        codec = _Avro(names, learnt, schema, rank)
    except SchemaError:
        raise
    except Exception as error:  # fastavro answers a malformed schema with errors of any kind
        raise SchemaError(f"it is not an Avro schema ({type(error).__name__}: {error})") from None
    return _BareBytes(codec.form) if is_framed and learnt in ("bytes", {"type": "bytes"}) else codec


class _Avro:
    def __init__(self, names: Names, learnt: Any, origin: Any, rank: int) -> None:
        rivals = names.rival_records()
        fastavro.parse_schema(names.whole(learnt))  # for its checks of decimals, which it skips under our names
        self._schema = fastavro.parse_schema(names.whole(learnt, partial(_for_reading, rivals)))
        described = describe_avro(names.whole(learnt, partial(_with_type_field, rivals, "string")), as_written=True)
        shape = _keeping_branches(described, set())
        self.form = Form(isinstance(shape, RecordShape), json_schema_of(shape, for_loading=True), origin, rank)
        row_type(self.form.row_schema("value"))

    def decode(self, data: bytes) -> tuple[Form, Any]:
        file = BytesIO(data)
        try:
            value = fastavro.schemaless_reader(file, self._schema, None)
        except Exception as error:  # of any kind, and its text may quote the data
            raise Undecodable(f"is not Avro data of its schema ({type(error).__name__})") from None
        if file.read(1):
            raise Undecodable("has more bytes than its Avro schema reads, so it was written with another")
        return self.form, value


class _Branches:
    """A union at the top is how a topic takes several event types under one subject. Each is a schema of its own."""

    def __init__(self, branches: Sequence[_Avro]) -> None:
        self._branches = branches

    def decode(self, data: bytes) -> tuple[Form, Any]:
        file = BytesIO(data)
        try:
            index: Any = fastavro.schemaless_reader(file, "long", None)
        except (EOFError, IndexError):
            index = -1
        if not 0 <= index < len(self._branches):
            raise Undecodable("names no branch of its Avro schema's union")
        return self._branches[int(index)].decode(file.read())


class _BareBytes:
    """Confluent's serializers write the schema `bytes` without a length."""

    def __init__(self, form: Form) -> None:
        self._form = form

    def decode(self, data: bytes) -> tuple[Form, Any]:
        return self._form, data


def _with_type_field(rivals: set[str], type_: Any, schema: dict[str, Any]) -> dict[str, Any]:
    if "fields" not in schema or full_name(schema) not in rivals:
        return schema
    return schema | {"fields": [*schema["fields"], {"name": TYPE_FIELD, "type": type_}]}


def _for_reading(rivals: set[str], schema: dict[str, Any]) -> dict[str, Any]:
    kind, logical = schema["type"], schema.get("logicalType")
    plain = {key: value for key, value in schema.items() if key != "logicalType"}
    if "fields" in schema:  # a null takes no bytes, so a field of that type can be added to any record
        name = {"type": "null", "logicalType": f"{_OURS}-name", "of": full_name(schema)}
        return _with_type_field(rivals, name, plain)
    if kind in ("float", "double"):
        return plain | {"logicalType": f"{_OURS}-floating"}
    if logical in _TEMPORAL.get(kind, ()) or (logical == "decimal" and kind in ("bytes", "fixed")):
        return plain | {"logicalType": f"{_OURS}-{logical}"}
    return plain


def _keeping_branches(shape: Shape, seen: set[RecordShape]) -> Shape:
    """Make JSON of unions of unlike types: one column for a string and a number would not say which each was."""
    match shape:
        case Array() | Map():
            return replace(shape, item=_keeping_branches(shape.item, seen))
        case Either() if shape.options and all(isinstance(option, RecordShape) for option in shape.options):
            return Either(tuple(_keeping_branches(option, seen) for option in shape.options))
        case Leaf(type=t.Json()):  # a string that claims to hold JSON is passed on as the string
            return Leaf(t.Text())
        case Either():
            return Leaf(t.Json())
        case RecordShape() if shape not in seen:
            seen.add(shape)
            shape.members = [replace(member, shape=_keeping_branches(member.shape, seen)) for member in shape.members]
    return shape
