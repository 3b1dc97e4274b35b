"""The records of XML and JSON files under a read schema, each one converted or reported."""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from tapgate.contracts.rules import Rules
from tapgate.convert import schema_files
from tapgate.core.errors import ConfigError
from tapgate.formats.avro.resolution import Resolver, Unresolvable
from tapgate.formats.json_stream import read_json, read_json_lines
from tapgate.formats.text import BadRow, TextFile, UnreadableFile
from tapgate.formats.xml.parser import Element, first_element, line_of, local_name
from tapgate.formats.xml.records import BadXml, XmlRecords, path_of
from tapgate.schema.avro.from_avro import describe_avro
from tapgate.schema.avro.scalars import Converter, Misfit, Note
from tapgate.schema.avro.to_avro import described_schema
from tapgate.schema.description import Numbers, RecordShape, Shape
from tapgate.schema.values import is_deeper, parse_json

_MOST_LEVELS = 100
_STREAM_SETTING = re.compile(r"(?:,|\.) (?:or )?(?:[Ss]et )?the stream's `.*")  # advice that is for the files source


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
