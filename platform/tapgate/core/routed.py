"""Routed tables. One is stored once, with a column for the stream; each stream sees it as a table of its own."""

from collections.abc import Mapping

from msgspec.structs import asdict, replace

from tapgate.core.stored import Member, StoredSource, Table
from tapgate.schema import types as t

STREAM = "_tapgate_stream"
BY_RECORD = ""  # in `SourceFacts.routed_to`
_ID_PREFIX = "_tapgate_table:"
_FIELD = t.Field("_tapgate_stream (routed)", t.Text(), STREAM)  # a source's own `_tapgate_stream` stays another field
_COMMON = ("row", "keys", "keys_required", "required", "loaded", "unnesting")


def routed_id(table: str) -> str:
    """Stands for the stream wherever tables are listed by stream."""
    return _ID_PREFIX + table


def is_routed_id(stream: str) -> bool:
    return stream.startswith(_ID_PREFIX)


def share_id(table: str, stream: str) -> str:
    return f"{routed_id(table)} {stream}"


def as_seen_by(stream: str, table: Table) -> Table:
    names = table.unnesting
    if names:
        names = replace(names, parent_keys={key: name for key, name in names.parent_keys.items() if key != STREAM})
    return replace(
        table,
        stream=stream,
        row=t.Struct(table.row.fields[1:]),
        keys=table.keys and table.keys[:-1],
        unnesting=names,
        members={},
        **asdict(table.members.get(stream, Member())),
    )


def as_member(view: Table) -> Member:
    return Member(**{name: getattr(view, name) for name in Member.__struct_fields__})


def as_stored(view: Table, members: Mapping[str, Member]) -> Table:
    names = view.unnesting
    return replace(
        view,
        stream=routed_id(view.name),
        row=t.Struct((_FIELD, *view.row.fields)),
        keys=view.keys and (*view.keys, _FIELD.source),
        unnesting=names and replace(names, parent_keys=names.parent_keys | {STREAM: STREAM}),
        members=dict(members),
        **asdict(Member()),
    )


def with_shape_of(view: Table, other: Table) -> Table:
    """The same object where they agree already."""
    changes = {name: getattr(other, name) for name in _COMMON if getattr(other, name) != getattr(view, name)}
    return replace(view, **changes) if changes else view


def routed_tables_of(stored: StoredSource, stream: str) -> list[Table]:
    return [as_seen_by(stream, table) for table in stored.tables.values() if stream in table.members]


def tables_of(stored: StoredSource, stream: str) -> list[Table]:
    """Those that the stream went to when it was last loaded."""
    home = stored.facts.routed_to.get(stream)
    if home is None:
        return [stored.tables[stream]] if stream in stored.tables else []
    tables = routed_tables_of(stored, stream)
    return [table for table in tables if (not table.fixed if home == BY_RECORD else table.name == home)]


def streams_of(stored: StoredSource) -> list[str]:
    return list(dict.fromkeys(stream for id, table in stored.tables.items() for stream in table.members or [id]))
