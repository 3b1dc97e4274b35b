"""Infers a stream's schema from a sample. A field gets a type only if every sampled value has it without loss."""

import logging
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from tapgate.formats.csv_cells import date_readings, is_iso_date, number_readings
from tapgate.formats.csv_file import CsvOptions
from tapgate.formats.json_lines import read_json_lines
from tapgate.formats.text import BadRow, Row, TextFile, UnreadableFile
from tapgate.schema.scalars import MISFIT, is_double, read_timestamp
from tapgate.schema.types import INT64_MAX, INT64_MIN
from tapgate.schema.values import Number, is_unicode, parse_json
from tapgate.sources.files.config import FileStream
from tapgate.sources.files.reading import format_of, open_csv
from tapgate.sources.files.snapshot import matching_files, take_snapshot

SAMPLED_FILES = 10  # from each end of the list
SAMPLED_ROWS = 10_000
_SAMPLED_BYTES = 16 * 1024 * 1024

# No exponent, as `1e5` may be a code, and no more digits than the column holds.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"(?=.{,16}$)-?(?:0|[1-9][0-9]*)\.[0-9]+")
_LARGEST_EXACT_IN_DOUBLE = 2**53
_TEXT_KINDS = {"string", "date", "date-time"}
_NUMBER_KINDS = {"integer", "long integer", "number", "long number"}

log = logging.getLogger(__name__)


def infer_schema(stream: FileStream) -> dict[str, Any]:
    paths = matching_files(stream.path)
    kinds: dict[str, set[str]] = {}
    has_csv = False
    for path in dict.fromkeys(paths[:SAMPLED_FILES] + paths[-SAMPLED_FILES:]):
        try:
            is_csv = format_of(stream, path) == "csv"
            with take_snapshot(path, most_bytes=_SAMPLED_BYTES) as snapshot:
                text = TextFile.open(snapshot.data, stream.encoding)
                (_sample_csv if is_csv else _sample_json_lines)(stream, text, kinds)
            has_csv |= is_csv
        except UnreadableFile as error:
            log.warning("%s is left out of the schema: %s.", path, error)
    properties = {name: _field_schema(found, has_csv) for name, found in kinds.items() if is_unicode(name)}
    return {"type": "object", "properties": properties}


def _sample_csv(stream: FileStream, text: TextFile, kinds: dict[str, set[str]]) -> None:
    file = open_csv(stream, text, kinds)
    if file is None:
        return
    for name in file.layout.names[: file.layout.named_width]:
        kinds.setdefault(name, set())
    for record in _sample(file.text_rows()):
        for name, cell in record.items():
            found = kinds.setdefault(name, set())
            if "string" not in found and (value := cell.strip()):
                found.add(_cell_kind(value, stream.csv))


def _sample_json_lines(_: FileStream, text: TextFile, kinds: dict[str, set[str]]) -> None:
    for raw in _sample(read_json_lines(text)):
        try:
            record = parse_json(bytes(raw).decode())
        except RecursionError:
            continue
        for name, value in record.items():
            found = kinds.setdefault(name, set())
            if value is not None:
                found.add(_value_kind(value))


def _sample(rows: Iterable[Row | BadRow]) -> Iterable[Any]:
    return (row.record for row in islice(rows, SAMPLED_ROWS) if isinstance(row, Row))


def _cell_kind(text: str, options: CsvOptions) -> str:
    """A local spelling counts only where the user has named its convention."""
    if options.decimal_mark and options.decimal_mark in text:
        text = number_readings(text).get(options.decimal_mark, text)
    if options.date_order:
        text = date_readings(text).get(options.date_order, text)
    if _INTEGER.fullmatch(text):
        return _value_kind(int(text))
    if _FRACTION.fullmatch(text):
        return "number"
    return "boolean" if text.lower() in ("true", "false") else _value_kind(text)


def _value_kind(value: Any) -> str:
    match value:
        case bool():
            return "boolean"
        case int() if abs(value) <= _LARGEST_EXACT_IN_DOUBLE:
            return "integer"
        case int():
            return "long integer" if INT64_MIN <= value <= INT64_MAX else "long number"
        case Number():
            return "number" if is_double(value) else "long number"
        case str() if is_iso_date(value) and read_timestamp(value) is not MISFIT:
            has_nanoseconds = re.search(r"\.[0-9]{6}0*[1-9]", value)
            return "string" if has_nanoseconds else "date-time" if ":" in value else "date"
        case str():
            return "string"
    return "object" if isinstance(value, dict) else "array"


def _field_schema(kinds: set[str], has_csv: bool) -> dict[str, Any]:
    if kinds in ({"date"}, {"date-time"}):
        return {"type": ["null", "string"], "format": next(iter(kinds))}
    if kinds <= _TEXT_KINDS:
        types = ["string"]
    elif kinds <= {"integer", "long integer"}:
        types = ["integer"]
    elif kinds <= {"integer", "number"}:
        types = ["number"]
    elif kinds in ({"boolean"}, {"object"}, {"array"}):
        types = list(kinds)
    elif has_csv and kinds.isdisjoint({"object", "array"}):
        types = ["string"]
    elif kinds <= _TEXT_KINDS | _NUMBER_KINDS:
        types = ["string", "number"]  # a text column, which keeps every digit
    else:
        return {}
    return {"type": ["null", *types]}
