"""Compare the CPU time of a sync of many unchanged Postgres tables with that of one, and weigh what each records."""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
from run_changes import NO_INPUT, Postgres
from timing import TAPGATE, timed

REPLICATION = {
    "log_based": {"replication": "log_based"},
    "incremental": {"replication": "incremental", "replication_key": "updated_at"},
    "full_table": {"replication": "full_table"},
}
ROWS = 10
TABLE = f"""
    create table {{0}} (
        id bigint primary key, name text, amount numeric(12, 2), is_gift boolean, updated_at timestamptz not null
    );
    insert into {{0}} select n, 'name ' || n, n, true, timestamptz '2024-01-01Z' + n * interval '1 second'
    from generate_series(1, {ROWS}) n
"""


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def measure(db: Postgres, tables: int, replication: str, into: str, repeats: int) -> tuple[float, float]:
    """Return the medians of the CPU seconds and of the megabytes added to `dagster_home`, after a first sync."""
    name = f"{replication}_{into}_{tables}"
    db.run(f"create database {name}")
    with psycopg.connect(db.server.url(name), autocommit=True) as source:
        for number in range(tables):
            source.execute(TABLE.format(f"orders_{number}"))
    streams = {f"public-orders_{number}": REPLICATION[replication] for number in range(tables)}
    project = {
        "destinations": {"bench": {"url": db.url if into == "postgres" else "duckdb:///bench.duckdb"}},
        "sources": {name: {"database": {"url": db.server.url(name)}, "streams": streams}},
    }
    seconds, megabytes = [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "tapgate.yaml").write_text(json.dumps(project))
        timed([TAPGATE, "sync"], NO_INPUT, folder)
        for _ in range(repeats):
            before = size(folder / "dagster_home")
            seconds.append(timed([TAPGATE, "sync"], NO_INPUT, folder).cpu_seconds)
            megabytes.append((size(folder / "dagster_home") - before) / 2**20)
        timed([TAPGATE, "verify"], NO_INPUT, folder)  # which exits with 0 only if the rows are right
    db.run(f"select pg_drop_replication_slot(slot_name) from pg_replication_slots where database = '{name}'")
    return statistics.median(seconds), statistics.median(megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--replication", nargs="+", choices=REPLICATION, default=["log_based"])
    parser.add_argument("--into", nargs="+", choices=["duckdb", "postgres"], default=["duckdb", "postgres"])
    args = parser.parse_args()
    if args.tables < 2:
        parser.error("give at least two tables")
    print(f"A sync of unchanged tables of {ROWS} rows; median of {args.repeats}")
    print(f"{'':28}{'tables':>7}{'CPU seconds':>13}{'ratio':>8}{'MB added':>10}")
    with ExitStack() as stack:
        db = Postgres(stack)
        for replication, into in ((replication, into) for replication in args.replication for into in args.into):
            found = {tables: measure(db, tables, replication, into, args.repeats) for tables in (1, args.tables)}
            for tables, (seconds, megabytes) in found.items():
                title = f"{replication} into {into}"
                print(f"{title:28}{tables:7}{seconds:13.2f}{seconds / found[1][0]:8.2f}{megabytes:10.1f}", flush=True)


if __name__ == "__main__":
    main()
