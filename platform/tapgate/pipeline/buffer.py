"""Keeps a source reading while a commit is slow. Nothing in here has been acknowledged."""

import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from tapgate.core.bulk import Bulk

MEMORY_BYTES = 32 * 2**20
_SEGMENT_BYTES = 16 * 2**20  # a file goes as soon as it has been read, so the disk holds little more than the buffer
_STOP_SECONDS = 1

Block = bytes | Bulk


class _Spilled(NamedTuple):
    file: IO[bytes]
    offset: int
    size: int


class Buffer:
    """Between commits the source is read directly. Without `may_spill`, all of the buffer is memory."""

    def __init__(self, blocks: Iterable[Block], most_bytes: int, may_spill: bool) -> None:
        self._source = iter(blocks)
        self._most = most_bytes
        self._most_in_memory = MEMORY_BYTES if may_spill else most_bytes
        self._held: deque[tuple[Block | _Spilled, int]] = deque()
        self._bytes = 0
        self._segment: IO[bytes] | None = None
        self._changed = threading.Condition()
        self._is_wanted = self._is_filling = self._has_ended = False
        self._error: BaseException | None = None

    def __iter__(self) -> Iterator[Block]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._held or not self._is_filling)
                block = self._take() if self._held else None
            if block is None and self._error:
                raise self._error
            if block is None and (self._has_ended or (block := next(self._source, None)) is None):
                self._has_ended = True
                return
            yield block

    @contextmanager
    def filling(self) -> Iterator[None]:
        with self._changed:
            self._is_wanted = True
            if not (self._is_filling or self._has_ended):
                self._is_filling = True
                threading.Thread(target=self._fill, name="tapgate-buffer", daemon=True).start()
        try:
            yield
        finally:
            self._is_wanted = False

    def close(self) -> None:
        """A source that waits yields empty blocks, so that it is not in use when it is stopped."""
        with self._changed:
            self._is_wanted = False
            self._changed.wait_for(lambda: not self._is_filling, _STOP_SECONDS)
            for block, _ in self._held:
                if isinstance(block, _Spilled):
                    block.file.close()
            self._held.clear()

    def _fill(self) -> None:
        block: Block | None = b""
        while True:
            with self._changed:
                self._has_ended = block is None
                has_room = self._keep(block) if block else self._bytes < self._most
                self._is_filling = self._is_wanted and has_room and not self._has_ended
                self._changed.notify_all()
                if not self._is_filling:
                    return
            try:
                block = next(self._source, None)
            except BaseException as error:  # raised in its turn, after what came before it
                block, self._error = None, error

    def _keep(self, block: Block) -> bool:
        """Returns whether there is room for more."""
        size = len(block) if isinstance(block, bytes) else block.batch.nbytes
        self._bytes += size
        try:
            self._held.append((block if self._bytes <= self._most_in_memory + size else self._spill(block), size))
        except OSError:  # a full disk only makes the source wait
            self._held.append((block, size))
            return False
        return self._bytes < self._most

    def _spill(self, block: Block) -> _Spilled:
        if self._segment is None or self._segment.closed or self._segment.seek(0, 2) > _SEGMENT_BYTES:
            self._segment = tempfile.TemporaryFile(prefix="tapgate-", buffering=0)  # noqa: SIM115
        data, offset = pickle.dumps(block), self._segment.seek(0, 2)
        if self._segment.write(data) != len(data):
            raise OSError
        return _Spilled(self._segment, offset, len(data))

    def _take(self) -> Block:
        block, size = self._held.popleft()
        self._bytes -= size
        if not isinstance(block, _Spilled):
            return block
        block.file.seek(block.offset)
        read: Block = pickle.loads(block.file.read(block.size))
        if block.file.seek(0, 2) == block.offset + block.size:
            block.file.close()
        return read
