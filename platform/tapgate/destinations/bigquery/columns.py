"""BigQuery's columns for the type model, as its API spells them."""

from collections.abc import Collection, Iterator
from typing import Any

from tapgate.core.layout import ColumnPath
from tapgate.destinations.sql.session import TableShape
from tapgate.schema import types as t
from tapgate.schema.evolve import walk

Column = dict[str, Any]  # a TableFieldSchema

NUMERIC_SCALE, NUMERIC_WHOLE_DIGITS = 9, 29
_RECORD_LEVELS = 15
_DESCRIPTION_LENGTH = 1024
_TYPES = {
    t.Integer: "INTEGER",
    t.Double: "FLOAT",
    t.Boolean: "BOOLEAN",
    t.Text: "STRING",
    t.Date: "DATE",
    t.Time: "TIME",
    t.Timestamp: "TIMESTAMP",
    t.Json: "JSON",
    t.Struct: "RECORD",
}
_SYNONYMS = {"INT64": "INTEGER", "FLOAT64": "FLOAT", "BOOL": "BOOLEAN", "STRUCT": "RECORD"}


def kind_of(column: Column) -> str:
    kind: str = column["type"].upper()
    return _SYNONYMS.get(kind, kind)


def is_repeated(column: Column) -> bool:
    return column.get("mode") == "REPEATED"


def columns_of(shape: TableShape) -> list[Column]:
    required = {(name,) for name in shape.not_null} | set(_required(shape))
    columns = [column_for(field, required) for field in shape.fields]
    # JSON cannot be compared.
    return [
        each | {"type": "STRING"}
        if each["type"] == "JSON" and (each["name"] in shape.keys or each["name"].startswith("_tapgate_parent"))
        else each
        for each in columns
    ]


def column_for(field: t.Field, required: Collection[ColumnPath] = (), parents: ColumnPath = ()) -> Column:
    path, type_ = (*parents, field.name), field.type
    item = type_.item if isinstance(type_, t.List) else type_
    if isinstance(item, t.List) or (isinstance(item, t.Struct) and len(path) > _RECORD_LEVELS):
        type_ = item = t.Json()
    mode = "REPEATED" if isinstance(type_, t.List) else "REQUIRED" if path in required else "NULLABLE"
    column: Column = {"name": field.name, "type": _kind(item), "mode": mode}
    if isinstance(item, t.Struct):
        column["fields"] = [column_for(each, required, path) for each in item.fields]
    if field.description:
        column["description"] = field.description[:_DESCRIPTION_LENGTH]
    return column


def _kind(type_: t.Type) -> str:
    """Decimals and text get no parameters, since a nested field could never grow wider."""
    if isinstance(type_, t.Numeric):
        fits = type_.scale <= NUMERIC_SCALE and type_.precision - type_.scale <= NUMERIC_WHOLE_DIGITS
        return "NUMERIC" if fits else "BIGNUMERIC"
    return _TYPES[type(type_)]


def _required(shape: TableShape) -> Iterator[ColumnPath]:
    if not shape.part:
        return
    table, sources = shape.part.table, set(shape.part.table.required)
    paths = {tuple(name.split(".")) for at, name, each in walk(table.row) if at in sources and not each.variant}
    for column, way in shape.part.layout.places if paths else ():
        # A flattened column is null whenever an object on the way to it is.
        if all(way[:end] in paths for end in range(1, len(way) + 1)):
            yield (column.name,)
        if isinstance(column.type, t.Struct | t.List):
            yield from ((column.name, *path[len(way) :]) for path in paths if path[: len(way)] == way != path)
