"""Time a backlog of changes from Postgres and MySQL into DuckDB, beside Postgres's own decoding and Debezium.

usual        half inserts, 35% updates and 15% deletes of 12 columns; 100 to a transaction, in three statements
backlog      ten times as many
transaction  all in one transaction
statements   each change a statement of its own
large        no log: a first copy of rows of 1 MB
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psycopg
from into_duckdb import DATABASE, inspect
from timing import HERE, PEERS, TAPGATE, Command, Measure, arguments, in_turns, print_table, timed

sys.path.append(str(HERE.parent / "tests"))
from support.servers.mariadb import mariadb_server
from support.servers.postgres import postgres_server

PARTS = ["usual", "backlog", "transaction", "statements", "large"]
NO_INPUT = Path(os.devnull)
TABLE = """
    create table orders (
        id bigint primary key, customer_id bigint, status varchar(20), email varchar(200), note text,
        country varchar(2), quantity integer, amount numeric(12, 2), is_gift boolean, ship_on date,
        created_at {moment}, updated_at {moment}
    )
"""
INSERT = """
    insert into orders select
        k, mod(k * 7919, 1000003), case mod(k, 3) when 0 then 'new' else 'paid' end,
        concat('user', mod(k * 104729, 10000019), '@example.com'),
        case when mod(k, 5) > 0 then concat('note ', md5(concat(k))) end, case mod(k, 2) when 0 then 'DE' else 'JP' end,
        mod(k, 9), mod(k * 31, 100000) / 100.0, mod(k, 7) = 0, cast({moment} as date), {moment}, {moment}
    from (select n + {first} as k from numbers where n < {count}) as new_keys
"""
UPDATE = "update orders set status = 'shipped', quantity = quantity + 1, amount = amount + 1 where id between {} and {}"
DELETE = "delete from orders where id between {} and {}"
TOTALS = "select count(*), sum(id), sum(customer_id), sum(quantity), sum(amount), sum(length(note)) from {}"
DEBEZIUM = {
    "name": "bench",
    "topic.prefix": "bench",
    "database.hostname": "127.0.0.1",
    "database.password": "",
    "snapshot.mode": "no_data",
    "tombstones.on.delete": "false",
    "offset.storage.file.filename": "offsets",
    "offset.flush.interval.ms": 500,
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "poll.interval.ms": 10,
}

Run = Callable[[], Measure]


class Postgres:
    name, schema = "Postgres", "public"
    moment_type, moment = "timestamptz", "timestamptz '2024-01-01Z' + k * interval '1 second'"
    large_text = "(select string_agg(md5(concat(id, ' ', part)), '') from generate_series(1, 32768) part)"

    def __init__(self, stack: ExitStack) -> None:
        self.server = stack.enter_context(
            postgres_server("wal_level=logical", "max_replication_slots=50", durable=True)
        )
        self.url = self.server.url()
        self._db = stack.enter_context(psycopg.connect(self.url, autocommit=True, prepare_threshold=None))
        self.run("set synchronous_commit = off")

    def run(self, sql: str) -> Any:
        cursor = self._db.execute(sql)
        return cursor.fetchone() if cursor.description else None

    def settle(self) -> None:
        self.run("vacuum analyze")
        self.run("checkpoint")

    def new_slot(self, name: str) -> str:
        if not self.run("select 1 from pg_publication where pubname = 'peers'"):
            self.run("create publication peers for table orders")
        self.run(f"select pg_create_logical_replication_slot('{name}', 'pgoutput')")
        return name

    def own_decoding(self, folder: Path) -> Run:
        """Decode inside the server, which is the floor."""
        changes = (
            f"select data from pg_logical_slot_peek_binary_changes('{self.new_slot(folder.name)}', null, null, "
            "'proto_version', '1', 'publication_names', 'peers')"
        )
        copy = f"copy ({changes}) to '{os.devnull}' (format binary)"
        return partial(timed, [self.server.program("psql"), "-X", "-d", self.url, "-c", copy], NO_INPUT, folder)

    def pg_recvlogical(self, folder: Path) -> Run:
        """Decode over the replication protocol, as every reader must."""
        slot = self.new_slot(folder.name)

        def run() -> Measure:
            (end,) = self.run("select pg_current_wal_flush_lsn()::text")
            command: Command = [self.server.program("pg_recvlogical"), "-d", self.url, "-S", slot, "--start", "-E", end]
            options = ["-o", "proto_version=1", "-o", "publication_names=peers", "-F", "0", "-f", os.devnull]
            return timed([*command, *options], NO_INPUT, folder)

        return run

    def debezium_settings(self, folder: Path) -> dict[str, Any]:
        return {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.user": "postgres",
            "database.dbname": "postgres",
            "plugin.name": "pgoutput",
            "slot.name": self.new_slot(folder.name),
            "publication.name": "peers",
        }


class MySql:
    name, schema = "MySQL", "shop"
    moment_type, moment = "datetime(6)", "timestamp '2024-01-01 00:00:00' + interval k second"
    large_text = "repeat(md5(id), 32768)"

    def __init__(self, stack: ExitStack) -> None:
        self.server = stack.enter_context(mariadb_server("--innodb-buffer-pool-size=1G", build="mysql-8.4"))
        self.url = self.server.url("shop")
        self._cursor = stack.enter_context(self.server.connect()).cursor()
        self.run("create database shop")
        self.run("use shop")

    def run(self, sql: str) -> Any:
        self._cursor.execute(sql)
        return self._cursor.fetchone()

    def settle(self) -> None:
        self.run("flush tables orders for export")  # writes its pages out
        self.run("unlock tables")

    def debezium_settings(self, folder: Path) -> dict[str, Any]:
        return {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.user": "root",
            "database.server.id": 2,
            "database.connectionTimeZone": "UTC",
            "table.include.list": "shop.orders",
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": "history",
        }


Engine = Postgres | MySql


def create_numbers(db: Engine) -> None:
    db.run("create table numbers (n bigint primary key)")
    db.run("insert into numbers values " + ", ".join(f"({number})" for number in range(1000)))


def create_orders(db: Engine, rows: int) -> None:
    db.run(TABLE.format(moment=db.moment_type))
    for first in range(0, rows, 1000):
        db.run(INSERT.format(moment=db.moment, first=first, count=min(1000, rows - first)))


def statements(db: Engine, changes: int, part: str) -> Iterator[str]:
    """Change the table that `create_orders` has filled with half as many rows."""

    def spans(first: int, count: int) -> list[tuple[int, int]]:
        if part == "statements":
            return [(key, key) for key in range(first, first + count)]
        return [(first, first + count - 1)]

    yield "begin"
    for first in range(0, changes // 2, 50):
        for low, high in spans(changes // 2 + first, 50):
            yield INSERT.format(moment=db.moment, first=low, count=high - low + 1)
        yield from (UPDATE.format(*span) for span in spans(first, 35))
        yield from (DELETE.format(*span) for span in spans(first + 35, 15))
        if part != "transaction":
            yield from ("commit", "begin")
    yield "commit"


def tapgate(db: Engine, replication: str, folder: Path) -> Run:
    """Set a project up, with the first copy of a log-based table. The run checks what it has stored."""
    stream = f"{db.schema}-orders"
    source = {"database": {"url": db.url}, "dataset": "raw", "select": [stream]}
    source["streams"] = {stream: {"replication": replication}}
    project = {"destinations": {"bench": {"url": f"duckdb:///{folder / DATABASE}"}}, "sources": {"db": source}}
    (folder / "tapgate.yaml").write_text(json.dumps(project))
    stored = f"raw.{db.schema}_orders"
    if replication == "log_based":
        timed([TAPGATE, "sync"], NO_INPUT, folder)
        stored += " where _sdc_deleted_at is null"

    def run() -> Measure:
        measured = timed([TAPGATE, "sync"], NO_INPUT, folder)
        # In a process of its own, whose memory would otherwise count as that of every later run.
        with ProcessPoolExecutor(1) as process:
            (totals,) = process.submit(inspect, folder, [TOTALS.format(stored)]).result()
        if totals != db.run(TOTALS.format("orders")):
            sys.exit(f"Tapgate stored wrong rows from {db.name}")
        return measured

    return run


def install_debezium() -> str:
    """Give the class path."""
    folder, sources = PEERS / "debezium", HERE / "debezium"
    maven = ["mvn", "-q", "-B", "-f", sources / "pom.xml", "dependency:copy-dependencies"]
    subprocess.run([*maven, f"-DoutputDirectory={folder}"], check=True, stdout=sys.stderr)
    subprocess.run(["javac", "-proc:none", "-cp", f"{folder}/*", "-d", folder, sources / "Discard.java"], check=True)
    return f"{folder}{os.pathsep}{folder}/*"


def debezium(db: Engine, class_path: str, changes: int, folder: Path) -> Run:
    """Set the embedded engine up at the log's end. Its run fails unless it gets exactly those changes."""
    settings = DEBEZIUM | db.debezium_settings(folder) | {"database.port": db.server.port}
    (folder / "settings").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command: Command = ["java", "-cp", class_path, "Discard", "settings"]
    if isinstance(db, MySql):  # which has no slot to keep its place
        timed([*command, "0"], NO_INPUT, folder)
    return partial(timed, [*command, str(changes)], NO_INPUT, folder)


def readers_of(db: Engine, part: str, rows: int, class_path: str | None) -> dict[str, Callable[[Path], Run]]:
    readers: dict[str, Callable[[Path], Run]] = {}
    if isinstance(db, Postgres) and part != "large":
        readers["Postgres's own decoding"] = db.own_decoding
    if isinstance(db, Postgres) and part == "usual":
        readers["pg_recvlogical"] = db.pg_recvlogical
    readers[f"tapgate, {db.name}"] = partial(tapgate, db, "full_table" if part == "large" else "log_based")
    if class_path and part == "usual":
        readers[f"Debezium, {db.name}"] = partial(debezium, db, class_path, rows)
    return readers


def run_part(part: str, rows: int, engines: list[type[Engine]], class_path: str | None, repeats: int) -> None:
    with ExitStack() as stack:
        runs: dict[str, list[Run]] = {}  # one for each repeat, as a reader uses its backlog up
        for engine in engines:
            db = engine(stack)
            create_numbers(db)
            create_orders(db, rows if part == "large" else rows // 2)
            for name, set_up in readers_of(db, part, rows, class_path).items():
                folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(repeats)]
                runs[name] = [set_up(Path(folder)) for folder in folders]
            if part == "large":
                if isinstance(db, MySql):
                    db.run("alter table orders modify note longtext")
                db.run(f"update orders set note = {db.large_text}")
            else:
                for sql in statements(db, rows, part):
                    db.run(sql)
            db.settle()
        measures = in_turns({name: lambda left=left: left.pop()() for name, left in runs.items()}, repeats)
    print_table(f"{part}: {rows:,} {'rows' if part == 'large' else 'changes'} into DuckDB", measures, repeats)


def main() -> None:
    parser = arguments(__doc__, rows=1_000_000)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--large-rows", type=int, default=600)
    parser.add_argument("--sources", nargs="+", choices=["postgres", "mysql"], default=["postgres", "mysql"])
    parser.add_argument("--peers", nargs="*", choices=["debezium"], default=["debezium"], help="needs Java and Maven")
    args = parser.parse_args()
    if args.rows % 100:
        parser.error("--rows must be a multiple of 100")
    engines = [{"postgres": Postgres, "mysql": MySql}[name] for name in args.sources]
    class_path = install_debezium() if args.peers else None
    for part in args.parts:
        rows = {"backlog": 10 * args.rows, "large": args.large_rows}.get(part, args.rows)
        run_part(part, rows, engines, class_path, 1 if part == "backlog" else args.repeats)


if __name__ == "__main__":
    main()
