"""Time a table's copy from a new Postgres server into DuckDB, beside a Singer pipe and dlt."""

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from into_duckdb import DATABASE, DUCKDB, TARGET_CONFIG, inspect, install_target_duckdb
from make_stream import make_record
from timing import HERE, TAPGATE, Command, arguments, in_turns, install_peer, measure, print_table

sys.path.append(str(HERE.parent / "tests"))
from support.servers.postgres import postgres_server

TABLE = """
    create table orders (
        id bigint primary key, customer_id bigint, status text, email varchar(200), note text, country text,
        quantity integer, amount double precision, is_gift boolean, ship_on date, created_at timestamptz,
        updated_at timestamptz
    )
"""
DLT = ["dlt[duckdb,parquet,sql-database]==1.31.0", "psycopg2-binary", "numpy", DUCKDB]


def fill(url: str, rows: int) -> list[int]:
    """Fill the table, and return the totals that `measure` checks."""
    rng = random.Random(1)
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(TABLE)
        with db.cursor().copy("copy orders from stdin") as copy:
            for key in range(1, rows + 1):
                copy.write_row(list(make_record(rng, key, "flat").values()))
        db.execute("vacuum analyze orders")
        db.execute("checkpoint")
        return list(db.execute("select count(*), sum(id), sum(customer_id), sum(length(note)) from orders").fetchone())


def commands(url: str, folder: Path, peers: list[str]) -> dict[str, tuple[Command, str]]:
    """Give each command with the table that it loads. They run in an empty folder."""

    def written(name: str, settings: dict[str, Any]) -> str:
        (folder / name).write_text(json.dumps(settings))
        return shlex.quote(str(folder / name))

    source = {"database": {"url": url}, "dataset": "raw"}
    project = written(
        "project", {"destinations": {"bench": {"url": f"duckdb:///{DATABASE}"}}, "sources": {"db": source}}
    )
    sync = f"cp {project} tapgate.yaml && exec {shlex.quote(str(TAPGATE))} sync"
    found: dict[str, tuple[Command, str]] = {"tapgate": (["bash", "-c", sync], "public_orders")}
    if "singer" in peers:
        python = install_peer("tap-postgres", ["meltanolabs-tap-postgres==0.10.0"])
        tap, target = shlex.quote(str(python.with_name("tap-postgres"))), shlex.quote(str(install_target_duckdb()))
        tap += " --config " + written("tap.json", {"sqlalchemy_url": url, "filter_schemas": ["public"]})
        catalog = json.loads(subprocess.run(shlex.split(f"{tap} --discover"), capture_output=True, check=True).stdout)
        for entry in catalog["streams"][0]["metadata"]:
            entry["metadata"]["selected"] = True
        tap += " --catalog " + written("catalog.json", catalog)
        target += " --config " + written("target.json", TARGET_CONFIG)
        found["tap | target-duckdb"] = ["bash", "-o", "pipefail", "-c", f"{tap} | {target}"], "orders"
    if "dlt" in peers:
        python = install_peer("dlt-database", DLT)
        dlt_url = url.replace("postgresql:", "postgresql+psycopg2:")
        found["dlt (pyarrow)"] = [python, HERE / "dlt_database.py", dlt_url, DATABASE], "orders"
    return found


def main() -> None:
    parser = arguments(__doc__, rows=1_000_000)
    parser.add_argument("--peers", nargs="*", default=["singer", "dlt"], help="singer, dlt; or none")
    args = parser.parse_args()
    with postgres_server(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        totals = fill(server.url(), args.rows)
        runs = {
            name: partial(measure, command, Path(os.devnull), {table: totals}, inspect)
            for name, (command, table) in commands(server.url(), Path(folder), args.peers).items()
        }
        print_table(f"{args.rows:,} rows from Postgres into DuckDB", in_turns(runs, args.repeats), args.repeats)


if __name__ == "__main__":
    main()
