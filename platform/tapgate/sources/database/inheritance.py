"""Tables that others inherit from. Their streams hold those tables' rows too, across which no primary key holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tapgate.core.errors import ConfigError, SourceError
from tapgate.sources.base import Request
from tapgate.sources.database.discovery import table_of
from tapgate.sources.database.engine import Session, Where
from tapgate.sources.database.stream import Stream


def with_checked_keys(session: Session, stream: Stream, bookmark: Mapping[str, Any], where: Where | None) -> Stream:
    """Drop the primary key if a row within `where` shares it with any other, as a merge would lose one of them.

    Once dropped it stays so, since the stored table cannot change its keys from run to run.
    """
    if not (stream.table.has_children and stream.merges and set(stream.keys) == set(stream.table.keys)):
        return stream
    is_declared = bool(stream.settings.keys or stream.selected.keys)
    if bookmark.get("keys_repeat") and not is_declared:
        return replace(stream, keys_repeat=True)
    if not session.has_repeats(stream.table, stream.keys, where):
        return stream
    if bookmark or is_declared:
        raise SourceError(
            f"Stream `{stream.id}`: rows of {stream.table.name} and the tables that inherit from it now share a key "
            f"({', '.join(stream.keys)}), so merging them would lose some. Remove any `keys` of the stream, or name "
            "columns that are unique across those tables. Then sync it with --full-refresh."
        )
    return replace(stream, keys_repeat=True)


def check_hidden_columns(stream: Stream, request: Request) -> None:
    """Refuse a column that the stream of a parent or a child hides and this one does not, as they share rows."""
    catalog, own = request.selection.catalog.streams, stream.settings.hidden_fields
    for id, settings in request.settings.streams.items() if stream.table.relatives else ():
        if id not in catalog or table_of(catalog[id]) not in stream.table.relatives:
            continue
        theirs = settings.hidden_fields
        for path in ((column.name,) for column in stream.columns):
            is_hidden_there = path in theirs or theirs.names_one_inside(path)
            if is_hidden_there and not (path in own or own.names_one_inside(path)):
                raise ConfigError(
                    f"Stream `{stream.id}` shares rows with `{id}` by inheritance, and would load `{path[0]}` clear, "
                    "which that one hides. Hide it on both or on the source, or select only that one."
                )
