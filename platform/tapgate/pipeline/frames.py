"""Loading a user's own Arrow table by the path that every record takes."""

from collections.abc import Iterator

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.events import ChangeBatch, Event, StreamSchema
from tapgate.core.report import Observer, RunReport
from tapgate.core.settings import LoadSettings
from tapgate.destinations.base import Destination
from tapgate.formats.arrow_records import json_schema_of, plain_columns, refuse_repeated_names
from tapgate.formats.batches import BATCH_BYTES
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.run import Run


def load_arrow(
    table: pa.Table, destination: Destination, source: str, stream: str, settings: LoadSettings, observer: Observer
) -> RunReport:
    run = Run(RunPlan(source, destination, settings, observer), destination.read_source(source))
    return run.execute(_events(table, stream), lambda _: None)


def _events(table: pa.Table, stream: str) -> Iterator[Event]:
    yield StreamSchema(stream, json_schema_of(table.schema), ())
    try:
        refuse_repeated_names(table.schema)
        rows_a_batch = max(1, BATCH_BYTES * len(table) // max(1, table.nbytes))
        for start in range(0, len(table), rows_a_batch):
            yield ChangeBatch.of(stream, plain_columns(table.slice(start, rows_a_batch)))
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise SourceError(f"The data for {stream} cannot be loaded: {error}. Change that column.") from None
