"""Rows that the release before one row for each key has stored, and that a merge would now drop."""

from tapgate.core.errors import ConfigError
from tapgate.core.settings import StreamSettings
from tapgate.core.stored import StoredSource, routed_id, tables_of
from tapgate.destinations.base import Destination


def refusal_to_drop(
    stream: str, settings: StreamSettings, stored: StoredSource, destination: Destination
) -> ConfigError | None:
    """Ask once before a table's history goes: that of a change log of files, or from a time of appending."""
    if settings.write or settings.replaces:
        return None
    for view in tables_of(stored, stream):
        table = stored.tables.get(routed_id(view.name), view)
        is_unmerged = view.appended is None and table.loaded and table.key_columns
        if is_unmerged and (count := destination.count_earlier_rows(table)):
            return ConfigError(
                f"Stream {stream!r}: a merge now leaves one row for each key, and {table.name} holds {count:,} earlier "
                "ones. To drop them, sync once with `write: merge` on the stream. To keep them and add every later "
                "change, set `write: append`."
            )
    return None
