"""One whole table in a snapshot: read in splits, and sent in parts that outlast the run.

A part of an earlier run is kept where the log can bring its rows up to date, or else where they are unchanged.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from tapgate.core.events import SnapshotEnd, SnapshotPart, SnapshotStart
from tapgate.core.settings import CheckpointSettings
from tapgate.schema.values import dump_json
from tapgate.sources.base import CheckpointClock
from tapgate.sources.database.base import Bound, FollowedStream, LogPosition, Split, SplitReader, TableSize
from tapgate.sources.database.context import Events, ReadContext
from tapgate.sources.database.part_notes import NOT_RESUMABLE, PartNote, Stretch, read_notes, stretches_between
from tapgate.sources.database.read_ahead import Batches, Step
from tapgate.sources.database.stream import TableStream

_SPLIT_ROWS = 50_000
_SPLIT_BYTES = 12 * 2**20
_FEW_ROWS = 1_000  # a sum of fewer might give a masked value away


def split_rows(size: TableSize, every: CheckpointSettings) -> int:
    """Give the rows of a split. A part ends with one, so it is small beside a checkpoint."""
    rows = min(_SPLIT_ROWS, max(every.rows // 10, min(every.rows, 500)))
    return max(min(rows, _SPLIT_BYTES * size.rows // size.bytes), 1) if size.rows and size.bytes else rows


class Pace:
    """Counts the rows of all tables, as the run does to find when to commit."""

    def __init__(self, every: CheckpointSettings, expected_rows: int) -> None:
        self.rows = 0
        self._every, self._expected_rows = every, expected_rows
        self._clock, self._began = CheckpointClock(every), time.monotonic()

    def is_due(self) -> bool:
        return self._clock.is_due(self.rows)

    @property
    def is_worth_resuming(self) -> bool:
        is_large = max(self.rows, self._expected_rows) >= self._every.rows
        return is_large or time.monotonic() - self._began >= self._every.seconds


class TableCopy:
    def __init__(
        self,
        run: ReadContext,
        stream: TableStream,
        size: TableSize,
        pace: Pace,
        position: LogPosition,
        notes: Sequence[str],
    ) -> None:
        """`position` is the snapshot's place in the log, for a log-based stream. `notes` are an earlier run's."""
        self._run, self._stream, self._size, self._pace = run, stream, size, pace
        self._leader = run.session.splits
        keys = [column for column in stream.table.columns if column.name in stream.table.keys]
        self._hides_keys = any(stream.hides(column) or column not in stream.columns for column in keys)
        # Changes that come twice must leave no trace, and no row may have moved from a kept part to a new one.
        is_keyed = bool(keys) and set(stream.table.keys) <= set(stream.keys) and not self._hides_keys
        self._replays = stream.id in run.logged and is_keyed and stream.settings.write != "append"
        self._kept = {text: note for text, note in read_notes(notes).items() if self._is_kept(note)}
        first = next(iter(self._kept.values()), None)
        self.version = first.version if first else run.new_version(stream)
        self.position = first.position if first and first.position else position
        self._read_ahead = (dict(position), run.time) if first and first.position else None
        self._low: Bound | None = None  # of the part that is being sent
        self._rows = self._parts = self._sent = 0

    @property
    def read_ahead(self) -> list[Any]:
        """Give the bookmark's entry. With any, the table is right only once the log has been read from `position`."""
        pairs = filter(None, [*(note.read_ahead for note in self._kept.values()), self._read_ahead])
        return [[position, time] for time, position in sorted({time: at for at, time in pairs}.items())]

    def steps(self, send: Callable[[Batches], Events]) -> Iterator[Step]:
        """Find each split only when a connection is free for it."""
        id, table = self._stream.id, self._stream.table
        rows = split_rows(self._size, self._run.request.settings.checkpoint)
        yield Step(id, self._start)
        for stretch in stretches_between(list(self._kept.values())):
            rest, is_last = stretch.split, False
            while not is_last and id not in self._run.failed:
                high = self._leader.bound_after(table, self._size, rest, rows, by_key=self._replays)
                is_last = high is None or high in rest
                split = rest if is_last else Split(rest.low, high)
                yield Step(id, partial(self._send, send, stretch, split), partial(self._read, split))
                rest = Split(high, rest.high)
        yield Step(id, self._end)

    def _read(self, split: Split, reader: SplitReader) -> Batches:
        return reader.rows(self._stream.table, self._stream.columns, split)

    def _start(self, _: Batches) -> Events:
        id, kept_rows = self._stream.id, sum(note.rows for note in self._kept.values())
        if self._kept:
            self._run.observer.info(f"{id}: its snapshot goes on, with {kept_rows:,} rows from an earlier run.")
            self._run.observer.expect({id: max(self._size.rows - kept_rows, 0)})
        if self._replays:
            self._run.unfinished[id] = self.position
        yield self._stream.schema()
        table = self._stream.table
        yield SnapshotStart(id, tuple(self._kept), unique=() if table.has_children else table.keys)

    def _send(self, send: Callable[[Batches], Events], stretch: Stretch, split: Split, batches: Batches) -> Events:
        if split.low == stretch.split.low:
            self._low = split.low
        yield from send(self._counted(batches))
        is_due, is_last = self._pace.is_due(), split.high == stretch.split.high
        shows_hidden_key = self._hides_keys and any(isinstance(bound, tuple) for bound in (self._low, split.high))
        if is_last or (is_due and not shows_hidden_key):
            is_noted = self._pace.is_worth_resuming and not shows_hidden_key
            note = self._note(stretch, Split(self._low, split.high)) if is_noted else None
            yield SnapshotPart(self._stream.id, note.text if note else NOT_RESUMABLE)
            self._low, self._rows, self._parts = split.high, 0, self._parts + 1
            if is_due and split.high is not None:
                yield self._run.checkpoint()

    def _counted(self, batches: Batches) -> Batches:
        for batch in batches:
            self._rows += len(batch)
            self._sent += len(batch)
            yield batch

    def _end(self, _: Batches) -> Events:
        self._run.observer.expect({self._stream.id: self._sent})
        yield SnapshotEnd(self._stream.id)

    def _note(self, stretch: Stretch, split: Split) -> PartNote | None:
        stream, position, proof = self._stream, None, None
        if self._replays:
            position = dict(self.position)
        elif self._size.is_divisible:
            proof = self._leader.proof(stream.table, stream.columns, split, self._may_sum)
        if not (position or proof):
            return None
        place = (*stretch.place, self._parts)
        return PartNote(
            place, self._stamp, self._rows, split.low, split.high, self.version, proof, position, self._read_ahead
        )

    @property
    def _may_sum(self) -> bool:
        return self._rows >= _FEW_ROWS or not any(map(self._stream.hides, self._stream.columns))

    def _is_kept(self, note: PartNote) -> bool:
        if note.stamp != self._stamp:
            return False
        if note.position:
            return self._run.log.reaches(note.position)
        table, columns = self._stream.table, self._stream.columns
        return self._size.is_divisible and self._leader.is_unchanged(
            table, columns, note.split, note.rows, note.proof or ""
        )

    @cached_property
    def _stamp(self) -> str:
        """Sum up all that can change the table's values without writing its rows, and what its splits go by."""
        stream = self._stream
        stamps = self._run.log.stamps(FollowedStream(stream.id, stream.table, stream.columns, stream.keys, None, False))
        facts = [stream.outline(), stamps, list(stream.table.keys), list(stream.keys), self._replays]
        return hashlib.sha256(dump_json(facts).encode()).hexdigest()[:16]
