"""The command `tap-tapgate-files`."""

import argparse
import heapq
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa

from tapgate.core.errors import ConfigError, TapgateError
from tapgate.core.events import ARRIVAL, ChangeBatch, Checkpoint, Event, StreamFailed, StreamSchema, Unreadable
from tapgate.core.report import Observer
from tapgate.core.settings import CheckpointSettings
from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import is_tokens
from tapgate.schema.values import parse_json
from tapgate.singer.catalog import Catalog, CatalogStream, field_path
from tapgate.singer.messages import FAULT, message_line
from tapgate.sources.files.catalog import catalog_of
from tapgate.sources.files.config import FileStream, read_config, read_object
from tapgate.sources.files.job import StreamJob
from tapgate.sources.files.sync import read_streams

log = logging.getLogger(__name__)

_AFTER_EACH_FILE = CheckpointSettings(rows=0)
_ROWS_AT_ONCE = 2048


class _Log(Observer):
    def info(self, message: str) -> None:
        log.info("%s", message)

    def warning(self, message: str) -> None:
        log.warning("%s", message)


def main() -> None:
    parser = argparse.ArgumentParser(
        "tap-tapgate-files", description="A Singer tap for CSV, JSON, XML, Avro and Parquet files."
    )
    parser.add_argument("--config", type=Path, required=True, metavar="FILE", help="the streams and their paths")
    parser.add_argument("--discover", action="store_true", help="write the catalog and stop")
    parser.add_argument("--catalog", "--properties", type=Path, metavar="FILE", help="the streams and fields to send")
    parser.add_argument("--state", type=Path, metavar="FILE", help="the last state, to send only what is new")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    try:
        with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) as out:
            streams = read_config(arguments.config)
            if arguments.discover:
                out.write(f"{catalog_of(streams, _Log()).to_json()}\n".encode())
                return
            catalog = Catalog.read(arguments.catalog) if arguments.catalog else None
            state = read_object(arguments.state, "The state") if arguments.state else {}
            _write(read_streams(list(_jobs(streams, catalog)), state, _AFTER_EACH_FILE, _Log()), out)
    except TapgateError as error:
        for line in str(error).splitlines():
            log.error("%s", line)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        sys.exit(1)


def _write(events: Iterable[Event | None], out: IO[bytes]) -> None:
    """Print the events as Singer lines, and then raise the errors of the streams that failed."""
    errors: list[TapgateError] = []
    bad_rows: list[tuple[int, bytes]] = []  # they come before the batch whose rows they lie between
    for event in events:
        if event and not isinstance(event, Unreadable):
            records = _record_lines(event) if isinstance(event, ChangeBatch) else ()
            out.writelines(line for _, line in heapq.merge(bad_rows, records))
            bad_rows = []
        match event:
            case StreamSchema():
                out.write(message_line("SCHEMA", stream=event.stream, schema=event.schema, key_properties=event.keys))
            case Unreadable():  # Tapgate keeps a RECORD with text in place of an object as a bad record
                line = message_line("RECORD", stream=event.stream, record=event.text, **{FAULT: event.cause})
                bad_rows.append((event.arrival or 0, line))
            case Checkpoint():
                out.write(message_line("STATE", value=parse_json(event.state)))
                out.flush()
            case StreamFailed():
                errors.append(event.error)
    if errors:
        raise type(min(errors, key=lambda error: error.exit_code))("\n".join(map(str, errors)))


def _record_lines(batch: ChangeBatch) -> Iterator[tuple[int, bytes]]:
    """Yield each record's place in the run, and its line."""
    for start in range(0, batch.count, _ROWS_AT_ONCE):
        some = batch.slice(start, start + _ROWS_AT_ONCE)
        records: list[dict[str, Any]] = [{} for _ in range(some.count)]
        for name, column in some.columns.items():
            present = some.present[name].to_pylist() if name in some.present else [True] * some.count
            for record, value, is_present in zip(records, _as_spelt(column), present, strict=True):
                if is_present:
                    record[name] = value
        for arrival, record in zip(some.meta[ARRIVAL].to_pylist(), records, strict=True):
            yield arrival, message_line("RECORD", stream=batch.stream, record=record)


def _as_spelt(column: pa.Array) -> list[Any]:
    if is_tokens(column):
        return [token and msgspec.Raw(token) for token in column.storage.to_pylist()]
    return json_values(column)


def _jobs(streams: list[FileStream], catalog: Catalog | None) -> Iterator[StreamJob]:
    for stream, entry in _selected(streams, catalog):
        unwanted = (field_path(breadcrumb) for breadcrumb, node in entry.nodes.items() if node.wanted is False)
        deselected = {path for path in unwanted if path and not (len(path) == 1 and path[0] in stream.keys)}
        full_table = entry.metadata().replication_method == "full_table"
        yield StreamJob(stream, entry.schema, deselected, full_table, stream.keys, replaces_rows=full_table)


def _selected(streams: list[FileStream], catalog: Catalog | None) -> list[tuple[FileStream, CatalogStream]]:
    if catalog is None:
        return [(stream, CatalogStream(stream.name, stream.name, {})) for stream in streams]
    by_name = {stream.name: stream for stream in streams}
    entries = [entry for entry in catalog.streams.values() if entry.metadata().wanted]
    for entry in entries:
        if entry.id not in by_name:
            raise ConfigError(f"The catalog selects `{entry.id}`, which config.streams lacks. Run discovery again.")
    return [(by_name[entry.id], entry) for entry in entries]


if __name__ == "__main__":
    main()
