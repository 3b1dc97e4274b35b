"""The `files` of a source."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from tapgate.formats.csv_rows import Quoting
from tapgate.project.environment import Environment
from tapgate.project.validation import Section, Text
from tapgate.sources.files.config import Format
from tapgate.sources.files.source import WrittenStream


class FileOptions(Section):
    """The keys of a stream of the files tap. What they must hold beyond their type is checked with those."""

    path: Text
    keys: list[Text] | None = None
    schema_: Annotated[Any, Field(alias="schema")] = None
    format: Format | None = None
    record_path: Text | None = None
    encoding: Text | None = None
    delimiter: Text | None = None
    header_line: int | None = None
    column_names: list[Text] | None = None
    data_line: int | None = None
    footer_lines: int | None = None
    quoting: Quoting | None = None
    decimal_mark: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy"] | None = None


FilesOptions = Annotated[dict[Text, FileOptions], Field(min_length=1)]


def stream_settings(files: FilesOptions, environment: Environment, where: Callable[..., str]) -> list[WrittenStream]:
    streams = []
    for name, options in files.items():
        settings = {key.removesuffix("_"): value for key, value in options if value is not None}
        settings["path"] = environment.fill(options.path, where("files", name, "path"))
        streams.append(WrittenStream(name, settings, where("files", name)))
    return streams
