"""Time a table's copy from a new Postgres server into DuckDB and into Postgres, beside dlt and Sling."""

import json
import os
import platform
import random
import shlex
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from into_duckdb import DATABASE, DUCKDB, TARGET_CONFIG, inspect, install_target_duckdb
from make_stream import make_record
from run_postgres import inspect as inspect_postgres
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
DLT = ["dlt[duckdb,postgres,parquet,sql-database]==1.31.0", "connectorx==0.4.6", "numpy", DUCKDB]
SLINGS_DUCKDB = "1.5.6"  # it drives DuckDB's own command
SLING = ["sling-linux-amd64==1.4.11", f"duckdb-cli=={SLINGS_DUCKDB}"]
PEERS = ["dlt", "sling", "singer"]
_DISTINCT_ROWS = 200_000


def fill(url: str, rows: int) -> list[int]:
    """Fill the table, and return the totals that `measure` checks. The server makes the later rows of the first."""
    rng, first = random.Random(1), min(rows, _DISTINCT_ROWS)
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(TABLE)
        with db.cursor().copy("copy orders from stdin") as copy:
            for key in range(1, first + 1):
                copy.write_row(list(make_record(rng, key, "flat").values()))
        for shift in range(first, rows, first):
            db.execute(
                "insert into orders select id + %(n)s, (customer_id + %(n)s / 7) %% 1000000, status, %(n)s || email, "
                "note, country, quantity, amount, is_gift, ship_on + %(n)s / 86400, created_at + %(n)s * interval '1s',"
                " updated_at + %(n)s * interval '1s' from orders where id <= %(most)s order by id",
                {"n": shift, "most": min(first, rows - shift)},
            )
        db.execute("vacuum analyze orders")
        db.execute("checkpoint")
        return list(db.execute("select count(*), sum(id), sum(customer_id), sum(length(note)) from orders").fetchone())


def commands(url: str, into: str | None, folder: Path, peers: list[str], proxy: str) -> dict[str, tuple[Command, str]]:
    """Give each command with the table that it loads, into that Postgres or DuckDB. They run in an empty folder."""

    def written(name: str, settings: dict[str, Any]) -> str:
        (folder / name).write_text(json.dumps(settings))
        return shlex.quote(str(folder / name))

    source = {"database": {"url": url}, "dataset": "raw"}
    destination = {"url": into or f"duckdb:///{DATABASE}"}
    project = written("project", {"destinations": {"bench": destination}, "sources": {"db": source}})
    sync = f"cp {project} tapgate.yaml && exec {shlex.quote(str(TAPGATE))} sync"
    found: dict[str, tuple[Command, str]] = {"tapgate": (["bash", "-c", sync], "public_orders")}
    if "dlt" in peers:
        python = install_peer("dlt-connectorx", DLT)
        found["dlt (connectorx)"] = [python, HERE / "dlt_database.py", url, into or DATABASE], "orders"
    if "sling" in peers and (command := sling(url, into, folder, proxy)):
        found["sling"] = command, "orders"
    if "singer" in peers and not into:
        python = install_peer("tap-postgres", ["meltanolabs-tap-postgres==0.10.0"])
        tap, target = shlex.quote(str(python.with_name("tap-postgres"))), shlex.quote(str(install_target_duckdb()))
        tap += " --config " + written("tap.json", {"sqlalchemy_url": url, "filter_schemas": ["public"]})
        catalog = json.loads(subprocess.run(shlex.split(f"{tap} --discover"), capture_output=True, check=True).stdout)
        for entry in catalog["streams"][0]["metadata"]:
            entry["metadata"]["selected"] = True
        tap += " --catalog " + written("catalog.json", catalog)
        target += " --config " + written("target.json", TARGET_CONFIG)
        found["tap | target-duckdb"] = ["bash", "-o", "pipefail", "-c", f"{tap} | {target}"], "orders"
    return found


def sling(url: str, into: str | None, home: Path, proxy: str) -> Command | None:
    """Give its command. No setting stops its check for updates, so it gets a proxy that refuses every request."""
    try:
        packages = install_peer("sling", SLING).parent.parent
    except subprocess.CalledProcessError:
        packages = None
    if not packages or (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        print(f"Skipped Sling: it needs {' and '.join(SLING)} from PyPI, on Linux for x86-64.")
        return None
    [program] = packages.glob("lib/*/site-packages/sling_linux_amd64/bin/sling-linux-amd64")
    [duckdb] = packages.glob("lib/*/site-packages/duckdb_cli/duckdb")
    # It runs INSTALL json. That is built in, but DuckDB would download it unless a file has its name.
    extensions = home / ".duckdb" / "extensions" / f"v{SLINGS_DUCKDB}" / "linux_amd64"
    extensions.mkdir(parents=True, exist_ok=True)
    (extensions / "json.duckdb_extension").touch()
    settings = ["SLING_DISABLE_TELEMETRY=true", f"HOME={home}", f"DUCKDB_PATH={duckdb}"]
    settings += [f"{name}={proxy}" for name in ("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy")]
    settings += [f"{name}=127.0.0.1,localhost" for name in ("NO_PROXY", "no_proxy")]
    reading = ["--src-conn", f"{url}?sslmode=disable", "--src-stream", "public.orders"]
    # Its default way into DuckDB would download the httpfs extension.
    settings.append(f"DUCK={json.dumps({'type': 'duckdb', 'instance': DATABASE, 'copy_method': 'named_pipes'})}")
    target = f"{into}?sslmode=disable" if into else "DUCK"
    writing = ["--tgt-conn", target, "--tgt-object", "raw.orders", "--mode", "full-refresh"]
    return ["env", *settings, program, "run", *reading, *writing]


def main() -> None:
    parser = arguments(__doc__, rows=2_000_000)
    parser.add_argument("--peers", nargs="*", default=PEERS[:2], choices=PEERS, help="singer loads only DuckDB")
    parser.add_argument("--into", nargs="+", default=["duckdb", "postgres"], choices=["duckdb", "postgres"])
    parser.add_argument("--tenfold", action="store_true", help="ten times the rows, once and without peers")
    args = parser.parse_args()
    if args.tenfold:
        args.rows, args.repeats, args.peers = 10 * args.rows, 1, []
    with postgres_server(durable=True) as server, tempfile.TemporaryDirectory() as folder, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        totals = fill(server.url(), args.rows)
        with psycopg.connect(server.url(), autocommit=True) as db:
            db.execute("create database warehouse")
        for kind in args.into:
            into = server.url("warehouse") if kind == "postgres" else None
            stored = partial(inspect_postgres, into) if into else inspect
            runs = {
                name: partial(measure, command, Path(os.devnull), {table: totals}, stored)
                for name, (command, table) in commands(server.url(), into, Path(folder), args.peers, proxy).items()
            }
            title = f"{args.rows:,} rows from Postgres into {'Postgres' if into else 'DuckDB'}"
            print_table(title, in_turns(runs, args.repeats), args.repeats)


if __name__ == "__main__":
    main()
