"""The `files` of a source."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from tapgate.formats.csv.rows import Quoting
from tapgate.project.config.environment import Environment
from tapgate.project.config.validation import Section, Text
from tapgate.sources.files.config import FileFormat
from tapgate.sources.files.source import WrittenStream

_Schema = Annotated[Any, WithJsonSchema({"type": ["object", "string", "null"]})]


class FileOptions(Section):
    """The keys of a stream of the files tap. What they must hold beyond their type is checked with those."""

    path: Text = Field(description="A file or a glob.")
    keys: list[Text] | None = Field(default=None, description="The key fields.")
    schema_: _Schema = Field(
        default=None,
        alias="schema",
        description="A JSON Schema, inline or as a path, or the path of a `.xsd` file. Default: the file's own, "
        "else inferred.",
    )
    format: FileFormat | None = Field(
        default=None,
        description="`csv`, `json`, `jsonl`, `xml`, `avro` or `parquet`. Default: `xml` with an XSD, else by "
        "extension.",
    )
    record_path: Text | None = Field(
        default=None,
        description="JSON and XML: where the records are, such as `data.items`. Default: the top of the document.",
    )
    encoding: Text | None = Field(
        default=None,
        description="CSV and JSON: the text encoding, such as `windows-1252`. A byte order mark overrides it. "
        "Default: UTF-8.",
    )
    delimiter: Text | None = Field(default=None, description="CSV: one character. Default: detected.")
    header_line: int | None = Field(default=None, description="CSV: the header's line, from 1. Default: detected.")
    column_names: list[Text] | None = Field(
        default=None,
        description="CSV: the columns of a file without a header. With `header_line`, they replace that line. "
        "Default: the header's.",
    )
    data_line: int | None = Field(
        default=None, description="CSV: the line of the first row, from 1. Default: the line after the header."
    )
    footer_lines: int | None = Field(
        default=None,
        description="CSV: how many lines at the end to leave out, not counting blank ones. Default: none, and a row"
        " of totals is refused.",
    )
    quoting: Quoting | None = Field(
        default=None,
        description='CSV: `double` or `single` quotes, `backslash` for `\\"` inside quotes, `rows` where each row is'
        " quoted whole, or `none`. Default: detected.",
    )
    decimal_mark: Literal[".", ","] | None = Field(default=None, description='CSV: `"."` or `","`. Default: detected.')
    date_order: Literal["dmy", "mdy"] | None = Field(
        default=None, description="CSV: `dmy` or `mdy`. Default: detected."
    )


FilesOptions = Annotated[dict[Text, FileOptions], Field(min_length=1)]


def stream_settings(files: FilesOptions, environment: Environment, where: Callable[..., str]) -> list[WrittenStream]:
    streams = []
    for name, options in files.items():
        settings = {key.removesuffix("_"): value for key, value in options if value is not None}
        settings["path"] = environment.fill(options.path, where("files", name, "path"))
        streams.append(WrittenStream(name, settings, where("files", name)))
    return streams
