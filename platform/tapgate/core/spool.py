"""Arrow batches that are read again later: in memory up to a budget, then on disk."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa

from tapgate.core.errors import TapgateError
from tapgate.core.temporary import discard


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

    def add(self, batch: pa.RecordBatch) -> int:
        """Keep a batch, and return its place."""
        self._room -= batch.get_total_buffer_size()
        self._batches.append(batch if self._room >= 0 else self._spill(batch))
        return len(self._batches) - 1

    def __getitem__(self, place: int) -> pa.RecordBatch:
        batch = self._batches[place]
        if not isinstance(batch, _SpooledBatch):
            return batch
        assert self._file
        data = os.pread(self._file.fileno(), batch.size, batch.offset)
        return pa.ipc.read_record_batch(pa.py_buffer(data), batch.schema)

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
