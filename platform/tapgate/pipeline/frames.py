"""Loading a user's own Arrow table by the path that every record takes."""

from collections.abc import Iterator

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.observer import Observer
from tapgate.core.report import RunReport
from tapgate.core.settings import LoadSettings
from tapgate.destinations.base import Destination
from tapgate.formats.arrow_records import json_records, json_schema_of
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.run import Run
from tapgate.schema.values import encode_json


def load_arrow(
    table: pa.Table, destination: Destination, source: str, stream: str, settings: LoadSettings, observer: Observer
) -> RunReport:
    run = Run(RunPlan(source, destination, settings, observer), destination.read_source(source))
    return run.execute(_messages(table, stream), lambda _: None)


def _messages(table: pa.Table, stream: str) -> Iterator[bytes]:
    yield encode_json({"type": "SCHEMA", "stream": stream, "schema": json_schema_of(table.schema)}) + b"\n"
    start = b'{"type":"RECORD","stream":' + encode_json(stream) + b',"record":'
    try:
        for records in json_records(table):
            yield b"".join([start + record + b"}\n" for record in records])
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise SourceError(f"The data for {stream} cannot be loaded: {error}. Change that column.") from None
