"""The files of one table. They are copied on write: a file that holds a changed row is written anew, and no other."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import ChildLayout, layout_of
from tapgate.core.load import OUR_COLUMNS, SEQUENCE, VERSION, Rows
from tapgate.core.spool import Spool
from tapgate.core.stored import Table
from tapgate.destinations.files.encodings import read_file
from tapgate.destinations.files.folder import Folder
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, as_mask, conform, patched

FILE, POSITION, IS_GONE = "_tapgate_file", "_tapgate_row", "_tapgate_is_gone"
PLACE = f"{FILE}, {POSITION}"

_FILE_BYTES = 128 * 2**20  # as Arrow. It bounds the cost of changing one row
_EDITS_IN_MEMORY = 16 * 2**20  # bytes
_SMALL_FILE_BYTES = 4 * 2**20  # on disk
_MOST_SMALL_FILES = 10
_LONGEST_BOUND = 100  # characters


class Edits:
    """Some stored rows by file. `rows` are ordered by `PLACE`, and may have `IS_GONE` and new values for columns."""

    def __init__(self, rows: Rows) -> None:
        self._spool = Spool(_EDITS_IN_MEMORY)
        self._places: dict[int, list[int]] = defaultdict(list)
        for batch in filter(len, rows.batches()):
            numbers, starts, counts = np.unique(batch[FILE].to_numpy(), return_index=True, return_counts=True)
            for number, start, count in zip(numbers.tolist(), starts, counts, strict=True):
                self._places[number].append(self._spool.add(batch.take(np.arange(start, start + count))))

    def __bool__(self) -> bool:
        return bool(self._places)

    def __iter__(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        for number, places in self._places.items():
            yield number, pa.concat_batches([self._spool[place] for place in places])


class DataFiles:
    """The manifest keeps each file's bounds in one column, so that most files need not be opened to find a row."""

    def __init__(self, folder: Folder, name: str, columns: Sequence[t.Field], bounded: str | None) -> None:
        self.name = name
        self.fields = (*columns, *OUR_COLUMNS)
        self.entry = folder.manifest.tables[name]
        self.required: Collection[t.FieldPath] = ()
        self._folder = folder
        self._schema = arrow_schema(self.fields)
        can_be_bounded = {field.name for field in self.fields if isinstance(field.type, t.Integer | t.Text)}
        self._bounded = bounded if bounded in can_be_bounded else None
        self._sizes: dict[int, int] = {}  # the rows of each file that has been indexed

    @staticmethod
    def of(folder: Folder, table: Table, child: ChildLayout | None = None) -> "DataFiles":
        if child:
            return DataFiles(folder, child.name, child.columns, SEQUENCE)
        return DataFiles(folder, table.name, layout_of(table).columns, next(iter(table.key_columns), None))

    def numbers(self) -> list[int]:
        return list(self.entry.numbers())

    def that_may_hold(self, wanted: Rows) -> list[int]:
        """List the files but those whose bounds hold no value that `wanted` has in the bounded column."""
        ruled_out = dict(self.entry.bounds) if self._bounded else {}
        for batch in wanted.batches() if ruled_out else ():
            values = batch[self._bounded].drop_null().sort()
            if not len(values):
                continue
            first, last = values[0].as_py(), values[-1].as_py()
            for number, (low, high) in list(ruled_out.items()):
                if low <= last and first <= high:
                    nearest = values[bisect_left(values, low, key=lambda value: value.as_py())]
                    if nearest.as_py() <= high:
                        del ruled_out[number]
        return [number for number in self.numbers() if number not in ruled_out]

    def index(self, numbers: Iterable[int], columns: Collection[str]) -> Rows:
        """Read those columns of those files, with each row's `PLACE`."""
        schema = arrow_schema(field for field in self.fields if field.name in columns)

        def batches() -> Iterator[pa.RecordBatch]:
            for number in numbers:
                size = 0
                for batch in read_file(self._folder.file(self.name, number), schema):
                    batch = batch.append_column(FILE, pa.repeat(number, len(batch)))
                    yield batch.append_column(POSITION, pa.arange(size, size + len(batch)))
                    size += len(batch)
                self._sizes[number] = size

        return Rows.spooled(batches(), pa.schema([*schema, (FILE, pa.int64()), (POSITION, pa.int64())]))

    def rows_at(self, places: Edits) -> Iterator[pa.RecordBatch]:
        for number, edits in places:
            yield from (batch.take(rows) for batch, rows, _ in self._with_edits(number, edits) if len(rows))

    def edit(self, edits: Edits, added: Iterable[pa.RecordBatch] = ()) -> None:
        """Write anew the files that the edits touch, which were indexed. Small ones become one, with the added rows."""
        self.add(chain((batch for number, its in edits for batch in self._taken_out(number, its)), added))

    def join_newest(self) -> None:
        """Make one file of the small ones at the end, once there are many."""

        def is_small(number: int) -> bool:
            return self._folder.file(self.name, number).stat().st_size < _SMALL_FILE_BYTES

        def taken_out(number: int) -> Iterator[pa.RecordBatch]:
            size = 0
            for batch in read_file(self._folder.file(self.name, number), self._schema):
                size += len(batch)
                yield batch
            self._folder.remove_file(self.name, number, size)

        newest = list(takewhile(is_small, reversed(self.numbers())))
        if len(newest) >= _MOST_SMALL_FILES:
            self.add(chain.from_iterable(map(taken_out, reversed(newest))))

    def add(self, batches: Iterable[pa.RecordBatch], even_if_empty: bool = False) -> None:
        rest = (conform(batch, self._schema) for batch in batches if len(batch))
        for first in rest:
            self._add_file(chain([first], rest))
            even_if_empty = False
        if even_if_empty:
            self._add_file(iter(()))

    def _add_file(self, batches: Iterator[pa.RecordBatch]) -> None:
        """Write batches until the file is full."""
        ends: list[int | str] = []

        def noted() -> Iterator[pa.RecordBatch]:
            size = 0
            for batch in batches:
                self._note_versions(batch[VERSION])
                if self._bounded:
                    ends.extend(end for end in pc.min_max(batch[self._bounded]).as_py().values() if end is not None)
                yield batch
                size += batch.nbytes
                if size >= _FILE_BYTES:
                    return

        self._folder.add_file(self.name, self.fields, noted(), self.required)
        if ends and max(len(str(min(ends))), len(str(max(ends)))) <= _LONGEST_BOUND:
            self.entry.bounds[self.entry.last_file] = min(ends), max(ends)

    def _note_versions(self, versions: pa.Array) -> None:
        entry, least = self.entry, None if versions.null_count else pc.min(versions).as_py()
        if not entry.rows:
            entry.has_versions, entry.least_version = False, least
        entry.has_versions |= versions.null_count < len(versions)
        if entry.least_version is not None:
            entry.least_version = None if least is None else min(least, entry.least_version)

    def _taken_out(self, number: int, edits: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Take a file off the manifest, and yield the rows that it keeps, as edited."""
        self._folder.remove_file(self.name, number, self._sizes[number])
        if edits[IS_GONE].true_count == self._sizes[number]:
            return
        for batch, rows, its_edits in self._with_edits(number, edits):
            is_edited, stays = np.zeros(len(batch), bool), np.ones(len(batch), bool)
            is_edited[rows], stays[rows] = True, ~as_mask(its_edits[IS_GONE])
            for name in set(its_edits.schema.names) & set(batch.schema.names):
                values = its_edits[name].cast(batch[name].type)
                column = patched(batch[name], is_edited, values, np.arange(len(rows)))
                batch = batch.set_column(batch.schema.names.index(name), name, column)
            yield batch if stays.all() else batch.filter(stays)

    def _with_edits(
        self, number: int, edits: pa.RecordBatch
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray, pa.RecordBatch]]:
        """Yield a file's batches, each with the places of its edited rows and their edits."""
        positions, start = edits[POSITION].to_numpy(), 0
        for batch in read_file(self._folder.file(self.name, number), self._schema):
            first, last = np.searchsorted(positions, [start, start + len(batch)])
            yield batch, positions[first:last] - start, edits[first:last]
            start += len(batch)
