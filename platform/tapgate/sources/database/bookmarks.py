"""A database source's state: a bookmark for each stream."""

from collections.abc import Collection
from typing import Any

from tapgate.schema.values import parse_json
from tapgate.singer.messages import bookmarks_of

Bookmark = dict[str, Any]


def read_bookmarks(state: str | None) -> dict[str, Bookmark]:
    marks = bookmarks_of(None if state is None else parse_json(state)) or {}
    return {id: mark for id, mark in marks.items() if isinstance(mark, dict)}


def is_logged(bookmark: Bookmark | None) -> bool:
    return bookmark is not None and bookmark.get("replication") == "log_based"


def log_positions(state: str | None, streams: Collection[str] | None = None) -> list[Bookmark]:
    marks = read_bookmarks(state)
    return [mark for id, mark in marks.items() if is_logged(mark) and (streams is None or id in streams)]
