"""Changes from a log as RECORD lines, spelt by the same conversion as a snapshot's rows."""

from collections.abc import Mapping

from tapgate.core.load import DELETED_AT
from tapgate.formats.arrow_records import json_values
from tapgate.schema.scalars import spelt_time
from tapgate.singer.messages import message_line
from tapgate.sources.database.engine import Change
from tapgate.sources.database.stream import Stream

_MOST_CHANGES = 2048
_MOST_BYTES = 8 * 2**20


class Changes:
    """Gathers them, as values are converted a column at a time."""

    def __init__(self, streams: Mapping[str, Stream], extracted_at: int) -> None:
        self._streams = streams
        self._time = spelt_time(extracted_at)
        self._held: dict[str, list[tuple[Change, int | None]]] = {}
        self._count = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._count >= _MOST_CHANGES or self._bytes >= _MOST_BYTES

    def add(self, change: Change, version: int | None) -> None:
        self._held.setdefault(change.stream, []).append((change, version))
        self._count += 1
        self._bytes += sum([len(value) for value in change.values.values() if isinstance(value, str | bytes)])

    def take(self) -> bytes:
        lines = []
        for id, held in self._held.items():
            for column in self._streams[id].columns:
                name = column.name
                if rows := [change.values for change, _ in held if name in change.values]:
                    for row, value in zip(rows, json_values(column.to_arrow([row[name] for row in rows])), strict=True):
                        row[name] = value
            for change, version in held:
                if change.deleted_at is not None:
                    change.values[DELETED_AT] = spelt_time(change.deleted_at)
                lines.append(
                    message_line("RECORD", stream=id, record=change.values, version=version, time_extracted=self._time)
                )
        self._held, self._count, self._bytes = {}, 0, 0
        return b"".join(lines)
