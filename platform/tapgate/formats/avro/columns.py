"""The Arrow types that hold an Avro file's records."""

from typing import Any

import pyarrow as pa

from tapgate.formats.text import UnreadableFile

_PLAIN = {
    "null": pa.string(),
    "boolean": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "double": pa.float64(),
    "string": pa.string(),
    "enum": pa.string(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "map": pa.json_(),
}
TIMES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{
        ("long", f"{local}timestamp-{name}"): pa.timestamp(unit, "UTC")
        for local in ("", "local-")
        for name, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
_MOST_DIGITS = 76


def arrow_columns(schema: Any) -> pa.Schema:
    """Give the columns of an Avro schema. Maps, recursion and unions of several types are JSON."""
    row = _type(schema, "", {})
    if not (isinstance(schema, dict) and pa.types.is_struct(row)):
        raise UnreadableFile("its schema is not a record with fields. Write its values as fields of one record")
    return pa.schema(row)


def holds_json(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.JsonType) or any(holds_json(type_.field(n).type) for n in range(type_.num_fields))


def _type(schema: Any, namespace: str, named: dict[str, pa.DataType]) -> pa.DataType:
    if isinstance(schema, str):
        # A record is not yet named while its own fields are read.
        return _PLAIN[schema] if schema in _PLAIN else named.get(_full_name(schema, namespace), pa.json_())
    if isinstance(schema, list):
        branches = [_type(branch, namespace, named) for branch in schema if branch != "null"]
        return branches[0] if len(branches) == 1 else pa.json_()
    kind = schema["type"]
    if kind not in ("record", "error", "enum", "fixed"):
        return _unnamed(schema, namespace, named)
    name = _full_name(schema["name"], schema.get("namespace", namespace))
    inner = name.rpartition(".")[0]
    if kind in ("enum", "fixed"):
        named[name] = _unnamed(schema, inner, named)
    else:
        fields = [(field["name"], _type(field["type"], inner, named)) for field in schema["fields"]]
        named[name] = pa.struct(fields) if fields else pa.json_()
    return named[name]


def _unnamed(schema: dict[str, Any], namespace: str, named: dict[str, pa.DataType]) -> pa.DataType:
    kind, logical = schema["type"], schema.get("logicalType", "")
    if kind == "array":
        return pa.list_(_type(schema["items"], namespace, named))
    if kind == "map":
        _type(schema["values"], namespace, named)  # it may name a type that a later field uses
    if logical == "decimal" and kind in ("bytes", "fixed"):
        digits, scale = schema["precision"], schema.get("scale", 0)
        if digits > _MOST_DIGITS:
            return pa.json_()
        return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)
    return TIMES[kind, logical] if (kind, logical) in TIMES else _type(kind, namespace, named)


def _full_name(name: str, namespace: str | None) -> str:
    return name if "." in name or not namespace else f"{namespace}.{name}"
