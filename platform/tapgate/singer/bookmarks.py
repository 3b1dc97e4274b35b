"""What can be read from one stream's bookmark. Its form is the tap's own, but the common libraries spell it alike."""

from datetime import UTC, datetime
from typing import Any

VALUE = "replication_key_value"

_WHILE_READING = ("progress_markers", "starting_replication_value", "replication_key_signpost")
_DESCRIBING = ("replication_key", "last_replication_method", "version", "initial_full_table_complete", "context")


def positions(bookmark: Any) -> list[Any]:
    """List the values from which the tap may go on. Without any, it reads the stream from its start."""
    if isinstance(bookmark, dict):
        bookmark = [value for name, value in bookmark.items() if name not in (*_WHILE_READING, *_DESCRIBING)]
    if isinstance(bookmark, list):
        return [position for value in bookmark for position in positions(value)]
    return [] if bookmark is None else [bookmark]


def has_partitions(bookmark: Any) -> bool:
    """Tell whether the stream is read in parts, as the Singer SDK reads a child for each row of its parent."""
    return isinstance(bookmark, dict) and "partitions" in bookmark


def is_underway(bookmark: Any) -> bool:
    return isinstance(bookmark, dict) and any(name in bookmark for name in _WHILE_READING)


def key_of(bookmark: Any) -> str | None:
    """Give the field that a bookmark names: as its `replication_key`, or as its only entry."""
    if not isinstance(bookmark, dict):
        return None
    key = bookmark.get("replication_key", next(iter(bookmark)) if len(bookmark) == 1 else None)
    return key if isinstance(key, str) else None


def beside_bookmarks(state: Any) -> dict[str, Any]:
    entries = state.items() if isinstance(state, dict) else ()
    return {name: value for name, value in entries if value and name not in ("bookmarks", "currently_syncing")}


def time_of(bookmark: Any) -> datetime | None:
    """Give the bookmark's value if that is a date or a time. One without a zone counts as UTC."""
    text = bookmark.get(VALUE) if isinstance(bookmark, dict) else None
    if not isinstance(text, str) or text[4:5] != "-":
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def with_time(bookmark: dict[str, Any], time: datetime) -> dict[str, Any]:
    """Move a bookmark to that time, spelt as the tap spelt its own."""
    text = bookmark[VALUE]
    zone = datetime.fromisoformat(text).tzinfo
    local = time.astimezone(zone or UTC).replace(tzinfo=zone)
    spelt = local.isoformat(text[10], "microseconds" if "." in text else "seconds") if text[10:] else str(local.date())
    return bookmark | {VALUE: spelt.replace("+00:00", "Z") if text.endswith("Z") else spelt}
