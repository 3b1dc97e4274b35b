"""Time `tapgate load` into DuckDB: beside its peers, on each workload, and at ten times the size."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from chart import bar_chart
from into_duckdb import DATABASE, DUCKDB, LOAD, TARGET_CONFIG, inspect, install_target_duckdb
from make_stream import WORKLOADS
from timing import (
    HERE,
    Command,
    Measure,
    arguments,
    check,
    expected_totals,
    in_turns,
    install_peer,
    measure,
    print_table,
    timed,
    write_stream,
)

WIDE_SHARE = 12 / 500  # of the rows, to make as many values
CHANGED_ROWS = 10_000
PEERS = {"dlt": "dlt", "target-duckdb": "target-duckdb", "read_json": "read_json, unchecked"}  # and their labels


def peer_command(name: str, folder: Path, args: argparse.Namespace, stream: Path) -> Command:
    if name == "dlt":
        python = install_peer("dlt", ["dlt[duckdb,parquet]==1.31.0", DUCKDB])
        return [python, HERE / "dlt_load.py", DATABASE, args.dlt_format]
    if name == "target-duckdb":
        config = folder / "target.json"
        config.write_text(json.dumps(TARGET_CONFIG))
        return [install_target_duckdb(), "--config", config]
    return [sys.executable, HERE / "bare_read_json.py", DATABASE, stream]


def peers(folder: Path, args: argparse.Namespace) -> None:
    stream = write_stream(folder, "flat", args.rows)
    commands = {"tapgate load": LOAD} | {PEERS[name]: peer_command(name, folder, args, stream) for name in args.peers}
    totals = expected_totals(stream)
    runs = {name: partial(measure, command, stream, totals, inspect) for name, command in commands.items()}
    measures = in_turns(runs, args.repeats, once=["target-duckdb"])
    title = f"{args.rows:,} flat records into DuckDB"
    print_table(title, measures, args.repeats)
    if "target-duckdb" in measures:
        print("target-duckdb ran once.")
    if args.chart:
        args.chart.write_text(bar_chart(title, {name: measured.seconds for name, measured in measures.items()}))


def workloads(folder: Path, args: argparse.Namespace) -> None:
    keep_missing = folder / "partial.json"
    keep_missing.write_text(json.dumps({"missing_fields": "keep"}))
    runs = {}
    for name in dict.fromkeys(["flat", *args.workloads]):
        rows = round(args.rows * WIDE_SHARE) if name == "wide" else args.rows
        stream = write_stream(folder, name, rows)
        command = [*LOAD, "--config", keep_missing] if name == "partial" else LOAD
        runs[f"{name}, {rows:,}"] = partial(measure, command, stream, expected_totals(stream), inspect)
    print_table("tapgate load of each workload", in_turns(runs, args.repeats), args.repeats)


def frames(folder: Path, args: argparse.Namespace) -> None:
    # In a process of its own, as this one's memory would count towards that of every later loader.
    options = ["--rows", str(args.rows), "--repeats", str(args.repeats)]
    subprocess.run([sys.executable, HERE / "run_frames.py", *options], cwd=folder, check=True)


def size(folder: Path, args: argparse.Namespace) -> None:
    small, large = write_stream(folder, "flat", args.rows), write_stream(folder, "flat", 10 * args.rows)
    changes = folder / "changes.jsonl"
    totals = expected_totals(large)
    merged = {"orders": totals["orders"].copy()}
    merged["orders"][2] += _write_changes(large, changes, step=max(1, 10 * args.rows // CHANGED_ROWS))
    loaded = folder / "loaded"

    def load_large() -> Measure:
        shutil.rmtree(loaded, ignore_errors=True)
        loaded.mkdir()
        measured = timed(LOAD, large, loaded)
        check(LOAD, loaded, totals, inspect)
        return measured

    def merge() -> Measure:
        os.sync()
        measured = timed(LOAD, changes, loaded)
        check(LOAD, loaded, merged, inspect)
        return measured

    runs = {
        f"{args.rows:,}": partial(measure, LOAD, small, expected_totals(small), inspect),
        f"{10 * args.rows:,}": load_large,
        f"then {CHANGED_ROWS:,} changed": merge,
    }
    print_table("tapgate load of flat records", in_turns(runs, args.repeats), args.repeats)
    print(f"The file holds {(loaded / DATABASE).stat().st_size / 2**20:,.0f} MB.")


def _write_changes(stream: Path, changes: Path, step: int) -> int:
    """Add 1 to `customer_id` in records from all over the stream, and return their number."""
    count = 0
    with stream.open() as lines, changes.open("w") as file:
        file.write(next(lines))
        for message in map(json.loads, lines):
            if (record := message.get("record")) and record["id"] % step == 0:
                record["customer_id"] += 1
                count += 1
                file.write(f"{json.dumps(message)}\n")
    return count


def main() -> None:
    parts = {part.__name__: part for part in (peers, workloads, frames, size)}
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="flat always runs")
    parser.add_argument("--dlt-format", default="parquet", help="its load files: parquet, jsonl or insert_values")
    parser.add_argument("--chart", type=Path, help="an SVG file to write the peers' times to")
    args = parser.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), args)


if __name__ == "__main__":
    main()
