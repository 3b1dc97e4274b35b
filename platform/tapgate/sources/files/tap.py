"""The command `tap-tapgate-files`."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tapgate.core.errors import ConfigError, TapgateError
from tapgate.core.observer import Observer
from tapgate.singer.catalog import Catalog, CatalogStream
from tapgate.singer.metadata import field_path
from tapgate.sources.files.catalog import catalog_of
from tapgate.sources.files.config import FileStream, read_config, read_object
from tapgate.sources.files.job import Job
from tapgate.sources.files.sync import read_streams

log = logging.getLogger(__name__)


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
            for block in read_streams(list(_jobs(streams, catalog)), state, _Log()):
                assert isinstance(block, bytes)
                out.write(block)
                out.flush()
    except TapgateError as error:
        for line in str(error).splitlines():
            log.error("%s", line)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        sys.exit(1)


def _jobs(streams: list[FileStream], catalog: Catalog | None) -> Iterator[Job]:
    for stream, entry in _selected(streams, catalog):
        unwanted = (field_path(breadcrumb) for breadcrumb, node in entry.nodes.items() if node.wanted is False)
        deselected = {path for path in unwanted if path and not (len(path) == 1 and path[0] in stream.keys)}
        full_table = entry.metadata().replication_method == "full_table"
        yield Job(stream, entry.schema, deselected, full_table, stream.keys, replaced_state={} if full_table else None)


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
