"""Avro schemas for the type model, and for descriptions of documents."""

import math
import re
from collections.abc import Collection
from itertools import count
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.avro.scalars import Misfit, converter
from tapgate.schema.description import NO_DEFAULT, Array, FieldShape, Leaf, Map, RecordShape, Shape, type_name

AvroType = str | list[Any] | dict[str, Any]

_PLAIN: dict[type, AvroType] = {
    t.Integer: "long",
    t.Double: "double",
    t.Boolean: "boolean",
    t.Text: "string",
    t.Json: {"type": "string", "sqlType": "JSON"},  # BigQuery's mark; other readers see a string
    t.Date: {"type": "int", "logicalType": "date"},
    t.Time: {"type": "long", "logicalType": "time-micros"},
    t.Timestamp: {"type": "long", "logicalType": "timestamp-micros"},
}
# No record may take the name of one of Avro's own types.
PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_RESERVED = (*PRIMITIVES, "record", "enum", "array", "map", "fixed", "error", "request", "union")
ORIGINAL = "originalName"  # on a field whose name was taken
_TO_ESCAPE = re.compile(r"[^A-Za-z0-9_]|^[0-9]|_(?=U[0-9A-F]{4})")
_ESCAPE = re.compile(r"_U(10[0-9A-F]{4}|[0-9A-F]{4,5})_")


def avro_name(name: str) -> str:
    """Make a valid Avro name. A character that Avro forbids is spelt by its code point: `café` is `caf_U00E9_`."""
    return _TO_ESCAPE.sub(lambda found: f"_U{ord(found[0]):04X}_", name)


def original_name(name: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name)


def avro_schema(row: t.Struct, name: str, required: Collection[t.FieldPath] = ()) -> dict[str, Any]:
    """Write a row's Avro schema.

    Every field may be null but those at the `required` source paths. A variant is never required.
    """
    taken = set(_RESERVED)

    def record(struct: t.Struct, stem: str, path: t.FieldPath) -> dict[str, Any]:
        own = next(candidate for turn in count(1) if (candidate := f"{stem}_{turn}" if turn > 1 else stem) not in taken)
        taken.add(own)
        return {"type": "record", "name": own, "fields": [field(member, own, path) for member in struct.fields]}

    def field(given: t.Field, owner: str, path: t.FieldPath) -> dict[str, Any]:
        own, path = avro_name(given.name or given.source), (*path, given.source)
        type_ = convert(given.type, f"{owner}__{own}", path)
        is_required = given.variant is None and path in required
        typed = {"type": type_} if is_required else {"type": ["null", type_], "default": None}
        return {"name": own, **typed, **({"doc": given.description} if given.description else {})}

    def convert(type_: t.Type, stem: str, path: t.FieldPath) -> AvroType:
        match type_:
            case t.Struct():
                return record(type_, stem, path)
            case t.List():
                return {"type": "array", "items": ["null", convert(type_.item, stem, path)]}
        return _scalar(type_)

    return record(row, avro_name(name), ())


def _scalar(type_: t.Type) -> AvroType:
    if isinstance(type_, t.Numeric):
        return {"type": "bytes", "logicalType": "decimal", "precision": type_.precision, "scale": type_.scale}
    return _PLAIN[type(type_)]


def field_name(name: str) -> str:
    return avro_name(name) or "_U_"  # JSON allows an empty name


def described_schema(shape: Shape) -> AvroType:
    """Write the Avro schema for the description of an XSD or JSON Schema.

    Of two records or enums with one name, the later gets a number.
    """
    return _AvroSchemaWriter().type(shape)


class _AvroSchemaWriter:
    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._taken: set[str] = set()
        self._namespace = ""

    def type(self, shape: Shape, nullable: bool = False, null_last: bool = False) -> AvroType:
        single = self._single(shape)
        if not nullable:
            return single
        return [single, "null"] if null_last else ["null", single]

    def _single(self, shape: Shape) -> AvroType:
        match shape:
            case Array():
                return {"type": "array", "items": self.type(shape.item, shape.null_items)}
            case Map():
                return {"type": "map", "values": self.type(shape.item, shape.null_items)}
            case Leaf() if not shape.symbols:
                return _leaf(shape)
        assert isinstance(shape, RecordShape | Leaf)
        if shape in self._names:
            return self._names[shape]
        outer = self._namespace
        self._namespace = shape.namespace or outer if isinstance(shape, RecordShape) else outer
        named: dict[str, Any] = {"name": self._name(shape)}
        named |= {"namespace": self._namespace} if self._namespace != outer else {}
        named |= {"doc": shape.doc} if shape.doc else {}
        if isinstance(shape, RecordShape):
            schema = {"type": "record", **named, "fields": [self._field(member) for member in shape.members]}
        else:
            schema = {"type": "enum", **named, "symbols": [avro_name(symbol) for symbol in shape.symbols]}
            schema |= {"default": avro_name(shape.fallback)} if shape.fallback else {}
        self._namespace = outer
        return schema

    def _name(self, shape: RecordShape | Leaf) -> str:
        stem, reserved = field_name(shape.name), PRIMITIVES if self._namespace else _RESERVED
        names = (f"{stem}{turn if turn > 1 else ''}" for turn in count(1))
        name = next(name for name in names if name not in self._taken and name not in reserved)
        self._taken.add(name)
        self._names[shape] = f"{self._namespace}.{name}" if self._namespace else name
        return name

    def _field(self, member: FieldShape) -> dict[str, Any]:
        default = _default(member)
        if default is NO_DEFAULT and member.optional:
            default = None
        has_value = default is not None and default is not NO_DEFAULT
        field = {"name": field_name(member.name), "type": self.type(member.shape, member.optional, has_value)}
        extras = {"doc": member.doc, ORIGINAL: member.original}
        field |= {} if default is NO_DEFAULT else {"default": default}
        return field | {key: value for key, value in extras.items() if value}


def _leaf(leaf: Leaf) -> AvroType:
    return type_name(leaf) if leaf.narrow or leaf.encoding else _scalar(leaf.type)


def _default(member: FieldShape) -> Any:
    """Spell a default as an Avro schema spells it. One that does not fit its own field is left out."""
    if member.default is NO_DEFAULT or member.default is None:
        return NO_DEFAULT
    return _spelt_default(member.shape, member.default)


def _spelt_default(shape: Shape, value: Any) -> Any:
    match shape:
        case Array() if type(value) is list:
            items = [_spelt_default(shape.item, item) for item in value]
            return NO_DEFAULT if NO_DEFAULT in items else items
        case Map() if value == {}:
            return value
        case Leaf(symbols=()):
            try:
                stored = converter(shape, shape, [])(value)
            except Misfit:
                return NO_DEFAULT
            if type(stored) is float and not math.isfinite(stored):
                return NO_DEFAULT
            return stored.decode("latin-1") if type(stored) is bytes else stored
        case Leaf() if value in shape.symbols:
            return avro_name(value)
    return NO_DEFAULT
