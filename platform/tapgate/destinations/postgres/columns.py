"""Column types, spelt as Postgres's `format_type` spells them."""

import re

from tapgate.schema import types as t

_WIDEST_VARCHAR = 10_485_760
_TYPES = {
    t.Integer: "bigint",
    t.Double: "double precision",
    t.Boolean: "boolean",
    t.Text: "text",
    t.Date: "date",
    t.Time: "time without time zone",
    t.Timestamp: "timestamp with time zone",
}


def postgres_type(type_: t.Type) -> str:
    match type_:
        case t.Numeric():
            return f"numeric({type_.precision},{type_.scale})"
        case t.Text(width=int(width)) if width <= _WIDEST_VARCHAR:
            return f"character varying({max(1, width)})"
    return _TYPES.get(type(type_), "jsonb")


def holds(column: str, other: str) -> bool:
    """Tell whether a column of the first type takes the bytes of every value of the second, and keeps it as it is."""
    if column in ("text", "character varying"):
        return other == "text" or other.startswith("character varying")
    if column == "numeric":
        return other.startswith("numeric")
    if column.replace("(6) with", " with") == other:
        return True
    if column.partition("(")[0] != other.partition("(")[0] or not ("(" in column and "(" in other):
        return False
    (size, scale), (other_size, other_scale) = _modifiers(column), _modifiers(other)
    return scale >= other_scale and size - scale >= other_size - other_scale and "[" not in column


def _modifiers(spelt: str) -> tuple[int, int]:
    size, scale, *_ = *map(int, re.findall("-?[0-9]+", spelt)), 0, 0
    return size, scale
