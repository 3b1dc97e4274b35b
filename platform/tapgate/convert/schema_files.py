"""Schema files: telling which language one is in, and converting it to another."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal

import fastavro
import msgspec
from fastavro.schema import SchemaParseException, UnknownType

from tapgate.core.encodings import NotText, decode, encoding_of
from tapgate.core.errors import ConfigError
from tapgate.destinations.bigquery.columns import Column, column_for
from tapgate.formats.xml.records import XmlRecords
from tapgate.schema import types as t
from tapgate.schema.avro.from_avro import describe_avro
from tapgate.schema.avro.to_avro import described_schema, field_name
from tapgate.schema.description import CONTENT, NUMBERS, Array, FieldShape, Leaf, Numbers, RecordShape, Shape
from tapgate.schema.jsonschema.from_description import json_schema_of
from tapgate.schema.jsonschema.nodes import Node, SchemaError, parse_schema
from tapgate.schema.jsonschema.to_description import describe_json_schema
from tapgate.schema.markdown import markdown_table
from tapgate.schema.values import dump_json, parse_json, printable

StrPath = str | os.PathLike[str]
_AVRO_TYPES = ("record", "enum", "fixed", "map", "error", "int", "long", "float", "double", "bytes")


_MOST_COLUMNS = 100_000  # shared types can multiply a small schema
_BIGNUMERIC_DIGITS = 38  # on each side of the point


# A description as a BigQuery schema, with the BigQuery destination's types and the Avro schema's names.


def bigquery_schema(shape: Shape) -> list[Column]:
    shape = shape.item if isinstance(shape, Array) and isinstance(shape.item, RecordShape) else shape
    root = shape if isinstance(shape, RecordShape) else RecordShape("", members=[FieldShape(CONTENT, shape)])
    return list(_columns(root, (root,), (), count(1)))


def _columns(
    record: RecordShape, above: tuple[RecordShape, ...], path: t.FieldPath, made: Iterator[int]
) -> Iterator[Column]:
    taken: set[str] = set()
    for member in record.members:
        if next(made) > _MOST_COLUMNS:
            raise SchemaError(f"it makes more than {_MOST_COLUMNS:,} columns")
        names = (field_name(member.name) + (f"_{turn}" if turn > 1 else "") for turn in count(1))
        name = next(name for name in names if name.lower() not in taken)  # BigQuery ignores case
        taken.add(name.lower())
        item = member.shape.item if isinstance(member.shape, Array) else member.shape
        doc = member.doc or (item.doc if isinstance(item, RecordShape | Leaf) else None)
        field = t.Field(member.name, _type(member.shape, above), name, description=doc)
        column = column_for(field, () if member.optional else [(*path, name)], path)
        if isinstance(item, RecordShape) and column["type"] == "RECORD":
            column["fields"] = list(_columns(item, (*above, item), (*path, name), made))
        elif isinstance(item, Leaf) and (item.encoding or item.local):
            column["type"] = "BYTES" if item.encoding else "DATETIME"
        yield column


def _type(shape: Shape, above: tuple[RecordShape, ...]) -> t.Type:
    match shape:
        case Leaf(type=t.Numeric(precision=precision, scale=scale)):
            return t.Text() if max(scale, precision - scale) > _BIGNUMERIC_DIGITS else shape.type
        case Leaf():
            return shape.type
        case Array():
            return t.List(_type(shape.item, above))
        case RecordShape() if shape.members and shape not in above:
            return t.Struct()
    return t.Json()


# Schema files: telling which language one is in, and converting it to another.


_WRITERS = {"avro": described_schema, "json-schema": json_schema_of, "bigquery": bigquery_schema}


def convert_schema(
    file: StrPath,
    to: Literal["avro", "markdown", "json-schema", "bigquery"],
    *,
    root: str | None = None,
    record_path: str | None = None,
    numbers: Numbers = "double",
) -> str:
    """Convert an XSD, JSON Schema or Avro schema to the text of another. Raises `TapgateError`."""
    if to != "markdown" and to not in _WRITERS:
        raise ConfigError(f"`{to}` is not a kind of schema. Use markdown, {', '.join(_WRITERS)}.")
    check_numbers(numbers)
    path = Path(file)
    with blaming(path):
        shape: Shape | None
        if (language := language_of(path)) == "xsd":
            shape = XmlRecords(path, record_path, numbers, root=root, validate=False, for_loading=False).description
        elif language == "avro":
            refuse_xml_options(path, root or record_path)
            shape = describe_avro(written := read_avro_schema(path))
            if to == "avro":
                return _pretty(written)
        else:
            refuse_xml_options(path, root)
            shape = read_json_schema(path, numbers, record_path)[1]
        assert shape is not None
        if to == "markdown":
            return printable(markdown_table(shape))
        return _pretty(_WRITERS[to](shape))


def _pretty(schema: Any) -> str:
    return msgspec.json.format(dump_json(schema), indent=2) + "\n"


def check_numbers(numbers: str) -> None:
    if numbers not in NUMBERS:
        raise ConfigError(f"`{numbers}` is not a choice for `numbers`. Use {', '.join(NUMBERS)}.")


def refuse_xml_options(path: Path, given: str | None) -> None:
    if given:
        raise ConfigError(f"{path} is not an XSD, so it has no element `{given}`. Leave that option out.")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise ConfigError(f"{path} cannot be used: {error}. Correct the schema.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply. Convert a part of it.") from None


def is_xml(head: bytes) -> bool:
    """Tell XML by a file's first bytes, whatever encoding it goes on to declare."""
    _, start = encoding_of(head)
    return head[start:].lstrip(b"\0 \t\r\n").startswith(b"<")


def language_of(path: Path) -> Literal["xsd", "avro", "json-schema"]:
    if is_xml(_bytes(path)):
        return "xsd"
    document = parse_json(_json_text(path))
    if path.suffix.lower() == ".avsc" or isinstance(document, str | list):
        return "avro"
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a schema. Give an XSD, a JSON Schema or an Avro schema.")
    return "avro" if document.get("type") in _AVRO_TYPES and "$schema" not in document else "json-schema"


def read_avro_schema(path: Path) -> Any:
    schema = json.loads(_json_text(path))
    try:
        fastavro.parse_schema(schema)
        describe_avro(schema)
    except (SchemaParseException, SchemaError, ValueError, LookupError, TypeError, AttributeError) as error:
        said = {UnknownType: "unknown type ", KeyError: "it lacks "}.get(type(error), "")
        raise ConfigError(f"{path} is not a valid Avro schema ({said}{str(error)[:200]}). Correct it.") from None
    return schema


def read_json_schema(path: Path, numbers: Numbers, record_path: str | None, items: bool = False) -> tuple[Node, Shape]:
    """Read a JSON Schema file. At a record path, or with `items`, an array stands for each of its items."""

    def item_schema(node: Node) -> Node:
        return next((part.items for part in node.parts() if part.items), node)

    node, name = parse_schema(parse_json(_json_text(path))).root, path.name.partition(".")[0] or "root"
    steps = record_path.strip("/").split("/" if "/" in record_path else ".") if record_path else []
    for name in steps:
        found = [part.properties[name] for part in item_schema(node).parts() if name in part.properties]
        if not found:
            raise ConfigError(f"{path} declares no field `{name}` there. Correct the record path.")
        node = found[0]
    node = item_schema(node) if items or record_path else node
    return node, describe_json_schema(node, name, numbers)


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Correct the path of this schema.") from None


def _json_text(path: Path) -> str:
    try:
        parse_json(text := decode(_bytes(path)))
    except NotText as error:
        raise ConfigError(f"{path}: {error}. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct the schema.") from None
    return text
