"""BigQuery's columns for the type model, as its API spells them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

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
_HOLD_INTEGERS = ("NUMERIC", "BIGNUMERIC", "FLOAT")
_SCALES = {"NUMERIC": NUMERIC_SCALE, "BIGNUMERIC": 38}


def kind_of(column: Column) -> str:
    kind: str = column["type"].upper()
    return _SYNONYMS.get(kind, kind)


def is_repeated(column: Column) -> bool:
    return column.get("mode") == "REPEATED"


def columns_of(shape: TableShape) -> list[Column]:
    required = {(name,) for name in shape.not_null} | set(_required(shape))
    columns = [column_for(field, required) for field in shape.fields]
    for column in columns:
        is_key = column["name"] in shape.keys or column["name"].startswith("_tapgate_parent")
        if is_key and column["type"] == "JSON":
            column["type"] = "STRING"  # JSON cannot be compared
    return columns


def column_for(field: t.Field, required: Collection[ColumnPath] = (), parents: ColumnPath = ()) -> Column:
    path, type_ = (*parents, field.name), field.type
    item = type_.item if isinstance(type_, t.List) else type_
    if isinstance(item, t.List) or (isinstance(item, t.Struct) and len(path) > _RECORD_LEVELS):
        type_ = item = t.Json()
    mode = "REPEATED" if isinstance(type_, t.List) else "REQUIRED" if path in required else "NULLABLE"
    column: Column = {"name": field.name, "type": _kind(item), "mode": mode}
    if isinstance(item, t.Struct):
        column["fields"] = [column_for(inner, required, path) for inner in item.fields]
    if field.description:
        column["description"] = field.description[:_DESCRIPTION_LENGTH]
    return column


def _kind(type_: t.Type) -> str:
    """Name the type. Decimals and text get no parameters, since a nested field could never grow wider."""
    if isinstance(type_, t.Numeric):
        fits = type_.scale <= NUMERIC_SCALE and type_.precision - type_.scale <= NUMERIC_WHOLE_DIGITS
        return "NUMERIC" if fits else "BIGNUMERIC"
    return _TYPES[type(type_)]


def _required(shape: TableShape) -> Iterator[ColumnPath]:
    if not shape.part:
        return
    table, sources = shape.part.table, set(shape.part.table.required)
    paths = {tuple(name.split(".")) for at, name, field in walk(table.row) if at in sources and not field.variant}
    for column, way in shape.part.layout.places:
        # A flattened column is null whenever an object on the way to it is.
        if all(way[:end] in paths for end in range(1, len(way) + 1)):
            yield (column.name,)
        if isinstance(column.type, t.Struct | t.List):
            yield from ((column.name, *path[len(way) :]) for path in paths if path[: len(way)] == way != path)


class Clash(NamedTuple):
    """A field whose type cannot hold what the load brings."""

    path: ColumnPath
    live: str
    needed: str

    @property
    def is_alterable(self) -> bool:
        """Tell whether ALTER can widen it, which leaves the rows as they are."""
        if len(self.path) > 1:
            return False
        if self.live == "INTEGER":
            return self.needed in _HOLD_INTEGERS
        return {self.live.partition("(")[0], self.needed} <= {"NUMERIC", "BIGNUMERIC"}


def by_name(columns: Sequence[Column]) -> dict[str, Column]:
    return {column["name"].lower(): column for column in columns}


def united(live: Sequence[Column], needed: Sequence[Column]) -> list[Column]:
    """Add and widen columns. Live fields keep their order and all that they carry, such as policy tags."""
    offers, columns = by_name(needed), []
    for column in live:
        offer = offers.pop(column["name"].lower(), None)
        if not offer or offer["mode"] != "REQUIRED":
            column = _nullable(column)
        if offer and "fields" in offer:
            column = column | {"fields": united(column["fields"], offer["fields"])}
        columns.append(column)
    return [*columns, *map(_nullable, offers.values())]


def relaxed(live: Sequence[Column], nulls: Collection[ColumnPath], parents: ColumnPath = ()) -> list[Column]:
    columns = []
    for column in live:
        path = (*parents, column["name"].lower())
        if column.get("fields"):
            column = column | {"fields": relaxed(column["fields"], nulls, path)}
        columns.append(_nullable(column) if path in nulls else column)
    return columns


def clashes(live: Sequence[Column], needed: Sequence[Column], parents: ColumnPath = ()) -> Iterator[Clash]:
    stored = by_name(live)
    for offer in needed:
        if column := stored.get(offer["name"]):
            path, has, needs = (*parents, offer["name"]), _spelt(column), _spelt(offer)
            if has not in (needs, needs.replace("NUMERIC", "BIGNUMERIC")):
                yield Clash(path, has, needs)
            elif "fields" in offer:
                yield from clashes(column["fields"], offer["fields"], path)


def was_widened(live: Column, needed: Column) -> bool:
    """Tell whether a column of integers is as a failed commit may leave it: widened for numbers that never came."""
    return _spelt(needed) == "INTEGER" and _spelt(live) in _HOLD_INTEGERS


def sql_type(kind: str) -> str:
    return next((name for name, synonym in _SYNONYMS.items() if synonym == kind), kind)


def retyped(
    column: Column, kinds: Mapping[ColumnPath, str], value: str, parents: ColumnPath = ()
) -> tuple[Column, str]:
    """Give a column with those fields of other types, and the SQL that converts a value of it."""
    path = (*parents, column["name"].lower())
    if not any(at[: len(path)] == path for at in kinds):
        return column, value
    item, place = f"_tapgate_item_{len(path)}", f"_tapgate_place_{len(path)}"
    old = item if is_repeated(column) else value
    if path in kinds:
        column = {key: part for key, part in column.items() if key not in ("precision", "scale")}
        column["type"] = kinds[path]
        new = f"CAST({old} AS {sql_type(kinds[path])})"
    else:
        fields = [retyped(field, kinds, f"{old}.`{field['name']}`", path) for field in column["fields"]]
        column = column | {"fields": [field for field, _ in fields]}
        new = "STRUCT(" + ", ".join(f"{sql} AS `{field['name']}`" for field, sql in fields) + ")"
    if is_repeated(column):
        return column, f"ARRAY(SELECT {new} FROM UNNEST({value}) AS {item} WITH OFFSET AS {place} ORDER BY {place})"
    return column, new if path in kinds else f"IF({value} IS NULL, NULL, {new})"


def _spelt(column: Column) -> str:
    """Spell a column's type. A decimal that was given fewer fraction digits would round, so it is another type."""
    kind, scale = kind_of(column), int(column.get("scale") or 0)
    rounds = column.get("precision") and scale < _SCALES.get(kind, 0)
    if rounds:
        kind = f"{kind}({column['precision']},{scale})"
    return f"REPEATED {kind}" if is_repeated(column) else kind


def _nullable(column: Column) -> Column:
    return column | {"mode": "NULLABLE"} if column.get("mode") == "REQUIRED" else column
