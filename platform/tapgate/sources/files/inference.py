"""Infers a stream's schema from a sample. A field gets a type only if every sampled value has it without loss."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Any

from tapgate.formats.csv.columns import text_parts
from tapgate.formats.csv.file import CsvFile
from tapgate.formats.csv.layout import CsvOptions
from tapgate.formats.spellings import FieldNames
from tapgate.formats.text import BadRow, Row, RowColumns, TextFile, UnreadableFile
from tapgate.schema.values import is_unicode, parse_json
from tapgate.sources.files.config import FileFormat, FileStream
from tapgate.sources.files.kinds import Kinds, add_cells
from tapgate.sources.files.readers import format_of, json_rows, open_csv, open_typed, xml_rows
from tapgate.sources.files.snapshot import folder_cells, matching_files, open_whole, take_snapshot

SAMPLED_FILES = 10  # from each end of the list
SAMPLED_ROWS = 10_000
_SAMPLED_BYTES = 16 * 1024 * 1024

Warn = Callable[[str], None]


def infer_schema(stream: FileStream, warn: Warn) -> dict[str, Any]:
    paths = matching_files(stream.path, stream.folder)
    sample = _Sample(stream)
    for path in dict.fromkeys(paths[:SAMPLED_FILES] + paths[-SAMPLED_FILES:]):
        try:
            sample.add_file(path)
        except UnreadableFile as error:
            warn(f"{path} is left out of the schema: {error}.")
    sample.declare(_schemas(stream, sample.kinds, sample.has_csv, warn))
    fields = {name: types[0] if len(types) == 1 else {"anyOf": types} for name, types in sample.declared.items()}
    of_folders = infer_folder_columns(stream, paths)
    respelt = sample.names.respell(of_folders)
    for name, field in of_folders.items():
        fields.setdefault(respelt.get(name, name), field)
    return {"type": "object", "properties": {name: field for name, field in fields.items() if is_unicode(name)}}


def infer_columns(stream: FileStream, file: CsvFile, names: Collection[str], warn: Warn) -> dict[str, Any]:
    """Infer the schemas of some columns of one file."""
    kinds: dict[str, Kinds] = {}
    _add_csv(file, kinds)
    return _schemas(stream, {name: kinds[name] for name in names}, True, warn)


def infer_folder_columns(stream: FileStream, paths: Iterable[str]) -> dict[str, Any]:
    """Infer the schemas of the columns that folder names give. With a given `schema` they are text."""
    columns: dict[str, set[str]] = {}
    for path in paths:
        for name, cell in folder_cells(path).items():
            cells = columns.setdefault(name, set())
            if cell and stream.schema is None:
                cells.add(cell)
    kinds: dict[str, Kinds] = {}
    add_cells(kinds, columns, CsvOptions())
    # Only what is in its plain spelling, as there is no file to settle any other.
    for name, cells in columns.items():
        if not all(re.fullmatch(r"-?[0-9]+|[0-9]{4}-[0-9]{2}-[0-9]{2}|true|false", cell) for cell in cells):
            kinds[name] = Kinds()
    return {name: found.schema(has_csv=True) for name, found in kinds.items()}


def _schemas(stream: FileStream, kinds: dict[str, Kinds], has_csv: bool, warn: Warn) -> dict[str, Any]:
    for name, found in kinds.items():
        if found.why_text:
            warn(f"Stream {stream.name}: `{name}` is inferred as text, as {found.why_text}.")
    return {name: found.schema(has_csv=has_csv) for name, found in kinds.items()}


class _Sample:
    def __init__(self, stream: FileStream) -> None:
        self.names = FieldNames(stream.keys)
        self.kinds: dict[str, Kinds] = {}
        self.declared: dict[str, list[Any]] = {}
        self.has_csv = False
        self._stream = stream

    def add_file(self, path: str) -> None:
        format_ = format_of(self._stream, path)
        if format_ in ("avro", "parquet"):
            with open_whole(self._stream.folder / path) as data:
                self.declare(open_typed(format_, data).schema["properties"])
        else:
            self._add_text(path, format_)
            self.has_csv |= format_ == "csv"

    def declare(self, fields: dict[str, Any]) -> None:
        respelt = self.names.respell(fields)
        for name, field in fields.items():
            declared = self.declared.setdefault(respelt.get(name, name), [])
            if field not in declared:
                declared.append(field)

    def _add_text(self, path: str, format_: FileFormat) -> None:
        stream = self._stream
        with take_snapshot(stream.folder / path, most_bytes=_SAMPLED_BYTES) as snapshot:
            # A document that the sample cuts short is none the worse for it.
            sampling = suppress(UnreadableFile) if snapshot.mark.size >= _SAMPLED_BYTES else nullcontext()
            if format_ == "xml":
                with sampling:
                    self._add_records(xml_rows(stream, snapshot.data))
                return
            text = TextFile.open(snapshot.data, stream.encoding)
            if format_ != "json":
                text.check_lines()
            if format_ != "csv":
                with sampling:
                    self._add_records(json_rows(stream, format_, text))
            elif file := open_csv(stream, path, text, [*self.kinds, *self.declared]):
                self.names.respell(file.layout.names)
                _add_csv(file, self.kinds)

    def _add_records(self, rows: Iterable[Row | BadRow]) -> None:
        for raw in _sampled(rows):
            try:
                record = raw if isinstance(raw, dict) else parse_json(bytes(raw).decode())
            except RecursionError:
                continue
            respelt = self.names.respell(record)
            for name, value in record.items():
                known: str = respelt.get(name) or name
                if known not in self.kinds:
                    self.kinds[known] = Kinds()
                self.kinds[known].add_value(value)


def _add_csv(file: CsvFile, kinds: dict[str, Kinds]) -> None:
    columns: dict[str, set[str]] = {name: set() for name in file.layout.names[: file.layout.named_width]}
    for record in _sampled(file.text_rows()):
        for name, cell in record.items():
            columns.setdefault(name, set()).add(cell.strip())
    filled = {name: cells - {""} for name, cells in columns.items()}
    add_cells(kinds, filled, file.options, file.layout.dialect.delimiter)
    with_fractions = [name for name in columns if "number" in kinds[name].found and not kinds[name].is_text]
    for name, cells in _all_cells(file, with_fractions).items():
        kinds[name].look_for_twins(cells)


def _all_cells(file: CsvFile, names: Collection[str]) -> dict[str, set[str]]:
    """Give the distinct cells of some columns, past the sampled rows to the end of the sampled bytes."""
    cells: dict[str, set[str]] = {name: set() for name in names}
    if not names:
        return cells
    for part in text_parts(file):
        for name in names:
            if isinstance(part, Row):
                cells[name].add(part.record.get(name, ""))
            elif isinstance(part, RowColumns) and name in part.batch.schema.names:
                cells[name].update(part.batch[name].unique().to_pylist())
        if file.text.data.tell() > _SAMPLED_BYTES:
            break
    return cells


def _sampled(rows: Iterable[Row | BadRow]) -> Iterable[Any]:
    return (row.record for row in islice(rows, SAMPLED_ROWS) if isinstance(row, Row))
