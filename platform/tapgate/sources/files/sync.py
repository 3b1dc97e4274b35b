"""Writes the Singer messages for the files that are new or have changed."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import msgspec

from tapgate.formats.csv_cells import CellType
from tapgate.formats.json_lines import read_json_lines
from tapgate.formats.text import BadRow, Row, TextFile, UnreadableFile
from tapgate.model.errors import ConfigError
from tapgate.schema.values import dump_json, parse_json, printable
from tapgate.sources.files.config import FileStream
from tapgate.sources.files.reading import cell_types, format_of, open_csv
from tapgate.sources.files.snapshot import Mark, Snapshot, is_untouched, matching_files, take_snapshot

_SMALL_STATE = 64 * 1024

log = logging.getLogger(__name__)


class _Bookmark(msgspec.Struct):
    files: dict[str, Mark] = {}


class Output:
    """The tap's stdout, and the state that goes with what was written to it."""

    def __init__(self, out: IO[bytes], state: dict[str, Any]) -> None:
        self._out = out
        self._state = state
        self._state_size = self._written_since_state = 0

    def marks(self, stream: str, *, forget: bool) -> dict[str, Mark]:
        """The files read so far. Changes to it go out with the next state."""
        bookmarks = self._state.setdefault("bookmarks", {})
        try:
            bookmark = _Bookmark() if forget else msgspec.convert(bookmarks.get(stream) or {}, _Bookmark)
        except (msgspec.ValidationError, AttributeError) as error:
            raise ConfigError(
                f"The state's bookmarks.{stream} was not written by this tap ({error}). "
                "Reset the state to read every file again."
            ) from None
        bookmarks[stream] = {"files": bookmark.files}
        return bookmark.files

    def write(self, message: dict[str, Any]) -> None:
        self._written_since_state += self._out.write(f"{dump_json(message)}\n".encode())

    def write_state(self) -> None:
        self._written_since_state = 0
        self.write({"type": "STATE", "value": self._state})
        self._state_size, self._written_since_state = self._written_since_state, 0
        self._out.flush()

    def end_file(self) -> None:
        # The state names every file, so after each of very many small ones it would outweigh the records.
        if self._state_size <= max(_SMALL_STATE, self._written_since_state):
            self.write_state()


@dataclass(frozen=True)
class StreamSync:
    stream: FileStream
    schema: dict[str, Any]
    deselected: Collection[str]
    full_table: bool
    output: Output

    def run(self) -> list[str]:
        """Returns a message for each file that could not be read."""
        name = self.stream.name
        marks = self.output.marks(name, forget=self.full_table)
        schema = self._selected_schema()
        self.output.write({"type": "SCHEMA", "stream": name, "schema": schema, "key_properties": self.stream.keys})
        paths = matching_files(self.stream.path)
        if not paths:
            log.warning("Stream %s: no file matches %s. Check its `path`.", name, self.stream.path)
        unreadable = []
        for path in paths:
            earlier = marks.get(printable(path))
            if earlier and is_untouched(path, earlier):
                continue
            try:
                with take_snapshot(path, earlier) as snapshot:
                    is_same = earlier is not None and earlier.sha256 == snapshot.mark.sha256
                    if not is_same:
                        self._send_file(path, snapshot, earlier)
            except UnreadableFile as error:
                unreadable.append(f"{path} was not read: {error}.")
                continue
            marks[printable(path)] = snapshot.mark
            if not is_same:
                self.output.end_file()
        self.output.write_state()
        return unreadable

    @cached_property
    def _cell_types(self) -> dict[str, CellType | None]:
        return cell_types(self.schema)

    def _selected_schema(self) -> dict[str, Any]:
        schema = dict(self.schema)
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: field for name, field in properties.items() if name not in self.deselected}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = [name for name in required if name not in self.deselected]
        return schema

    def _send_file(self, path: str, snapshot: Snapshot, earlier: Mark | None) -> None:
        is_csv = format_of(self.stream, path) == "csv"
        text = TextFile.open(snapshot.data, self.stream.encoding)
        known_lines = text.lines_within(snapshot.known_bytes) if snapshot.known_bytes else 0
        rows = self._csv_rows(path, text) if is_csv else read_json_lines(text)
        if text.encoding == "cp1252" and self.stream.encoding is None:
            log.warning("%s is not UTF-8, and is read as Windows-1252. Set the stream's `encoding` to say so.", path)
        if earlier and earlier.size and not snapshot.known_bytes and not self.stream.keys:
            log.warning("%s was changed, so all its rows are sent again. Without `keys` they will repeat.", path)
        sent = 0
        for row in rows:
            if row.last_line > known_lines:
                record = self._record(row) if isinstance(row, Row) else self._malformed(path, row)
                self.output.write({"type": "RECORD", "stream": self.stream.name, "record": record})
                sent += 1
        log.info("Rows read from %s%s: %d", path, f" after line {known_lines}" if known_lines else "", sent)

    def _csv_rows(self, path: str, text: TextFile) -> Iterable[Row | BadRow]:
        file = open_csv(self.stream, text, self._cell_types)
        if file is None:
            log.warning("%s is empty.", path)
            return ()
        if file.layout.header.line > 1 and self.stream.csv.header_line is None:
            log.warning(
                "%s: line %d is taken as the header, and the lines above it are skipped. "
                "Set the stream's `header_line` to say so.",
                path,
                file.layout.header.line,
            )
        wanted = {name: type_ for name, type_ in self._cell_types.items() if type_ and name not in self.deselected}
        return file.typed_rows(wanted)

    def _record(self, row: Row) -> Any:
        if not self.deselected:
            return row.record
        record = row.record if isinstance(row.record, dict) else parse_json(bytes(row.record).decode())
        return {name: value for name, value in record.items() if name not in self.deselected}

    def _malformed(self, path: str, row: BadRow) -> str:
        """A RECORD with text in place of an object is kept as a bad record of its stream."""
        text = "(the text is left out, as it may hold deselected fields)" if self.deselected else row.text
        return f"{printable(path)}:{row.line}: {row.cause}: {text}"
