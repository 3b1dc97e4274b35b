"""What waits for a commit. Batches are held in memory up to a budget, then on disk."""

import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, TypeAlias

import pyarrow as pa

from tapgate.core.errors import TapgateError
from tapgate.core.load import Rows
from tapgate.core.report import SAMPLES, Breach, Sample
from tapgate.core.stored import Table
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


def add_samples(samples: dict[Breach, list[Sample]], later: dict[Breach, list[Sample]]) -> None:
    for breach, more in later.items():
        samples[breach] = [*samples.get(breach, ()), *more][:SAMPLES]


@dataclass
class Pending:
    table: Table | None = None  # None while nothing has been gathered
    rows: list[StagedBatch] = field(default_factory=list)
    bad_records: list[StagedBatch] = field(default_factory=list)
    read: int = 0
    kept_aside: int = 0
    trimmed: int = 0
    breaches: Counter[Breach] = field(default_factory=Counter)
    samples: dict[Breach, list[Sample]] = field(default_factory=dict)
    has_deletes: bool = False
    keyed_from: int | None = None

    def absorb(self, later: "Pending") -> None:
        self.table = later.table
        self.rows += later.rows
        self.bad_records += later.bad_records
        self.read += later.read
        self.kept_aside += later.kept_aside
        self.trimmed += later.trimmed
        self.breaches.update(later.breaches)
        add_samples(self.samples, later.samples)
        self.has_deletes |= later.has_deletes
        self.keyed_from = self.keyed_from or later.keyed_from
