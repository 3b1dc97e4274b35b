"""Each test has a database and a project, on the oldest and the newest Postgres. Parametrize `build` for others."""

import secrets

import psycopg
import pytest

from support.databases.replica import Replica
from support.harness import wait_until
from support.servers.builds import is_installed
from support.servers.postgres import postgres_server

BUILDS = ["postgres-13", "postgres-18"]
if not any(map(is_installed, BUILDS)):
    BUILDS.append("postgres")  # the system's own


@pytest.fixture(params=BUILDS)
def build(request):
    return request.param


@pytest.fixture
def server(running, build):
    return running(postgres_server, build)


@pytest.fixture
def db(server):
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"create database {name}")
        with psycopg.connect(server.url(name), autocommit=True) as db:
            yield db
        in_use = "select 1 from pg_replication_slots where active"
        wait_until(lambda: not admin.execute(in_use).fetchone(), "the server has noticed that its readers are gone")
        admin.execute("select pg_drop_replication_slot(slot_name) from pg_replication_slots where not active")
        admin.execute(f"drop database {name} with (force)")  # quick while its files are not yet on disk


@pytest.fixture
def replica(server, db, tmp_path):
    replica = Replica(tmp_path, server.url(db.info.dbname))
    replica.configure()
    return replica


@pytest.fixture
def slots(db):
    """Give the confirmed position of each slot."""
    query = "select slot_name, confirmed_flush_lsn - '0/0' from pg_replication_slots where database = %s"
    return lambda: dict(db.execute(query, [db.info.dbname]).fetchall())
