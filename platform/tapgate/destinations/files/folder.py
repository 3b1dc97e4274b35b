"""A dataset's folder, and the steps that change it whole or not at all.

New files are written as drafts. A journal then lists them with the files that they replace, they move into their
tables' folders, and the manifest is swapped: that is the commit. Last, what the journal lists and the manifest does not
is removed. Whoever next takes the lock does that step for a process that was killed, and no other file is ever removed.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import pyarrow as pa
from filelock import FileLock, Timeout

from tapgate.core.errors import ConfigError, DestinationBusyError, DestinationError
from tapgate.core.load import Rows
from tapgate.core.stored import FORMAT_VERSION, SourceFacts, Table
from tapgate.destinations.base import check_format
from tapgate.destinations.files.encodings import FORMATS, read_file, unreadable, write_file
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema
from tapgate.schema.names import OUR_PREFIX

FileId = tuple[str, int]  # table and number


# A dataset's `_tapgate/manifest.json`. Every later release must read it, so field names never change.


class TableFiles(msgspec.Struct):
    """Files are listed as ranges of their numbers, which keeps the manifest short."""

    source: str | None = None  # None for Tapgate's own tables
    stream: str | None = None
    files: list[tuple[int, int]] = []  # first and last
    last_file: int = 0  # no number is given twice
    rows: int = 0
    bounds: dict[int, tuple[int | str, int | str]] = {}  # by file, its least and greatest value in one column
    change_log: bool = False  # only until its next commit; see old_logs.py
    relaxed: list[tuple[str, ...]] = []  # required fields that have held null
    has_versions: bool = False
    least_version: int | None = None  # an activation of this version, or of a lower one, would change no row

    def numbers(self) -> Iterator[int]:
        return (number for first, last in self.files for number in range(first, last + 1))

    def add_file(self) -> int:
        self.last_file = first = self.last_file + 1
        if self.files and self.files[-1][1] == first - 1:
            first = self.files.pop()[0]
        self.files.append((first, self.last_file))
        return self.last_file

    def remove_file(self, number: int) -> None:
        around = (((first, min(last, number - 1)), (max(first, number + 1), last)) for first, last in self.files)
        self.files = [(first, last) for pair in around for first, last in pair if first <= last]
        self.bounds.pop(number, None)


class SourceEntry(msgspec.Struct):
    revision: int = 0
    state: str | None = None  # JSON, as text so that no reader rounds it
    next_sequence: int = 1
    facts: SourceFacts = SourceFacts()
    definitions: dict[str, Table] = {}  # by stream


class _Versioned(msgspec.Struct):
    format_version: int


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    format: str
    tables: dict[str, TableFiles] = {}
    sources: dict[str, SourceEntry] = {}


def parse_manifest(text: bytes, dataset: str) -> Manifest:
    """Parse it or raise `msgspec.DecodeError`. The version is read first, as a later one may have another shape."""
    check_format(msgspec.json.decode(text, type=_Versioned).format_version, dataset)
    return msgspec.json.decode(text, type=Manifest)


# A dataset's folder, and the steps that change it whole or not at all.


class Folder:
    """Used only under its lock."""

    def __init__(self, path: Path, format: str | None) -> None:
        self.path = path
        self._own = path / OUR_PREFIX
        self._manifest_file = self._own / "manifest.json"
        self._pending = self._own / "pending"
        self._journal = self._pending / "journal.json"
        self._format = format
        self._drafts: dict[FileId, Path] = {}
        self._replaced: list[FileId] = []
        self.manifest = self._stored_manifest()

    def has(self, table: str) -> bool:
        """Tell whether the table is there. An empty folder is no table."""
        try:
            with os.scandir(self.path / table) as found:
                return any(not entry.name.startswith(".") for entry in found)
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            return True

    def tables(self) -> list[str]:
        """List the tables, also those that others made."""
        names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        return [name for name in names if not name.startswith(OUR_PREFIX) and self.has(name)]

    def is_drafted(self, table: str) -> bool:
        return any(name == table for name, _ in self._drafts)

    def file(self, table: str, number: int) -> Path:
        return self._drafts.get((table, number)) or self._place(table, number)

    def rows(self, table: str, fields: Sequence[t.Field]) -> Rows:
        entry, schema = self.manifest.tables.get(table, TableFiles()), arrow_schema(fields)
        paths = [self.file(table, number) for number in entry.numbers()]
        if missing := next((path for path in paths if not path.exists()), None):
            raise unreadable(missing, "it is missing")
        expected = entry.rows

        def batches() -> Iterator[pa.RecordBatch]:
            found = 0
            for batch in (batch for path in paths for batch in read_file(path, schema)):
                found += len(batch)
                yield batch
            if found != expected:
                raise unreadable(self.path / table, f"its files hold {found:,} rows, not {expected:,}")

        return Rows(schema, expected, batches)

    def add_file(
        self,
        table: str,
        fields: Sequence[t.Field],
        batches: Iterable[pa.RecordBatch],
        required: Collection[t.FieldPath] = (),
    ) -> None:
        entry = self.manifest.tables.setdefault(table, TableFiles())

        def counted() -> Iterator[pa.RecordBatch]:
            for batch in batches:
                entry.rows += len(batch)
                yield batch

        number = entry.add_file()
        self._pending.mkdir(exist_ok=True)
        draft = self._pending / f"{len(self._drafts)}{self._place(table, number).suffix}"
        write_file(draft, table, fields, counted(), required)
        self._drafts[table, number] = draft

    def remove_file(self, table: str, number: int, rows: int) -> None:
        """Take a file off the manifest. It can be read until the commit."""
        entry = self.manifest.tables[table]
        entry.remove_file(number)
        entry.rows -= rows
        self._replaced.append((table, number))

    def empty(self, table: str) -> None:
        entry = self.manifest.tables[table]
        self._replaced += ((table, number) for number in entry.numbers())
        entry.files, entry.rows, entry.bounds, entry.change_log = [], 0, {}, False

    def commit(self) -> None:
        self._pending.mkdir(exist_ok=True)
        _replace_text(self._journal, msgspec.json.encode([*self._drafts, *self._replaced]))
        _sync(self._own)
        self.place_drafts()
        self.swap_manifest()

    def place_drafts(self) -> None:
        drafts = {id: draft for id, draft in self._drafts.items() if _lists(self.manifest, id)}
        for draft in drafts.values():
            _sync(draft)
        for id, draft in drafts.items():
            self._place(*id).parent.mkdir(exist_ok=True)
            draft.replace(self._place(*id))
        for folder in {self.path, *(self.path / table for table, _ in drafts)}:
            _sync(folder)

    def swap_manifest(self) -> None:
        self.manifest.format_version = FORMAT_VERSION
        _replace_text(self._manifest_file, msgspec.json.encode(self.manifest))

    def sweep(self) -> None:
        if not self._pending.exists():
            return
        if self._journal.exists():
            _sync(self._own)  # the manifest must outlast a power cut before what it replaced goes
            stored = self._stored_manifest()
            listed = msgspec.json.decode(self._journal.read_bytes(), type=list[FileId])
            for table, number in (id for id in listed if not _lists(stored, id)):
                for format in FORMATS:  # a first commit that was killed has left no word of its format
                    self._place(table, number).with_suffix(f".{format}").unlink(missing_ok=True)
            for folder in {self.path / table for table, _ in listed}:
                with suppress(OSError):
                    _sync(folder)
                    folder.rmdir()
        shutil.rmtree(self._pending)

    def _place(self, table: str, number: int) -> Path:
        # Ours are read by column at every commit, which Avro cannot do.
        format = "parquet" if table.startswith(OUR_PREFIX) else self.manifest.format
        return self.path / table / f"{number:010d}.{format}"

    def _stored_manifest(self) -> Manifest:
        try:
            manifest = parse_manifest(self._manifest_file.read_bytes(), self.path.name)
        except FileNotFoundError:
            return Manifest(format=self._format or FORMATS[0])
        except msgspec.DecodeError as error:
            raise DestinationError(
                f"{self._manifest_file} is damaged: {error}. Restore it from a backup, or load another dataset."
            ) from None
        if self._format not in (None, manifest.format):
            raise ConfigError(
                f"{self.path} holds {manifest.format} files, and a dataset has one format. "
                f"Set `format: {manifest.format}`, or load {self._format} into another dataset."
            )
        return manifest


@contextmanager
def locked(path: Path, format: str | None, write: bool, wait_seconds: float | None) -> Iterator[Folder]:
    """Lock and open a dataset, by default in its own format. Reading makes no folder."""
    own = path / OUR_PREFIX
    try:
        if write and not own.exists():
            own.mkdir(parents=True, exist_ok=True)
            _sync(path.parent)
        with ExitStack() as stack:
            may_write = write or os.access(own, os.W_OK)
            if may_write:
                stack.enter_context(
                    FileLock(own / "lock").acquire(timeout=-1 if wait_seconds is None else wait_seconds)
                )
            folder = Folder(path, format)
            if may_write:
                folder.sweep()
                stack.callback(folder.sweep)
            yield folder
    except Timeout:
        raise DestinationBusyError(f"Another run is using {path}. Try again when it has committed.") from None
    except OSError as error:
        raise DestinationError(
            f"Cannot {'write' if write else 'read'} {error.filename or path}: {error.strerror or error}. Check the "
            "folder's permissions and the disk's room, and run again. A folder beside the project is file://./NAME."
        ) from None


def _lists(manifest: Manifest, id: FileId) -> bool:
    table, number = id
    return table in manifest.tables and any(first <= number <= last for first, last in manifest.tables[table].files)


def _replace_text(path: Path, text: bytes) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(text)
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
