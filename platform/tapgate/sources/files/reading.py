"""Opens one file of a stream in its format."""

from collections.abc import Collection
from pathlib import PurePath
from typing import Any

from tapgate.formats.csv_cells import CellType
from tapgate.formats.csv_file import CsvFile
from tapgate.formats.text import TextFile, UnreadableFile
from tapgate.schema.json_schema import Node, parse_schema
from tapgate.sources.files.config import FileStream, Format

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
}


def format_of(stream: FileStream, path: str) -> Format:
    if found := stream.format or _FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix):
        return found
    raise UnreadableFile(
        "its name does not say whether it is CSV or JSON Lines. "
        "Set the stream's `format` to csv or jsonl, or narrow its `path`"
    )


def open_csv(stream: FileStream, text: TextFile, known_names: Collection[str]) -> CsvFile | None:
    """None for an empty file."""
    file = CsvFile.open(text, stream.csv, {*known_names, *stream.keys})
    if file is None:
        return None
    names = file.layout.names
    if missing := [key for key in stream.keys if key not in names]:
        lack = f"lacks the key `{missing[0]}`"
    elif stream.schema and known_names and set(names).isdisjoint(known_names):
        lack = "has none of the schema's fields"
    else:
        return file
    raise UnreadableFile(
        f"its header, at line {file.layout.header.line}, {lack}. "
        "Correct the file, or the stream's `keys`, `schema`, `delimiter` or `header_line`"
    )


def cell_types(schema: dict[str, Any]) -> dict[str, CellType | None]:
    """For each top-level field, how to read its cells. None: as text."""
    parts = parse_schema(schema).root.parts()
    return {name: _cell_type(field) for part in parts for name, field in part.properties.items()}


def _cell_type(field: Node) -> CellType | None:
    kinds = field.kinds - {"null"}
    formats = {part.format for part in field.parts()}
    if "string" in kinds:
        if formats & {"singer.decimal", "x-singer.decimal"}:
            return "decimal text"
        return "date" if formats & {"date", "date-time"} else "time" if "time" in formats else None
    if kinds <= {"integer", "number"}:
        return "number"
    if kinds <= {"object", "array"}:
        return "json"
    return "boolean" if kinds == {"boolean"} else None
