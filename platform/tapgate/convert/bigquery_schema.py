"""A description as a BigQuery schema, with the BigQuery destination's types and the Avro schema's names."""

from collections.abc import Iterator
from itertools import count

from tapgate.destinations.bigquery.columns import Column, column_for
from tapgate.schema import types as t
from tapgate.schema.avro.to_avro import field_name
from tapgate.schema.description import CONTENT, Array, FieldShape, Leaf, RecordShape, Shape
from tapgate.schema.jsonschema.nodes import SchemaError

_MOST_COLUMNS = 100_000  # shared types can multiply a small schema
_BIGNUMERIC_DIGITS = 38  # on each side of the point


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
