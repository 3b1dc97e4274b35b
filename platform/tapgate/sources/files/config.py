"""The files tap's config. Its keys are public."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from tapgate.formats.csv_file import CsvOptions
from tapgate.model.errors import ConfigError
from tapgate.schema.json_schema import SchemaError, parse_schema
from tapgate.singer.catalog import read_edited_json
from tapgate.singer.selection_fields import closed_field_names

Format = Literal["csv", "jsonl"]

_EXAMPLE = '{"streams": {"orders": {"path": "data/orders/*.csv"}}}'
_EXPECTED = {
    "path": "a file's path or a glob",
    "keys": "a list of column names",
    "schema": "a JSON Schema, or the path of a file with one",
    "format": "csv or jsonl",
    "encoding": "the name of a text encoding, such as cp1252",
    "delimiter": "one character, not a quote or a line end",
    "header_line": "a line number from 1",
    "decimal_mark": '"." or ","',
    "date_order": "dmy or mdy",
}


class _Written(msgspec.Struct):
    path: Annotated[str, msgspec.Meta(min_length=1)]
    keys: tuple[str, ...] = ()
    schema: dict[str, Any] | str | None = None
    format: Format | None = None
    encoding: str | None = None
    delimiter: Annotated[str, msgspec.Meta(pattern=r'\A[^"\r\n]\Z')] | None = None
    header_line: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] | None = None
    decimal_mark: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None


@dataclass(frozen=True)
class FileStream:
    name: str
    path: str
    keys: tuple[str, ...]
    schema: dict[str, Any] | None
    format: Format | None
    encoding: str | None
    csv: CsvOptions


def read_config(path: Path) -> list[FileStream]:
    config = read_object(path, "The config")
    _check_keys(config, ["streams"], "config")
    streams = config.get("streams")
    if not isinstance(streams, dict) or not streams:
        raise ConfigError(f"config: `streams` must name at least one stream, as in {_EXAMPLE}.")
    return [_stream(name, settings) for name, settings in streams.items()]


def read_object(path: Path, what: str) -> dict[str, Any]:
    try:
        value = read_edited_json(path)
    except OSError as error:
        raise ConfigError(f"{what} {path} cannot be read: {error.strerror}. Check its path.") from None
    except ValueError as error:
        raise ConfigError(f"{what} {path}: {error}. Correct the file.") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{what} {path} is not a JSON object. Correct the file.")
    return value


def _stream(name: str, settings: Any) -> FileStream:
    place = f"config.streams.{name}"
    if isinstance(settings, dict):
        _check_keys(settings, _EXPECTED, place)
    if not isinstance(settings, dict) or "path" not in settings:
        raise ConfigError(f"{place} needs a `path`, as in {_EXAMPLE}.")
    if settings.get("delimiter") == "\\t":  # how a tab comes out of YAML without double quotes
        settings["delimiter"] = "\t"
    try:
        written = msgspec.convert(settings, _Written)
    except msgspec.ValidationError as error:
        key = next(key for key in _EXPECTED if f"`$.{key}" in str(error))
        raise ConfigError(f"{place}.{key} must be {_EXPECTED[key]}.") from None
    try:
        "a".encode(written.encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(f"{place}.encoding must be {_EXPECTED['encoding']}, not `{written.encoding}`.") from None
    csv = CsvOptions(written.delimiter, written.header_line, written.decimal_mark, written.date_order)
    return FileStream(name, written.path, written.keys, _schema(written, place), written.format, written.encoding, csv)


def _schema(written: _Written, place: str) -> dict[str, Any] | None:
    schema = written.schema
    if isinstance(schema, str):
        schema = read_object(Path(schema).expanduser(), f"{place}.schema: the file")
    if schema is None:
        return None
    try:
        parse_schema(schema)
    except SchemaError as error:
        raise ConfigError(f"{place}.schema: {error}. Correct the schema.") from None
    names = closed_field_names(schema)
    for key in written.keys:
        if names is not None and key not in names:
            raise ConfigError(f"{place}.keys: the schema has no field `{key}`. Use one of: {', '.join(names)}.")
    return schema


def _check_keys(settings: dict[str, Any], valid: Collection[str], place: str) -> None:
    for key in settings:
        if key not in valid:
            nearest = get_close_matches(key, valid, n=1)
            hint = f"Did you mean `{nearest[0]}`?" if nearest else f"The keys are: {', '.join(valid)}."
            raise ConfigError(f"{place}: unknown key `{key}`. {hint}")
