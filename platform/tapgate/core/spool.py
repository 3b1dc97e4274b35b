"""Arrow batches that are read again later: in memory while they fit a budget, else on disk."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import pyarrow as pa

from tapgate.core.errors import TapgateError


class _SpooledBatch(NamedTuple):
    schema: pa.Schema
    offset: int
    size: int


class Spool:
    """Its file has no name, so not even a kill leaves it behind. Any thread may read."""

    def __init__(self, memory_bytes: int) -> None:
        self._batches: list[pa.RecordBatch | _SpooledBatch] = []
        self._room = memory_bytes
        self._file: IO[bytes] | None = None
        self._map: mmap.mmap | None = None

    def add(self, batch: pa.RecordBatch) -> int:
        """Keep a batch, and return its place."""
        self._room -= batch.get_total_buffer_size()
        if self._room < 0 and self._file is None:
            # The earlier ones go too, as a load of this size needs the memory for its commit.
            self._batches = [self._spill(earlier) for earlier in self]
        self._batches.append(batch if self._room >= 0 else self._spill(batch))
        return len(self._batches) - 1

    def __getitem__(self, place: int) -> pa.RecordBatch:
        batch = self._batches[place]
        if not isinstance(batch, _SpooledBatch):
            return batch
        assert self._file
        # Mapped, so that only the columns that are used are read.
        if self._map is None or len(self._map) < batch.offset + batch.size:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_DONTNEED)  # the pages of earlier reads would stay in this process
        return pa.ipc.read_record_batch(pa.py_buffer(self._map).slice(batch.offset, batch.size), batch.schema)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return (self[place] for place in range(len(self._batches)))

    def _spill(self, batch: pa.RecordBatch) -> _SpooledBatch:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="tapgate-")  # noqa: SIM115
                weakref.finalize(self, discard, self._file)
            offset = self._file.tell()
            size = self._file.write(batch.serialize())
            self._file.flush()
        except OSError as error:
            raise TapgateError(
                f"Rows could not be staged in {tempfile.gettempdir()}: {error.strerror}. Free some space there or "
                "point TMPDIR at a larger disk, and run again; the run resumes from its last commit."
            ) from None
        return _SpooledBatch(batch.schema, offset, size)


# Nameless temporary files on a disk that may be full.


def discard(file: IO[bytes]) -> None:
    """`close` tries a failed write again, and its error would take the place of the one that was explained."""
    with suppress(OSError):
        file.close()


@contextmanager
def spooled_file(memory_bytes: int) -> Iterator[IO[bytes]]:
    file = tempfile.SpooledTemporaryFile(memory_bytes)  # noqa: SIM115
    try:
        yield file
    finally:
        discard(file)
