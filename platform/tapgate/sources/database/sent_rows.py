"""Hashes of the rows that an increment may read again, for a table in which they can be neither merged nor replaced."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from tapgate.core.events import ChangeBatch
from tapgate.formats.arrow_records import json_values
from tapgate.schema.values import dump_json
from tapgate.sources.database.base import DatabaseSession, RowRange, SourceColumn, SourceTable

MOST_ROWS = 20_000  # on either side of the bookmark, as the state holds them
_HASH_BYTES = 8


def remember(
    session: DatabaseSession,
    table: SourceTable,
    columns: Sequence[SourceColumn],
    key: SourceColumn,
    starts: Sequence[str | None],
    bookmark: str | None,
) -> dict[str, Any]:
    """Give the bookmark's entry. `starts` rise, and are the keys from which the next run may read."""

    def hashes(where: RowRange) -> str | None:
        if session.count(table, where) > MOST_ROWS:
            return None
        with closing(session.rows(table, columns, where)) as batches:
            return base64.b64encode(b"".join(h for batch in batches for h in _hashes(batch.columns))).decode()

    entry: dict[str, Any] = {"of_columns": [column.name for column in columns], "from_keys": []}
    entry["past_key"] = "" if bookmark is None else hashes(RowRange(key, bookmark, without_low=True))
    for place, start in enumerate(starts):
        if (found := hashes(RowRange(key, start, bookmark, or_null=True))) is not None:
            return entry | {"from_keys": list(starts[place:]), "up_to_key": found}
    return entry


def are_remembered(entry: Mapping[str, Any], columns: Sequence[SourceColumn], start: str | None) -> bool:
    """Tell whether the entry has the rows from that key up to the bookmark."""
    return start in entry.get("from_keys", ()) and _can_compare(entry, columns)


def _can_compare(entry: Mapping[str, Any], columns: Sequence[SourceColumn]) -> bool:
    return {column.name for column in columns}.issuperset(entry["of_columns"])


class SentRows:
    """Those of the rows within `where` that an earlier run has sent."""

    def __init__(self, entry: Mapping[str, Any], columns: Sequence[SourceColumn], where: RowRange) -> None:
        self._names = entry.get("of_columns", [])
        past = entry.get("past_key", "")
        parts = [past if not past or _can_compare(entry, columns) else None]
        if not where.without_low:
            parts.append(entry["up_to_key"] if are_remembered(entry, columns, where.low) else None)
        self.are_known = None not in parts
        data = b"".join(base64.b64decode(part or "") for part in parts)
        self._left = Counter(data[at : at + _HASH_BYTES] for at in range(0, len(data), _HASH_BYTES))

    def without_them(self, batch: ChangeBatch) -> ChangeBatch:
        """Leave each out as often as it was sent, since rows may be alike."""
        if not self._left:
            return batch
        unsent = []
        for row, found in enumerate(_hashes(batch.columns[name] for name in self._names)):
            if found not in self._left:
                unsent.append(row)
            elif self._left[found] == 1:
                del self._left[found]
            else:
                self._left[found] -= 1
        return batch.take(unsent)


def _hashes(columns: Iterable[pa.Array]) -> Iterator[bytes]:
    """Hash JSON values, which are the same whatever type a batch gives their column."""
    for row in zip(*map(json_values, columns), strict=True):
        yield hashlib.blake2b(dump_json(list(row)).encode(), digest_size=_HASH_BYTES).digest()
