"""Uniting a live table's columns with those that a load needs. It only adds and relaxes, as BigQuery allows."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tapgate.core.layout import ColumnPath
from tapgate.destinations.bigquery.columns import NUMERIC_SCALE, Column, is_repeated, kind_of

_SCALES = {"NUMERIC": NUMERIC_SCALE, "BIGNUMERIC": 38}


class Clash(NamedTuple):
    """A field whose type cannot hold what the load brings."""

    path: ColumnPath
    live: str
    needed: str


def by_name(columns: Sequence[Column]) -> dict[str, Column]:
    return {column["name"].lower(): column for column in columns}


def united(live: Sequence[Column], needed: Sequence[Column]) -> list[Column]:
    """Live fields keep their order and all else that they carry, such as policy tags."""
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


def _spelt(column: Column) -> str:
    """A decimal that someone gave fewer fraction digits would round without a word, so it is another type."""
    kind, scale = kind_of(column), int(column.get("scale") or 0)
    rounds = column.get("precision") and scale < _SCALES.get(kind, 0)
    return "REPEATED " * is_repeated(column) + (f"{kind}({column['precision']},{scale})" if rounds else kind)


def _nullable(column: Column) -> Column:
    return column | {"mode": "NULLABLE"} if column.get("mode") == "REQUIRED" else column
