"""XML and JSON files to Avro records."""

import os
import secrets
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fastavro.write import Writer

from tapgate.convert.documents import Documents, Problem
from tapgate.convert.schema_files import StrPath
from tapgate.core.errors import ConfigError, SourceError
from tapgate.schema.avro.scalars import Note
from tapgate.schema.description import Numbers
from tapgate.schema.values import excerpt

_BLOCK_BYTES = 256 * 1024
_MOST_WARNINGS = 100
_CHANGES = {
    "float": "rounded to a 32-bit float, such as {}. Use `--numbers decimal` or `--numbers double`",
    "double": "rounded to a double, such as {}. Use `--numbers decimal` (in a JSON Schema, with both bounds)",
    "time": "cut to the precision of the Avro type, such as {}. A `string` in a read schema keeps every digit",
    "zone": "stored as a date without its zone, such as {}. A `string` in a read schema keeps it",
    "symbol": "replaced by the enum's default, such as {}",
    "left out": "left out, as no schema declares this field",
}
_READ_SCHEMA_CHANGES = _CHANGES | {
    kind: f"rounded to a {kind}, such as {{}}. Make it a decimal in the read schema" for kind in ("float", "double")
}


@dataclass(frozen=True)
class ConversionResult:
    records: int
    problems: tuple[Problem, ...]  # what is not in the file
    warnings: tuple[str, ...]  # values that changed on the way


class _ValueChanges:
    def __init__(self, has_read_schema: bool) -> None:
        self._wording = _READ_SCHEMA_CHANGES if has_read_schema else _CHANGES
        self._examples: dict[tuple[str, str], str] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

    def add(self, notes: list[Note]) -> None:
        for note in notes:
            key = ".".join(map(str, note.steps)), note.kind
            if key not in self._examples:
                key = key if len(self._examples) < _MOST_WARNINGS else ("other fields", note.kind)
                self._examples.setdefault(key, "" if note.kind == "left out" else excerpt(note.value))
            self.counts[key] += 1

    def lines(self) -> Iterator[str]:
        for (path, kind), count in self.counts.items():
            said = self._wording[kind].format(self._examples[path, kind])
            yield f"{path}: {count:,} value{'' if count == 1 else 's'} {said}."


def convert_files(
    files: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    schema: StrPath | None = None,
    read_schema: StrPath | None = None,
    root: str | None = None,
    record_path: str | None = None,
    numbers: Numbers = "float",
    validate: bool = True,
) -> ConversionResult:
    """Write every good record to the Avro file `out`. Check the result's `problems`: bad ones raise nothing.

    `out` appears whole or not at all, and is left as it was when there are problems and no records.
    """
    paths, target = _paths(files), Path(out)
    if target.resolve() in {Path(given).resolve() for given in (*paths, schema, read_schema) if given}:
        raise ConfigError(f"{target} is also read from. Write to another file.")
    if target.exists() and not target.is_file():
        raise ConfigError(f"{target} is not a regular file. Name the Avro file to write.")
    documents = _documents(paths, schema, read_schema, root, record_path, numbers, validate, for_writing=True)
    changes, records = _ValueChanges(read_schema is not None), 0
    problems: list[Problem] = []
    with _draft_of(target) as (draft, file):
        writer = Writer(file, documents.avro_schema, "deflate", _BLOCK_BYTES, compression_level=1)
        for path in paths:
            before = file.tell(), records, changes.counts.copy()
            for record in documents.read(path):
                if not isinstance(record, Problem):
                    writer.write(record)
                    records += 1
                    changes.add(documents.notes)
                    continue
                problems.append(record)
                if record.line is None:  # takes back what this file gave
                    writer.flush()
                    end, records, changes.counts = before
                    file.truncate(file.seek(end))
            writer.flush()
        if records or not problems:
            os.fsync(file.fileno())
            draft.replace(target.resolve())
    return ConversionResult(records, tuple(problems), tuple(changes.lines()))


def read_records(
    files: StrPath | Iterable[StrPath],
    *,
    schema: StrPath | None = None,
    read_schema: StrPath | None = None,
    root: str | None = None,
    record_path: str | None = None,
    numbers: Numbers = "float",
    validate: bool = True,
) -> Iterator[dict[str, Any]]:
    """Yield the records as plain Python values.

    The first bad one raises `TapgateError`; a changed value gives a warning.
    """
    paths = _paths(files)
    documents = _documents(paths, schema, read_schema, root, record_path, numbers, validate, for_writing=False)

    def records() -> Iterator[dict[str, Any]]:
        changes = _ValueChanges(read_schema is not None)
        try:
            for record in (record for path in paths for record in documents.read(path)):
                if isinstance(record, Problem):
                    raise SourceError(str(record))
                changes.add(documents.notes)
                yield record
        finally:
            for line in changes.lines():
                warnings.warn(line, stacklevel=2)

    return records()


def _paths(files: StrPath | Iterable[StrPath]) -> list[Path]:
    return [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]


def _documents(
    paths: list[Path],
    schema: StrPath | None,
    read_schema: StrPath | None,
    root: str | None,
    record_path: str | None,
    numbers: Numbers,
    validate: bool,
    for_writing: bool,
) -> Documents:
    source, target = (Path(file) if file else None for file in (schema, read_schema))
    return Documents(
        paths,
        source,
        target,
        root=root,
        record_path=record_path,
        numbers=numbers,
        validate=validate,
        for_writing=for_writing,
    )


@contextmanager
def _draft_of(target: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    draft = target.resolve().with_name(f".tapgate-{secrets.token_hex(6)}.part")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise ConfigError(f"{target} cannot be written: {error.strerror}. Choose another place.") from None
    try:
        with file:
            yield draft, file
    finally:
        draft.unlink(missing_ok=True)
