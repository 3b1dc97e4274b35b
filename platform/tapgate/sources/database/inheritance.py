"""Tables that others inherit from. Their streams hold those tables' rows too, across which no primary key holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tapgate.model.errors import SourceError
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
