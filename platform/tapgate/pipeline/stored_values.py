"""Finding the values that a stream's tables hold of some fields: in columns, variants, child tables and JSON."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from tapgate.core.layout import layout_of
from tapgate.core.load import SEQUENCE
from tapgate.core.stored import STREAM, StoredSource, Table, routed_tables_of
from tapgate.destinations.base import Destination
from tapgate.schema import types as t
from tapgate.schema.evolve import inner_struct, walk
from tapgate.schema.field_names import FieldSet
from tapgate.schema.values import parse_json


@dataclass(frozen=True)
class StoredColumn:
    table: str
    field: t.Field
    path: t.FieldPath  # as the source names it
    stream: str | None  # set where the table has other streams' rows too

    def is_declared_with(self, fields: FieldSet) -> bool:
        """Tell whether it is one of the fields, or a struct with one."""
        return fields.covers(self.path) or any(path in fields for path, _ in self._inner())

    def may_hold(self, fields: FieldSet) -> bool:
        for path, type_ in [(self.path, self.field.type), *self._inner()]:
            while isinstance(type_, t.List):
                type_ = type_.item
            if isinstance(type_, t.Json) and fields.may_lie_inside(path):
                return True
            if isinstance(type_, t.Text) and fields.names_one_inside(path):
                return True
        return self.is_declared_with(fields)

    def values_of(self, fields: FieldSet, destination: Destination, sequences: range) -> Iterator[Any]:
        """Yield those that are not null, from the rows with these sequence numbers."""
        name = self.field.name
        rows = destination.read_table(self.table, [name, SEQUENCE, *([STREAM] if self.stream else [])])
        rows = rows.filter((pc.field(SEQUENCE) >= sequences.start) & (pc.field(SEQUENCE) < sequences.stop))
        if self.stream:
            rows = rows.filter(pc.field(STREAM) == self.stream)
        for batch in rows.select([name]).drop_null().to_batches(max_chunksize=1024):
            for value in batch[name].to_pylist():
                yield from _values_in(value, self.field.type, self.path, fields)

    def _inner(self) -> list[tuple[t.FieldPath, t.Type]]:
        inner = inner_struct(self.field.type) or t.Struct()
        return [(path, field.type) for path, _, field in walk(inner, self.path)]


def all_tables_of(stored: StoredSource, stream: str) -> list[Table]:
    """List the tables that hold the stream's rows, with those of its earlier routes."""
    tables = (stored.tables.get(stream), *routed_tables_of(stored, stream))
    return [table for table in tables if table and table.loaded]


def columns_of(stored: StoredSource, table: Table) -> Iterator[StoredColumn]:
    paths = {column: path for path, column, _ in walk(table.row)}
    layout = layout_of(table)
    stream = None if stored.tables.get(table.stream) is table else table.stream
    for place in layout.places:
        yield StoredColumn(table.name, place.column, paths[".".join(place.path)], stream)
    for child in layout.children:
        way = [name for path in child.lists for name in path]
        if child.name in stored.owners:
            for place in child.places:
                path = paths[".".join((*way, *place.path))]
                yield StoredColumn(child.name, place.column, path, stream if table.keys else None)


def _values_in(value: Any, type_: t.Type | None, path: t.FieldPath, fields: FieldSet) -> Iterator[Any]:
    """`type_` is None inside JSON."""
    if value is None:
        return
    if isinstance(value, list):
        for item in value:
            yield from _values_in(item, type_.item if isinstance(type_, t.List) else None, path, fields)
    elif isinstance(type_, t.Struct):
        for field in type_.fields:
            yield from _values_in(value.get(field.name), field.type, (*path, field.source), fields)
    elif isinstance(type_, t.Json):
        yield from _values_in(parse_json(value), None, path, fields)
    elif fields.covers(path):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _values_in(item, None, (*path, name), fields)
    elif isinstance(value, str) and value.lstrip().startswith(("{", "[")) and fields.names_one_inside(path):
        with suppress(ValueError, RecursionError):
            yield from _values_in(parse_json(value), None, path, fields)
