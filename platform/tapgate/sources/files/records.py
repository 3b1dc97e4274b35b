"""A stream's schema and its files' rows, with the fields that are added, respelt and left out."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.events import ARRIVAL, ChangeBatch, Event, StreamSchema, Unreadable
from tapgate.formats.batches import BATCH_BYTES, MOST_NAMES
from tapgate.formats.spellings import FieldNames
from tapgate.formats.text import BadRow, Part, Row, RowColumns
from tapgate.formats.tokens import ObjectSplitter
from tapgate.schema.arrow import Mask
from tapgate.schema.values import dump_json, is_deeper, parse_json, printable
from tapgate.singer.messages import SOURCE_FILE
from tapgate.sources.files.catalog import with_source_columns
from tapgate.sources.files.config import SOURCE_COLUMNS
from tapgate.sources.files.job import StreamJob

_CHUNK_BYTES = 64 * 1024
_DEEPEST = 800  # near Python's limit of recursion, a record that was parsed here may fail to be parsed again

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


_EMPTY_CELL_BYTES = 4  # a field that a record lacks still takes room in its column
_MOST_BAD_ROWS = 50_000


# Gathers the rows of a stream's files into large batches, in their order.


class Columns(NamedTuple):
    rows: int
    arrays: dict[str, pa.Array]

    @property
    def types(self) -> list[tuple[str, pa.DataType]]:
        return [(name, array.type) for name, array in self.arrays.items()]


# Rows that follow one another: as columns, or each as a JSON object or a bad row.
Chunk = Columns | list[bytes | Unreadable]


def only_rows(chunks: Iterable[Chunk], wanted: Mask) -> Iterator[Chunk]:
    """Keep the rows that are wanted, by their place among those of all the chunks."""
    start = 0
    for chunk in chunks:
        mask = wanted[start : start + (chunk.rows if isinstance(chunk, Columns) else len(chunk))]
        start += len(mask)
        if mask.all():
            yield chunk
        elif not isinstance(chunk, Columns):
            yield list(compress(chunk, mask))
        elif mask.any():
            yield Columns(int(mask.sum()), {name: array.filter(mask) for name, array in chunk.arrays.items()})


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


# A stream's schema and its files' rows, with the fields that are added, respelt and left out.


class RecordBuilder:
    def __init__(self, job: StreamJob, names: FieldNames) -> None:
        deselected = [path[0] for path in job.deselected if len(path) == 1]
        self.dropped = {*deselected, *names.respell(deselected).values()}
        # The run drops excluded fields itself, and must see them to notice when one is renamed.
        self._unsent = {name for name in self.dropped if (name,) not in job.excluded}
        self.rows_sent = self.bad_rows_sent = self.last_bad_line = 0
        self.unread = 0  # as in `Mark`, over all files
        self._names = names
        self._job = job
        self._name = job.stream.name
        self._added = [name for name in SOURCE_COLUMNS if job.stream.source_columns and name not in self.dropped]
        self.names_files = SOURCE_FILE in self._added  # until a file has that field itself

    def schema(self, schema: dict[str, Any]) -> StreamSchema:
        schema = dict(with_source_columns(self._job.stream, schema))
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: field for name, field in properties.items() if name not in self.dropped}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [name for name in required if name not in self.dropped]
        return StreamSchema(self._name, schema, tuple(dict.fromkeys(filter(None, self._job.stream.keys))))

    def chunks(self, path: str, of_folders: dict[str, Any], parts: Iterable[Part], known_lines: int) -> Iterator[Chunk]:
        """Yield the rows that end after `known_lines`. Each gets the fields `of_folders` that it lacks."""
        path, size = printable(path), 0
        rows: list[bytes | Unreadable] = []
        shared = {name: value for name, value in of_folders.items() if name not in self.dropped}
        for part in _after(parts, known_lines):
            if not isinstance(part, RowColumns):
                row = self._record(path, shared, part) if isinstance(part, Row) else self._malformed(path, part)
                rows.append(row)
                size += len(row) if isinstance(row, bytes) else len(row.text)
                self.rows_sent += 1
            if rows and (size >= _CHUNK_BYTES or isinstance(part, RowColumns)):
                yield rows
                rows, size = [], 0
            if isinstance(part, RowColumns):
                self.rows_sent += len(part.lines)
                yield self._columns(path, shared, part)
        if rows:
            yield rows

    def _record(self, path: str, shared: dict[str, Any], row: Row) -> bytes | Unreadable:
        """Put the added fields first, so that a file's own of those names keep their values."""
        record = row.record
        ours = {name: path if name == SOURCE_FILE else row.line for name in self._added} | shared
        if not isinstance(record, dict):
            text = bytes(record)
            if self._can_pass(text, ours):
                comma = b"" if text[1:].lstrip() == b"}" else b","
                return dump_json(ours).encode()[:-1] + comma + text[1:] if ours else text
            try:
                record = parse_json(text.decode())
            except RecursionError:
                return self._malformed(path, BadRow(row.line, row.last_line, "it is nested too deeply", text.decode()))
        if respelt := self._names.respell(record):
            record = {respelt.get(name, name): value for name, value in record.items()}
        self.names_files &= SOURCE_FILE not in record
        if self._unsent:
            record = {name: value for name, value in record.items() if name not in self._unsent}
        text = dump_json(ours | record).encode()
        if len(text) > 2 * _DEEPEST and text.count(b"[") + text.count(b"{") > _DEEPEST and is_deeper(record, _DEEPEST):
            return self._malformed(path, BadRow(row.line, row.last_line, "it is nested too deeply", text.decode()))
        return text

    def _can_pass(self, text: bytes, ours: dict[str, Any]) -> bool:
        """Tell whether a JSON record can go on as it was written."""
        try:
            names = _split_fields(text).keys()
        except (ValueError, RecursionError):
            return False
        return names.isdisjoint(self._unsent) and names.isdisjoint(ours) and not self._names.respell(names)

    def _columns(self, path: str, shared: dict[str, Any], rows: RowColumns) -> Columns:
        ours = {name: pa.repeat(path, len(rows.lines)) if name == SOURCE_FILE else rows.lines for name in self._added}
        ours |= {name: _repeated(value, len(rows.lines)) for name, value in shared.items()}
        respelt = self._names.respell(rows.batch.schema.names)
        theirs = zip([respelt.get(name, name) for name in rows.batch.schema.names], rows.batch.columns, strict=True)
        own = {name: column for name, column in theirs if name not in self._unsent}
        self.names_files &= SOURCE_FILE not in own
        return Columns(len(rows.lines), ours | own)

    def _malformed(self, path: str, row: BadRow) -> Unreadable:
        self.bad_rows_sent += 1
        self.last_bad_line = row.line
        self.unread += 1 + zlib.crc32(printable(row.text).encode()) % 2**16  # too short to give a hidden value away
        fault = f"{path}:{row.line}: {row.cause}"
        if self._job.hides_values:
            text = f"{fault}: (the text is left out, as it may hold hidden fields)"
        else:
            in_full = f"{fault} ({row.detail})" if row.detail else fault
            fault, text = in_full if self._job.in_process else fault, f"{in_full}: {row.text}"
        return Unreadable(printable(fault), printable(text), self._name, is_whole=True)


def _repeated(value: Any, count: int) -> pa.Array:
    if value is None or isinstance(value, str):
        return pa.repeat(pa.scalar(value, pa.string()), count)
    return pa.ExtensionArray.from_storage(pa.json_(), pa.repeat(dump_json(value), count))


def _after(parts: Iterable[Part], line: int) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, RowColumns):
            is_new = pc.greater(part.last_lines, line)
            if is_new.true_count:
                yield part.filter(is_new) if is_new.false_count else part
        elif part.last_line > line:
            yield part
