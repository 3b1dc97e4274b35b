"""Whether piped input holds all of a stream. A pipe does not carry the tap's exit code, so the messages must tell."""

from collections.abc import Iterable, Iterator
from typing import Any

from tapgate.core.events import ChangeBatch, Checkpoint, Complete, Event, StreamSchema
from tapgate.schema.values import parse_json
from tapgate.singer.bookmarks import is_underway
from tapgate.singer.messages import bookmarks_of


class Ending:
    def __init__(self, stored_state: str | None) -> None:
        self._stored_state = stored_state
        self._state: str | None = None
        self._is_closed = False  # by a STATE, after which nothing was begun
        self._declared: dict[str, int] = {}  # each stream's place among the SCHEMAs
        self._with_records: set[str] = set()
        self._activated: set[str] = set()  # after their last record
        self._awaited: set[str] = set()  # declared ahead, while an earlier stream was being sent

    def watching(self, events: Iterable[Event | None]) -> Iterator[Event | None]:
        for event in events:
            match event:
                case Checkpoint():
                    self._state, self._is_closed = event.state, True
                case Complete() if event.stream in self._with_records:
                    self._activated.add(event.stream)
                case ChangeBatch() if event.count:
                    self._is_closed = False
                    self._with_records.add(event.stream)
                    self._activated.discard(event.stream)
                    place = self._declared.setdefault(event.stream, len(self._declared))
                    self._awaited = set(list(self._declared)[place + 1 :])
                case StreamSchema() | Complete():
                    self._is_closed = False
                    self._declared.setdefault(event.stream, len(self._declared))
            yield event

    def doubt(self, stream: str) -> str | None:
        """Say why the tap may have died before it had sent all of the stream."""
        if stream in self._activated:
            return None
        if not self._is_closed:
            return "the input does not end with a STATE"
        state = parse_json(self._state or "null")
        is_reading = isinstance(state, dict) and state.get("currently_syncing")
        # Old taps of the Singer SDK leave their markers in the last state too.
        was_left = is_underway(_bookmark(parse_json(self._stored_state or "null"), stream))
        if is_reading or (is_underway(_bookmark(state, stream)) and not was_left):
            return "the last STATE says that the tap is still reading"
        if stream not in self._with_records and stream in self._awaited:
            return "the input ends in an earlier stream, with no record of this one"
        return None


def _bookmark(state: Any, stream: str) -> Any:
    return (bookmarks_of(state) or {}).get(stream)
