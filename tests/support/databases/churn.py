"""Random writes to a database while its syncs start, are killed and resume. The SQL suits Postgres and MySQL."""

import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb

from support.harness import PATIENCE_SECONDS

TABLES = ("left_rows", "right_rows", "late_rows")
COLUMNS = "id, amount, note, day, body"
_IDS = 300


def churn(replica, connection, schema, seed, rounds=6):
    """`connection` is a DB-API one in autocommit mode. Ends by comparing every value."""
    cursor, chance = connection.cursor(), random.Random(seed)
    for table in TABLES:
        cursor.execute(
            f"create table {table} (id integer primary key, amount decimal(38, 10), note text, day date, body text)"
        )
    writer = _Writer(cursor, random.Random(seed))
    for _ in range(60):
        writer.transaction()

    ends = []
    for number in range(rounds):
        streams = {f"{schema}-{table}": {"replication": "log_based"} for table in TABLES[: 2 + (number >= rounds // 2)]}
        deletes = ("soft", "hard")[seed % 2]
        replica.configure(select=list(streams), streams=streams, deletes=deletes, checkpoint={"rows": 200})
        # In turns: killed at a commit, killed at any moment, and left to end.
        steps, seconds = [(chance.randrange(1, 4), None), (10**6, chance.uniform(0.1, 1)), (10**6, None)][number % 3]
        ends.append(_run(replica.path, writer, steps, seconds))
    assert set(ends) == {0, -signal.SIGKILL}

    replica.sync()
    for table in TABLES:
        cursor.execute(f"select {COLUMNS} from {table} order by id")
        assert replica.live(f"{schema}_{table}", COLUMNS) == list(cursor.fetchall()), table
    _verify_while_busy(replica, _Writer(cursor, chance, truncates=False), schema)


def _verify_while_busy(replica, writer, schema):
    """Only the row that is spoilt here counts, though the source goes on changing."""
    with duckdb.connect(replica.path / "warehouse.duckdb") as db:
        db.execute(f"insert into db.{schema}_{TABLES[0]} (id) values (-1)")
    for _ in range(20):
        writer.transaction()
    state, has_ended = replica.state(), threading.Event()

    def write():
        while not has_ended.wait(0.005):
            writer.transaction()

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            found = replica.verify(repair=True)
        finally:
            has_ended.set()
        writing.result()
    assert [found[f"{schema}-{table}"] for table in TABLES] == [(0, 1, 0), (0, 0, 0), (0, 0, 0)]
    assert all(stream.changed for stream in replica.verification.streams.values())
    assert replica.state() == state
    replica.sync()
    assert set(replica.verify().values()) == {(0, 0, 0)}
    assert not any(stream.changed for stream in replica.verification.streams.values())


def _run(folder, writer, steps, seconds):
    command = [sys.executable, Path(__file__).with_name("replica.py"), str(steps)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            for _ in range(40):
                writer.transaction()
            process.stdout.readline()
            if seconds is not None:
                threading.Timer(seconds, process.kill).start()
            for _ in range(150):
                if process.poll() is None:
                    writer.transaction()
                    time.sleep(0.005)
            return process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()


class _Writer:
    def __init__(self, cursor, chance, truncates=True):
        self._cursor, self._chance, self._truncates = cursor, chance, truncates

    def transaction(self):
        chance, execute = self._chance, self._cursor.execute
        if chance.random() < 0.004 and self._truncates:
            execute(f"truncate table {chance.choice(TABLES)}")
        execute("begin")
        for _ in range(chance.randint(1, 6)):
            self._statement(chance.choice(TABLES))
        execute("rollback" if chance.random() < 0.1 else "commit")

    def _statement(self, table):
        chance, execute = self._chance, self._cursor.execute
        execute(f"select id from {table} order by id")
        ids = [id for (id,) in self._cursor.fetchall()]
        free = chance.choice(sorted(set(range(_IDS + len(ids))) - set(ids)))
        kind = chance.choice(["insert"] * 3 + ["update", "several", "move", "delete"]) if ids else "insert"
        id, values = chance.choice(ids or [0]), self._values()
        if kind == "insert":
            execute(f"insert into {table} values (%s, %s, %s, %s, %s)", (free, *values.values()))
        elif kind == "update":
            column = chance.choice(list(values))
            execute(f"update {table} set {column} = %s where id = %s", (values[column], id))
        elif kind == "several":
            execute(f"update {table} set note = %s where id between %s and %s", (values["note"], id, id + 20))
        elif kind == "move":
            execute(f"update {table} set id = %s where id = %s", (free, id))
        else:
            execute(f"delete from {table} where id = %s", (id,))

    def _values(self):
        chance = self._chance
        values = {
            "amount": Decimal(f"{chance.randrange(1 - 10**38, 10**38)}e-10"),
            "note": "".join(chance.choices("aZ ,'\"\\\n\r\té", k=chance.randrange(6))),
            "day": date(2020, 1, 1) + timedelta(days=chance.randrange(-9999, 9999)),
            "body": chance.randbytes(chance.choice([4, 3000])).hex(),  # Postgres stores the long ones out of line
        }
        return {name: None if chance.random() < 0.15 else value for name, value in values.items()}
