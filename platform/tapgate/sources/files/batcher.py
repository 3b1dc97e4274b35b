"""Gathers the rows of a stream's files into large batches, in their order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tapgate.core.events import ARRIVAL, ChangeBatch, Event, Unreadable
from tapgate.formats.batches import BATCH_BYTES, MOST_NAMES
from tapgate.formats.tokens import ObjectSplitter

_EMPTY_CELL_BYTES = 4  # a field that a record lacks still takes room in its column
_MOST_BAD_ROWS = 50_000


class Columns(NamedTuple):
    rows: int
    arrays: dict[str, pa.Array]

    @property
    def types(self) -> list[tuple[str, pa.DataType]]:
        return [(name, array.type) for name, array in self.arrays.items()]


# Rows that follow one another: as columns, or each as a JSON object or a bad row.
Chunk = Columns | list[bytes | Unreadable]


class RowBatcher:
    """Holds either objects or columns of one set of types. A change between them ends a batch."""

    def __init__(self, stream: str, first_arrival: int) -> None:
        self.next_arrival = first_arrival
        self._stream = stream
        self._objects = ObjectSplitter()
        self._columns: list[Columns] = []
        self._arrivals: list[np.ndarray] = []
        self._bad_rows: list[Unreadable] = []
        self._bytes = 0

    def add(self, chunk: Chunk) -> Iterator[Event]:
        if isinstance(chunk, Columns):
            if self._objects.count or (self._columns and self._columns[0].types != chunk.types):
                yield from self.flush()
            self._add_columns(chunk)
        else:
            if self._columns:
                yield from self.flush()
            self._add_rows(chunk)
        if self._bytes >= BATCH_BYTES or len(self._bad_rows) >= _MOST_BAD_ROWS:
            yield from self.flush()
        if len(self._objects.names) > MOST_NAMES:
            yield from self.flush()
            self._objects = ObjectSplitter()

    def _add_columns(self, columns: Columns) -> None:
        self._columns.append(columns)
        self._arrivals.append(np.arange(self.next_arrival, self.next_arrival + columns.rows))
        self.next_arrival += columns.rows
        self._bytes += sum(array.nbytes for array in columns.arrays.values()) + 8 * columns.rows

    def _add_rows(self, rows: list[bytes | Unreadable]) -> None:
        objects, arrivals = [], []
        for arrival, row in enumerate(rows, self.next_arrival):
            if isinstance(row, Unreadable):
                self._bad_rows.append(replace(row, arrival=arrival))
                self._bytes += len(row.text)
            else:
                objects.append(row)
                arrivals.append(arrival)
        self.next_arrival += len(rows)
        self._objects.add(objects)
        self._arrivals.append(np.array(arrivals, np.int64))
        self._bytes += max(sum(map(len, objects)), _EMPTY_CELL_BYTES * len(self._objects.names) * len(objects))

    def flush(self) -> Iterator[Event]:
        yield from self._bad_rows
        if self._objects.count or self._columns:
            yield self._take_batch()
        self._arrivals, self._bad_rows, self._bytes = [], [], 0

    def _take_batch(self) -> ChangeBatch:
        arrivals = pa.array(np.concatenate(self._arrivals), pa.int64())
        if self._objects.count:
            return ChangeBatch(self._stream, len(arrivals), *self._objects.take().fields(), {ARRIVAL: arrivals})
        chunks, self._columns = self._columns, []
        columns = chunks[0].arrays
        if len(chunks) > 1:
            columns = {name: pa.concat_arrays([chunk.arrays[name] for chunk in chunks]) for name in columns}
        return ChangeBatch(self._stream, len(arrivals), columns, meta={ARRIVAL: arrivals})
