"""Time what Tapgate does to an asset's Arrow table or DataFrame before the write, in microseconds a row."""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from into_duckdb import DATABASE, inspect
from make_stream import make_record
from timing import arguments

from tapgate.core.report import Observer
from tapgate.core.settings import LoadSettings, StreamSettings
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.pipeline.frames import load_arrow
from tapgate.resources.io_managers import as_arrow

TIME_TYPES = {"ship_on": pa.date32(), "created_at": pa.timestamp("us", "UTC"), "updated_at": pa.timestamp("us", "UTC")}
SUMS = "select count(*), sum(id), sum(customer_id), sum(length(note)) from raw.orders"


class TimedDestination:
    """A destination that adds up the time spent in it: reading the state, and the commits."""

    def __init__(self, folder: Path) -> None:
        self._destination = open_destination(Address(f"duckdb:///{DATABASE}", "raw", folder))
        self.seconds = 0.0

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._destination, name)
        if not callable(member):
            return member

        def timed(*args: Any, **options: Any) -> Any:
            started = time.perf_counter()
            try:
                return member(*args, **options)
            finally:
                self.seconds += time.perf_counter() - started

        return timed


def make_table(rows: int) -> tuple[pa.Table, tuple[int, ...]]:
    """Return the `flat` records as typed columns, and what `SUMS` must find."""
    rng = random.Random(1)
    records = [make_record(rng, key, "flat") for key in range(rows)]
    table = pa.Table.from_pylist(records)
    schema = pa.schema((field.name, TIME_TYPES.get(field.name, field.type)) for field in table.schema)
    amounts = ((1, record["id"], record["customer_id"], len(record["note"] or "")) for record in records)
    return table.cast(schema), tuple(map(sum, zip(*amounts, strict=True)))


def measure(frame: object, sums: tuple[int, ...]) -> tuple[float, float]:
    """Load the frame as an IO manager does, and return the seconds outside and inside the destination."""
    settings = LoadSettings(defaults=StreamSettings(write="replace"))
    with tempfile.TemporaryDirectory() as folder:
        destination = TimedDestination(Path(folder))
        started = time.perf_counter()
        report = load_arrow(as_arrow(frame, "The asset"), destination, "asset", "orders", settings, Observer())
        seconds = time.perf_counter() - started
        if report.error or inspect(Path(folder), [SUMS]) != [sums]:
            sys.exit(f"A {type(frame).__name__} was not stored as it is: {report.error or 'the sums differ'}")
    return seconds - destination.seconds, destination.seconds


def main() -> None:
    args = arguments(__doc__).parse_args()
    table, sums = make_table(args.rows)
    print(f"\nAn asset's {args.rows:,} flat rows into DuckDB, in microseconds a row; median of {args.repeats}")
    print(f"{'':26}{'before the write':>18}{'the write':>12}")
    for name, frame in {"Arrow table": table, "DataFrame": table.to_pandas()}.items():
        repeated = [measure(frame, sums) for _ in range(args.repeats)]
        before, write = (statistics.median(seconds) * 1e6 / args.rows for seconds in zip(*repeated, strict=True))
        print(f"{name:26}{before:18.2f}{write:12.2f}", flush=True)


if __name__ == "__main__":
    main()
