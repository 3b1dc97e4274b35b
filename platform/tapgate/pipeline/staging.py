"""Holding batches until their commit: in memory up to a budget, then on disk."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TypeAlias

import pyarrow as pa

from tapgate.core.errors import TapgateError
from tapgate.core.load import Rows
from tapgate.core.temporary import discard
from tapgate.schema.arrow import conform

MEMORY_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Spilled:
    schema: pa.Schema
    offset: int
    size: int
    num_rows: int


StagedBatch: TypeAlias = pa.RecordBatch | Spilled


class Staging:
    """The file has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()  # a destination may read from its own threads

    def keep(self, batch: pa.RecordBatch) -> StagedBatch:
        size = batch.get_total_buffer_size()
        if self._in_memory + size <= MEMORY_BYTES:
            self._in_memory += size
            return batch
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="tapgate-")  # noqa: SIM115
            offset = self._file.seek(0, 2)
            size = self._file.write(batch.serialize())
            self._file.flush()
        except OSError as error:
            raise TapgateError(
                f"Rows could not be staged in {tempfile.gettempdir()}: {error.strerror}. Free some space there or "
                "point TMPDIR at a larger disk, and run again; the run resumes from its last commit."
            ) from None
        return Spilled(batch.schema, offset, size, batch.num_rows)

    def rows(self, staged_batches: Sequence[StagedBatch], schema: pa.Schema) -> Rows:
        def batches() -> Iterator[pa.RecordBatch]:
            return (conform(self._open(staged), schema) for staged in staged_batches)

        return Rows(schema, sum(staged.num_rows for staged in staged_batches), batches)

    def _open(self, staged: StagedBatch) -> pa.RecordBatch:
        if not isinstance(staged, Spilled):
            return staged
        assert self._file
        with self._file_lock:
            self._file.seek(staged.offset)
            return pa.ipc.read_record_batch(pa.py_buffer(self._file.read(staged.size)), staged.schema)

    def close(self) -> None:
        self._in_memory = 0
        file, self._file = self._file, None
        if file:
            discard(file)
