"""Postgres's types: the JSON Schema of each, and how its printed values become Arrow."""

import base64
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.formats.arrow_records import json_values
from tapgate.schema.types import MAX_PRECISION
from tapgate.sources.database.values import json_column, json_documents, nullable, typed

_UNCONSTRAINED_SCALE = 18
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


class PgType(NamedTuple):
    name: str | None  # of a built-in one
    base: int  # of a domain
    modifier: int  # of a domain
    element: int  # of an array
    delimiter: str  # between values of this type in an array


class Conversion(NamedTuple):
    schema: dict[str, Any]
    to_arrow: Callable[[pa.Array], pa.Array]  # from strings


def _typed(kind: str, type_: pa.DataType, **keywords: str) -> Conversion:
    return Conversion(nullable(kind, **keywords), partial(typed, type_=type_))


def _base64(texts: pa.Array) -> pa.Array:
    spelt = [text and base64.b64encode(bytes.fromhex(text[2:])).decode() for text in texts.to_pylist()]
    return pa.array(spelt, pa.string())


_TEXT = Conversion(nullable("string"), lambda texts: texts)
_PLAIN = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), _typed("integer", pa.int64())),
    **dict.fromkeys(("float4", "float8"), _typed("number", pa.float64())),
    **dict.fromkeys(("json", "jsonb"), Conversion({}, json_documents)),
    "bool": Conversion(nullable("boolean"), lambda texts: pc.equal(texts, "t")),
    "bytea": Conversion(nullable("string", contentEncoding="base64"), _base64),
    "date": _typed("string", pa.date32(), format="date"),
    "time": _typed("string", pa.time64("us"), format="time"),
    "timestamp": _typed("string", pa.timestamp("us"), format="date-time"),
    "timestamptz": _typed("string", pa.timestamp("us", "UTC"), format="date-time"),
}


def conversion(oid: int, modifier: int, types: Mapping[int, PgType], money_scale: int) -> Conversion:
    """Choose how to read a type. One that is not known here stays text."""
    type_ = types[oid]
    if type_.base:
        return conversion(type_.base, type_.modifier, types, money_scale)
    if type_.element:
        item = conversion(type_.element, modifier, types, money_scale)
        schema = nullable("array", items=item.schema) if item.schema else {}
        return Conversion(schema, partial(_arrays, item, types[type_.element].delimiter))
    if type_.name == "numeric":
        return _numeric(modifier)
    if type_.name == "money":
        return _money(money_scale)
    return _PLAIN.get(type_.name or "", _TEXT)


def _decimal(precision: int, scale: int) -> Conversion:
    return _typed("number", pa.decimal128(precision, scale), format=f"decimal({precision},{scale})")


def _numeric(modifier: int) -> Conversion:
    if modifier < 0:
        return _decimal(MAX_PRECISION, _UNCONSTRAINED_SCALE)
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 1024) - 1024  # it may be negative
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    return _decimal(precision, scale) if precision <= MAX_PRECISION else _TEXT


def _money(scale: int) -> Conversion:
    """Read money. The C locale prints the stored integer with two fraction digits, whatever the currency has."""
    decimal = _decimal(19, scale)

    def convert(texts: pa.Array) -> pa.Array:
        units = pc.replace_substring_regex(texts, "[^-0-9]", "").to_pylist()
        return pa.array([digits and Decimal(f"{digits}e-{scale}") for digits in units], pa.decimal128(19, scale))

    return Conversion(decimal.schema, convert)


def _arrays(item: Conversion, delimiter: str, texts: pa.Array) -> pa.Array:
    """Parse arrays into JSON. One that does not start at index 1, such as `[0:1]={a,b}`, stays text."""
    tokens = re.compile(rf'[{{}}]|"(?:[^"\\]++|\\.)*+"|[^{{}}{re.escape(delimiter)}]+', re.DOTALL).findall
    printed: list[str] = []
    places: list[tuple[list[Any], int]] = []

    def parsed(text: str) -> list[Any]:
        open_lists: list[list[Any]] = [[]]
        for token in tokens(text):
            inner = open_lists[-1]
            if token == "{":
                inner.append([])
                open_lists.append(inner[-1])
            elif token == "}":
                open_lists.pop()
            else:
                if token != "NULL":
                    printed.append(_ESCAPE.sub(r"\1", token[1:-1]) if token[0] == '"' else token)
                    places.append((inner, len(inner)))
                inner.append(None)
        whole: list[Any] = open_lists[0][0]
        return whole

    arrays = [parsed(text) if text and text[0] == "{" else text for text in texts.to_pylist()]
    for (inner, index), value in zip(places, json_values(item.to_arrow(pa.array(printed, pa.string()))), strict=True):
        inner[index] = value
    return json_column(arrays)
