"""After each successful sync the live rows are the source's, whatever writes, DDL and kills came before.

Each side is read by the test's own SQL, and then compared again by `verify`. A failure prints the history.
"""

import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psycopg
import pytest

from support.databases import replica as replica_module
from support.databases.replica import Replica
from support.harness import PATIENCE_SECONDS
from support.histories import FileHistory, MySqlHistory, PostgresHistory
from support.seeds import seeds
from support.servers.mariadb import mariadb_server
from support.servers.postgres import postgres_server

ROUNDS = 12


def killed_sync(replica, chance):
    command = [sys.executable, Path(replica_module.__file__), str(chance.randrange(3))]
    done = subprocess.run(command, cwd=replica.path, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr


def play(history, replica, chance):
    replica.configure(**history.settings, deletes=chance.choice(["soft", "hard"]), checkpoint={"rows": 20})
    for number in range(ROUNDS):
        history.change()
        if number % 4 == 1:
            print("-- a sync is killed")
            killed_sync(replica, chance)
            history.change()
        print("-- sync")
        replica.sync()
        for table, (columns, rows) in history.contents().items():
            assert Counter(replica.live(table, ", ".join(columns))) == Counter(rows), table
        assert set(replica.verify().values()) == {(0, 0, 0)}, replica.verification
        assert not any(found.changed for found in replica.verification.streams.values()), replica.verification


@pytest.mark.server
@seeds(2)
def test_postgres(tmp_path, seed):
    chance = random.Random(seed)
    with postgres_server() as server, psycopg.connect(server.url(), autocommit=True) as db:
        play(PostgresHistory(db, chance), Replica(tmp_path, server.url()), chance)


@pytest.mark.server
@seeds(2)
def test_mysql(tmp_path, seed):
    chance = random.Random(seed)
    with mariadb_server(build=("mysql-8.4", "mariadb")[seed % 2]) as server, server.connect() as db:
        play(MySqlHistory(db, chance), Replica(tmp_path, server.url("shop")), chance)


@pytest.mark.e2e
@seeds(2)
def test_files(tmp_path, seed):
    chance = random.Random(seed)
    replica = Replica(tmp_path, None)
    play(FileHistory(replica, chance), replica, chance)
