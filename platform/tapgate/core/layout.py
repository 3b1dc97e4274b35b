"""Where the fields of a row are stored: in one table as they are, flattened, or in child tables too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tapgate.core.stored import Table, Unnesting
from tapgate.schema import types as t
from tapgate.schema.evolve import RESERVED_NAMES
from tapgate.schema.names import Naming

ColumnPath = tuple[str, ...]  # column names, through structs

VALID_FROM, VALID_TO = "_tapgate_valid_from", "_tapgate_valid_to"
_VALIDITY = t.named_fields(**{VALID_FROM: t.Timestamp(), VALID_TO: t.Timestamp()})


class ColumnPlace(NamedTuple):
    column: t.Field
    path: ColumnPath  # from the row, or in a child table from the list's item


@dataclass(frozen=True)
class ChildLayout:
    name: str
    lists: tuple[ColumnPath, ...]  # the way to its rows, one path for each list
    link: str
    keys: tuple[ColumnPlace, ...]
    places: tuple[ColumnPlace, ...]

    @property
    def positions(self) -> list[str]:
        return [f"_tapgate_position{f'_{level + 1}' if level else ''}" for level in range(len(self.lists))]

    @property
    def columns(self) -> tuple[t.Field, ...]:
        positions = (t.Field(name, t.Integer(), name) for name in self.positions)
        return (*(key.column for key in self.keys), *positions, *(place.column for place in self.places))


@dataclass(frozen=True)
class TableLayout:
    places: tuple[ColumnPlace, ...]
    links: tuple[ColumnPlace, ...]
    children: tuple[ChildLayout, ...]
    set_by: dict[str, int]  # for each column, the position in a partial row's mask that says whether it is set
    validity: tuple[t.Field, ...] = ()  # of a table with history

    @property
    def staged_columns(self) -> tuple[t.Field, ...]:
        return tuple(place.column for place in (*self.places, *self.links))

    @property
    def columns(self) -> tuple[t.Field, ...]:
        return (*self.staged_columns, *self.validity)


def layout_of(table: Table) -> TableLayout:
    names = table.unnesting
    places: list[ColumnPlace] = []
    links: list[ColumnPlace] = []
    children: list[ChildLayout] = []
    if names is None:
        places = [ColumnPlace(field, (field.name,)) for field in table.row.fields]
    else:
        by_name = {field.name: field for field in table.row.fields}
        keys = tuple(
            ColumnPlace(replace(by_name[key], name=names.parent_keys[key]), (key,)) for key in table.key_columns
        )
        for lists, leaves in _tables(table.row, names.mode):
            named = [
                ColumnPlace(replace(field, name=names.columns.get(_spelt(*lists, path), field.name)), path)
                for field, path in leaves
            ]
            if not lists:
                places = named
                continue
            link = names.links[_spelt(lists[0])]
            children.append(ChildLayout(names.tables[_spelt(*lists)], lists, link, keys, tuple(named)))
            if len(lists) == 1:
                links.append(ColumnPlace(t.Field(link, t.Integer(), link), lists[0]))
    # A variant is set whenever its column is.
    bases = {field.source: position for position, field in enumerate(table.row.fields) if field.variant is None}
    base_of = {field.name: bases[field.source] for field in table.row.fields}
    set_by = {place.column.name: base_of[place.path[0]] for place in (*places, *links)}
    return TableLayout(tuple(places), tuple(links), tuple(children), set_by, tuple(_VALIDITY) if table.history else ())


def with_names(table: Table, naming: Naming, name_table: Callable[[str], str]) -> Table:
    """Name every flattened column and child table. Names once given stay."""
    names = table.unnesting
    if names is None:
        return table
    columns, tables, links = dict(names.columns), dict(names.tables), dict(names.links)
    for lists, leaves in _tables(table.row, names.mode):
        if lists and _spelt(*lists) not in tables:
            tables[_spelt(*lists)] = name_table("__".join([table.name, *(name for path in lists for name in path)]))
            links.setdefault(_spelt(lists[0]), f"_tapgate_list_{len(links) + 1}")
        taken = set(RESERVED_NAMES) | (set() if lists else {field.name for field in table.row.fields})
        taken |= {name for spelt, name in columns.items() if spelt.rpartition("[].")[0] == _spelt(*lists)}
        for _, path in sorted(leaves, key=lambda leaf: len(leaf.path)):
            if (lists or len(path) > 1) and _spelt(*lists, path) not in columns:
                columns[_spelt(*lists, path)] = name = naming.distinct("__".join(path), taken)
                taken.add(name)
    parent_keys = dict(names.parent_keys)
    for key in table.key_columns:
        name = f"_tapgate_parent_{key}"
        fits = len(name.encode()) <= naming.max_bytes
        parent_keys.setdefault(key, name if fits else f"_tapgate_parent{len(parent_keys) + 1}")
    return replace(table, unnesting=Unnesting(names.mode, columns, tables, links, parent_keys))


class StoredPlace(NamedTuple):
    table: str
    column: t.Field
    inside: ColumnPath  # the way on, through a column of structs


def place_of(table: Table, column: str) -> StoredPlace | None:
    """Find a dotted column of the nested row. A struct that is flattened has no one place."""
    layout, names = layout_of(table), tuple(column.split("."))
    homes = [
        (table.name, (), layout.places),
        *((child.name, sum(child.lists, ()), child.places) for child in layout.children),
    ]
    for name, way, places in homes:
        for place in places:
            start = (*way, *place.path)
            if names[: len(start)] == start:
                return StoredPlace(name, place.column, names[len(start) :])
    return None


def stored_name(table: Table, column: str) -> str:
    """Say where a user finds a dotted column of the nested row: `address__city`, or `orders__items.sku`."""
    if not (place := place_of(table, column)):
        return column
    name = ".".join((place.column.name, *place.inside))
    return name if place.table == table.name else f"{place.table}.{name}"


def flattened_names(table: Table) -> frozenset[str]:
    """Give the flattened columns of the table itself, whose names a new field must leave alone."""
    columns = table.unnesting.columns if table.unnesting else {}
    return frozenset(name for spelt, name in columns.items() if "[]" not in spelt)


def widest(row: t.Struct, mode: str) -> int:
    return max(len(leaves) for _, leaves in _tables(row, mode))


def is_list_of_objects(type_: t.Type) -> bool:
    return isinstance(type_, t.List) and isinstance(type_.item, t.Struct)


def child_lists(row: t.Struct, path: t.FieldPath = ()) -> Iterator[t.FieldPath]:
    """Yield the source paths of the lists that `nesting: tables` moves."""
    for source, field in row.base_fields().items():
        inner = field.type.item if isinstance(field.type, t.List) else field.type
        if is_list_of_objects(field.type):
            yield (*path, source)
        if isinstance(inner, t.Struct):
            yield from child_lists(inner, (*path, source))


def _spelt(*paths: ColumnPath) -> str:
    return "[].".join(".".join(path) for path in paths)


def _tables(
    struct: t.Struct, mode: str, lists: tuple[ColumnPath, ...] = ()
) -> Iterator[tuple[tuple[ColumnPath, ...], list[ColumnPlace]]]:
    """Yield each table as the lists that lead to it and its fields, the parent first."""
    leaves = list(_leaves(struct, ()))
    moved = [leaf for leaf in leaves if mode == "tables" and is_list_of_objects(leaf.column.type)]
    yield lists, [leaf for leaf in leaves if leaf not in moved]
    for field, path in moved:
        assert isinstance(field.type, t.List) and isinstance(field.type.item, t.Struct)
        yield from _tables(field.type.item, mode, (*lists, path))


def _leaves(struct: t.Struct, path: ColumnPath) -> Iterator[ColumnPlace]:
    for field in struct.fields:
        if isinstance(field.type, t.Struct):
            yield from _leaves(field.type, (*path, field.name))
        else:
            yield ColumnPlace(field, (*path, field.name))
