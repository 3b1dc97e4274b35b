"""What is stored with each part of an unfinished snapshot, so that a later run can read only the rest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tapgate.sources.database.base import Bound, Split

NOT_RESUMABLE = "{}"


class PartNote(msgspec.Struct, frozen=True, omit_defaults=True):
    place: tuple[int, ...]  # sorts a table's parts as their bounds do, which only the server can compare
    stamp: str  # of the table's columns and storage
    rows: int
    low: Bound | None = None
    high: Bound | None = None
    version: int | None = None
    proof: str | None = None  # by which the server can tell that these rows are unchanged
    position: dict[str, Any] | None = None  # in place of a proof: the log has all their changes from here on
    read_ahead: tuple[dict[str, Any], int] | None = None  # as in a bookmark, where a resumed run has read them

    @property
    def split(self) -> Split:
        return Split(self.low, self.high)

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class Stretch(NamedTuple):
    """Rows that no kept part has. The parts that are made of them get this place, and then a number."""

    split: Split
    place: tuple[int, ...]


def read_notes(texts: Iterable[str]) -> dict[str, PartNote]:
    """Give the notes by their text and in their order, without those of parts that cannot be kept."""
    notes = {}
    for text in texts:
        with suppress(msgspec.DecodeError):
            notes[text] = msgspec.json.decode(text, type=PartNote)
    return dict(sorted(notes.items(), key=lambda item: item[1].place))


def noted_position(texts: Iterable[str]) -> dict[str, Any] | None:
    """Give the position from which the log must be kept for an unfinished snapshot."""
    return next((note.position for note in read_notes(texts).values()), None)


def stretches_between(kept: Sequence[PartNote]) -> Iterator[Stretch]:
    # Lower than any earlier attempt's, so that the new parts sort straight after the one that they follow.
    attempt = min((number for note in kept for number in note.place), default=0) - 1
    low: Bound | None = None
    place: tuple[int, ...] = ()
    for note in kept:
        if note.low != low:
            yield Stretch(Split(low, note.low), (*place, attempt))
        low, place = note.high, note.place
    if low is not None or not kept:
        yield Stretch(Split(low, None), (*place, attempt))
