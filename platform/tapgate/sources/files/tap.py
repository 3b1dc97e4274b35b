"""The command `tap-tapgate-files`."""

import argparse
import logging
import os
import sys
from pathlib import Path
from typing import IO, Any

from tapgate.model.errors import ConfigError, SourceError, TapgateError
from tapgate.schema.values import dump_json
from tapgate.singer.catalog import Catalog, CatalogStream
from tapgate.singer.metadata import standard_metadata
from tapgate.sources.files.config import FileStream, read_config, read_object
from tapgate.sources.files.inference import infer_schema
from tapgate.sources.files.sync import Output, StreamSync

_BUFFER_BYTES = 128 * 1024

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser("tap-tapgate-files", description="A Singer tap for CSV and JSON Lines files.")
    parser.add_argument("--config", type=Path, required=True, metavar="FILE", help="the streams and their paths")
    parser.add_argument("--discover", action="store_true", help="write the catalog and stop")
    parser.add_argument("--catalog", "--properties", type=Path, metavar="FILE", help="the streams and fields to send")
    parser.add_argument("--state", type=Path, metavar="FILE", help="the last state, to send only what is new")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    try:
        with os.fdopen(sys.stdout.fileno(), "wb", _BUFFER_BYTES, closefd=False) as out:
            streams = read_config(arguments.config)
            if arguments.discover:
                out.write(f"{dump_json({'streams': [_catalog_entry(stream) for stream in streams]})}\n".encode())
            else:
                catalog = Catalog.read(arguments.catalog) if arguments.catalog else None
                _sync(streams, catalog, read_object(arguments.state, "The state") if arguments.state else {}, out)
    except TapgateError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        sys.exit(1)


def _catalog_entry(stream: FileStream) -> dict[str, Any]:
    schema = infer_schema(stream) if stream.schema is None else stream.schema
    return {
        "tap_stream_id": stream.name,
        "stream": stream.name,
        "schema": schema,
        "key_properties": stream.keys,
        "replication_method": "INCREMENTAL",  # by file, with no key; not forced, so `full_table` may be chosen
        "metadata": standard_metadata(schema, keys=stream.keys, valid_replication_keys=(), selected_by_default=True),
    }


def _sync(streams: list[FileStream], catalog: Catalog | None, state: dict[str, Any], out: IO[bytes]) -> None:
    output = Output(out, state)
    unreadable: list[str] = []
    for stream, entry in _selected(streams, catalog):
        deselected = {
            breadcrumb[1]
            for breadcrumb, node in entry.nodes.items()
            if len(breadcrumb) == 2 and node.wanted is False and breadcrumb[1] not in stream.keys
        }
        schema = stream.schema
        if schema is None:
            schema = entry.schema if entry.schema.get("properties") else infer_schema(stream)
        full_table = entry.metadata().replication_method == "full_table"
        unreadable += StreamSync(stream, schema, deselected, full_table, output).run()
    for message in unreadable:  # last, where whoever runs the tap looks for the cause
        log.error("%s", message)
    if unreadable:
        raise SourceError(f"Files that could not be read: {len(unreadable)}. The next run tries them again.")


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
