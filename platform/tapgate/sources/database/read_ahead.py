"""Reading splits on several connections at once, and giving their rows in order."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.sources.database.base import SplitReader
from tapgate.sources.database.context import Events

Batches = Generator[pa.RecordBatch]
_HELD_BYTES = 16 * 2**20  # by each helper, which is more than a split should have
_STOP_SECONDS = 1


class Step(NamedTuple):
    """Something to send for a stream. Any connection may `read` its rows, ahead of its turn."""

    stream: str
    send: Callable[[Batches], Events]
    read: Callable[[SplitReader], Batches] | None = None


def in_order(
    steps: Iterator[Step], leader: SplitReader, helpers: Sequence[SplitReader]
) -> Generator[tuple[Step, Batches]]:
    """Give each step with its rows. The connections take turns, and the leader reads its own on this thread.

    So the leader is free for other queries between two steps. It also stands in for a helper that cannot begin, as
    for a limit on connections, or a lock that is queued behind the leader's own.
    """
    idle = deque([leader, *helpers])
    begun: deque[tuple[Step, _Prefetch | SplitReader | None]] = deque()
    try:
        while True:
            while idle and len(begun) <= 2 * len(helpers) and (step := next(steps, None)):
                if step.read is None:
                    begun.append((step, None))
                else:
                    reader = idle.popleft()
                    begun.append((step, reader if reader is leader else _Prefetch(reader, step.read)))
            if not begun:
                return
            step, reading = begun[0]
            with closing(_rows(step, reading, leader)) as batches:
                yield step, batches
            begun.popleft()
            if not isinstance(reading, _Prefetch):
                idle.extend([reading] if reading else [])
            elif reading.stop():
                idle.append(reading.helper)
    finally:
        idle.extend(reading.helper for _, reading in begun if isinstance(reading, _Prefetch) and reading.stop())
        for reader in idle:
            if reader is not leader:
                reader.close()


def _rows(step: Step, reading: "_Prefetch | SplitReader | None", leader: SplitReader) -> Batches:
    if isinstance(reading, _Prefetch):
        try:
            yield from reading.batches()
            return
        except SourceError:
            if reading.has_rows:
                raise
    if step.read:
        yield from step.read(leader)


class _Prefetch:
    """One split, read by a helper on a thread of its own. A helper that does not finish its split is closed."""

    def __init__(self, helper: SplitReader, read: Callable[[SplitReader], Batches]) -> None:
        self.helper = helper
        self.has_rows = False
        self._held: deque[pa.RecordBatch] = deque()
        self._changed = threading.Condition()
        self._is_stopped = self._has_ended = self._is_whole = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, args=[read], name="tapgate-snapshot", daemon=True)
        self._thread.start()

    def batches(self) -> Batches:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held or self._has_ended)
                if not self._held:
                    break
                batch = self._held.popleft()
                self._changed.notify_all()
            yield batch
        if self._error:
            raise self._error

    def stop(self) -> bool:
        """Tell whether the helper can read another split."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            if self._has_ended:
                return self._is_whole
        self.helper.interrupt()
        self._thread.join(_STOP_SECONDS)
        return False

    def _fill(self, read: Callable[[SplitReader], Batches]) -> None:
        try:
            with closing(read(self.helper)) as batches:
                for batch in batches:
                    with self._changed:
                        self._held.append(batch)
                        self.has_rows = True
                        self._changed.notify_all()
                        self._changed.wait_for(self._may_go_on)
                        if self._is_stopped:
                            break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended, self._is_whole = True, not (self._error or self._is_stopped)
            self._changed.notify_all()
        if not self._is_whole:
            self.helper.close()

    def _may_go_on(self) -> bool:
        return self._is_stopped or sum(batch.get_total_buffer_size() for batch in self._held) < _HELD_BYTES
