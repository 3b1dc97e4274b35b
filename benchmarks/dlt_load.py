"""The peer: dlt_load.py DATABASE FORMAT < MESSAGES loads a Singer stream into DuckDB with dlt, merging by key."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dlt
import orjson

PAGE_RECORDS = 10_000  # dlt is fastest when given lists
# dlt at its fastest: large buffers, and files of a size that lets two workers share the normalizing.
TUNING = {
    "DATA_WRITER__BUFFER_MAX_ITEMS": "100000",
    "SOURCES__DATA_WRITER__FILE_MAX_ITEMS": "50000",
    "NORMALIZE__WORKERS": "2",
}


def pages() -> Iterator[Any]:
    waiting: dict[str, list[Any]] = {}
    for line in sys.stdin.buffer:
        message = orjson.loads(line)
        if message["type"] == "RECORD":
            page = waiting.setdefault(message["stream"], [])
            page.append(message["record"])
            if len(page) == PAGE_RECORDS:
                yield dlt.mark.with_table_name(waiting.pop(message["stream"]), message["stream"])
    for stream, page in waiting.items():
        yield dlt.mark.with_table_name(page, stream)


def main(database: str, file_format: str) -> None:
    os.environ.update(TUNING)
    folder = Path(database).parent / "dlt"
    pipeline = dlt.pipeline("bench", str(folder), destination=dlt.destinations.duckdb(database), dataset_name="raw")
    records = dlt.resource(pages, name="records", primary_key="id", write_disposition="merge")
    pipeline.run(records, loader_file_format=file_format)


if __name__ == "__main__":
    main(*sys.argv[1:])
