"""XML and JSON files to Avro records."""

import gzip
import os
import re
import secrets
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from fastavro.write import Writer

from tapgate.contracts.rules import Rules
from tapgate.convert import schema_files
from tapgate.convert.schema_files import StrPath
from tapgate.core.errors import ConfigError, SourceError
from tapgate.formats.avro.resolution import Resolver, Unresolvable
from tapgate.formats.json_stream import read_json, read_json_lines
from tapgate.formats.text import BadRow, TextFile, UnreadableFile
from tapgate.formats.xml.parser import Element, first_element, line_of, local_name
from tapgate.formats.xml.records import BadXml, XmlRecords, path_of
from tapgate.schema.avro.from_avro import describe_avro
from tapgate.schema.avro.scalars import Converter, Misfit, Note
from tapgate.schema.avro.to_avro import described_schema
from tapgate.schema.description import Numbers, RecordShape, Shape
from tapgate.schema.values import excerpt, is_deeper, parse_json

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


_MOST_LEVELS = 100
_STREAM_SETTING = re.compile(r"(?:,|\.) (?:or )?(?:[Ss]et )?the stream's `.*")  # advice that is for the files source


# The records of XML and JSON files under a read schema, each one converted or reported.


@dataclass(frozen=True)
class Problem:
    """A record that is left out, or without a line a whole file."""

    file: Path
    line: int | None
    path: str | None
    cause: str

    def __str__(self) -> str:
        if self.line is None:
            return f"{self.file}{',' if self.cause.startswith('line ') else ':'} {self.cause}."
        return f"{self.file}, line {self.line}{f', {self.path}' if self.path else ''}: {self.cause}."


class Documents:
    """Refuses schemas that do not resolve, with `ConfigError`, before any record is read."""

    def __init__(
        self,
        files: Sequence[Path],
        schema: Path | None,
        read_schema: Path | None,
        *,
        root: str | None,
        record_path: str | None,
        numbers: Numbers,
        validate: bool,
        for_writing: bool,
    ) -> None:
        schema_files.check_numbers(numbers)
        if (blamed := schema or read_schema) is None:
            raise ConfigError("A schema is needed. Give `--schema` (an XSD or JSON Schema), `--read-schema` or both.")
        self._record_path = record_path
        self._xml: XmlRecords | None = None
        self._rules: Rules | None = None
        self._source: Shape | None = None
        self._converters: dict[bool, tuple[Converter, list[Note]]] = {}
        self.notes: list[Note] = []  # on the last record
        with schema_files.blaming(blamed):
            if schema is None:
                self._xml = XmlRecords(None, record_path, root=root, document_root=next(_roots(files), None))
            else:  # a read schema's own types decide, so `numbers` has nothing to say beside one
                self._describe(schema, files, root, "double" if read_schema else numbers, validate)
            self.avro_schema = schema_files.read_avro_schema(read_schema) if read_schema else self._generated()
            self._target = describe_avro(self.avro_schema, as_written=True)
            if not isinstance(self._target, RecordShape):
                raise ConfigError(f"{read_schema or schema} does not describe a record. Give one that declares fields.")
            # Without a schema of the documents, either kind may come.
            xml_choices = [self._xml is not None] if schema else [True, False]
            try:
                for is_xml in xml_choices:
                    resolver = Resolver(is_xml, for_writing, validate)
                    self._converters[is_xml] = resolver.resolve(self._source, self._target), resolver.notes
            except Unresolvable as error:
                raise ConfigError(
                    f"{read_schema or schema} cannot read {f'documents of {schema}' if schema else 'documents alone'}: "
                    f"{error}. Change the read schema there."
                ) from None

    def _generated(self) -> Any:
        assert self._source is not None
        return described_schema(self._source)

    def _describe(self, schema: Path, files: Sequence[Path], root: str | None, numbers: Numbers, check: bool) -> None:
        match schema_files.language_of(schema):
            case "avro":
                raise ConfigError(f"{schema} is an Avro schema. Give it as `--read-schema`.")
            case "json-schema":
                schema_files.refuse_xml_options(schema, root)
                node, self._source = schema_files.read_json_schema(schema, numbers, self._record_path, items=True)
                self._rules = Rules(node, cast=False) if check else None
            case "xsd":
                top, path = next(_roots(files), None), self._record_path
                self._xml = XmlRecords(
                    schema, path, numbers, root=root, document_root=top, validate=check, for_loading=False
                )
                self._source = self._xml.description

    def read(self, file: Path) -> Iterator[dict[str, Any] | Problem]:
        """Yield a file's records and problems.

        After a problem without a line, none of the file's records can be trusted.
        """
        try:
            with _opened(file) as data:
                head = data.read(4096)
                if len(head) < 4096 and not head.strip():
                    raise UnreadableFile("it is empty. Export it again, or leave it out")
                is_xml = schema_files.is_xml(head)
                if is_xml not in self._converters:
                    language, wanted = ("XML", "a JSON Schema") if is_xml else ("not XML", "an XSD")
                    raise UnreadableFile(f"it is {language}, and the schema is {wanted}. Give the schema made for it")
                yield from self._read_xml(file, data) if is_xml else self._read_json(file, data)
        except UnreadableFile as error:
            yield Problem(file, None, None, _STREAM_SETTING.sub("", str(error)))
        except (OSError, EOFError, zlib.error) as error:
            yield Problem(file, None, None, f"{getattr(error, 'strerror', None) or error}. Check the file")

    def _converted(self, value: Any, is_xml: bool) -> dict[str, Any]:
        convert, self.notes = self._converters[is_xml]
        self.notes.clear()
        try:
            return cast(dict[str, Any], convert(value))
        except RecursionError:
            raise Misfit("it is nested too deeply") from None

    def _read_xml(self, file: Path, data: IO[bytes]) -> Iterator[dict[str, Any] | Problem]:
        assert self._xml is not None
        for row in self._xml.read(data):
            if isinstance(row, BadXml):
                yield Problem(file, row.line, row.path, row.cause)
                continue
            try:
                yield self._converted(row.record, is_xml=True)
            except Misfit as error:
                yield Problem(file, *_xml_place(row.element, error.steps), error.cause)

    def _read_json(self, file: Path, data: IO[bytes]) -> Iterator[dict[str, Any] | Problem]:
        text = TextFile.open(data)
        by_line = bool({".jsonl", ".ndjson"} & {suffix.lower() for suffix in file.suffixes}) and not self._record_path
        rows = read_json_lines(text) if by_line else read_json(text, self._record_path)
        for row in rows:
            if isinstance(row, BadRow):
                yield Problem(file, row.line, None, f"{row.cause} ({row.detail})" if row.detail else row.cause)
                continue
            try:
                yield self._json_record(bytes(row.record).decode())
            except Misfit as error:
                path = "$" + "".join(f"[{step}]" if type(step) is int else f".{step}" for step in error.steps)
                yield Problem(file, row.line, path, error.cause)

    def _json_record(self, text: str) -> dict[str, Any]:
        try:
            value = parse_json(text)
            if text.count("{") + text.count("[") > _MOST_LEVELS and is_deeper(value, _MOST_LEVELS):
                raise RecursionError
            broken = self._rules.broken(value) if self._rules else []
        except RecursionError:
            raise Misfit(f"it nests deeper than the limit of {_MOST_LEVELS} levels") from None
        if broken:
            raise Misfit(broken[0].message, *broken[0].path)
        return self._converted(value, is_xml=False)


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    with file.open("rb") as data:
        if not data.seekable():
            raise UnreadableFile("it is a pipe, and is read more than once. Save it as a file")
        yield cast(IO[bytes], gzip.GzipFile(fileobj=data)) if data.peek(2).startswith(b"\x1f\x8b") else data


def _roots(files: Sequence[Path]) -> Iterator[str]:
    for file in files:
        with suppress(UnreadableFile, OSError, EOFError, zlib.error), _opened(file) as data:
            yield local_name(first_element(data).tag)


def _xml_place(element: Element, steps: Sequence[str | int]) -> tuple[int, str]:
    for index, step in enumerate(steps):
        if isinstance(step, str):
            position = next((following for following in steps[index + 1 : index + 2] if isinstance(following, int)), 0)
            if not (found := list(element.iterchildren(f"{{*}}{step}"))[position:]):
                if step in element.attrib:
                    last = f"/@{step}"
                elif step == "value":  # the element's own content
                    last = ""
                else:
                    last = f"/{step}"
                return line_of(element), path_of(element) + last
            element = found[0]
    return line_of(element), path_of(element)


# XML and JSON files to Avro records.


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
    numbers: Numbers = "double",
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
    numbers: Numbers = "double",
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
