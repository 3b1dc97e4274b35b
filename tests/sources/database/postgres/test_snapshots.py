"""Snapshots on several connections, and those that go on after a break."""

import threading

import psycopg
import pytest

from support.databases.snapshots import Watcher, sync_watched
from support.harness import wait_until
from support.servers.postgres import PASSWORD

ROWS = 4000
newest = pytest.mark.parametrize("build", ["postgres-18"])


def fill(db, name="t", key="id int", value="n", order="n"):
    names = ", ".join(column.split()[0] for column in key.split(", "))
    db.execute(f"create table {name} ({key}, v int, primary key ({names}))")
    db.execute(f"insert into {name} select {value}, n from generate_series(1, {ROWS}) n order by {order}")


def configure(replica, *tables, rows=5000, **settings):
    replica.configure(streams={f"public-{name}": settings for name in tables}, checkpoint={"rows": rows})


def connections(db):
    ours = "application_name = 'tapgate' and backend_type = 'client backend' and datname = current_database()"
    return db.execute(f"select count(*) from pg_stat_activity where {ours}").fetchone()[0]


def assert_equal(db, replica, table="t", columns="id, v"):
    assert replica.live(f"public_{table}", columns) == sorted(db.execute(f"select {columns} from {table}").fetchall())


@pytest.mark.parametrize("replication", ["full_table", "log_based"])
def test_tables_with_any_key_are_read_on_four_connections_as_of_one_moment(db, replica, replication):
    keys = {
        "sparse": ("id bigint", "n::bigint * n * n * n * n"),
        "texts": ("id text", "'it''s \\ ü ' || n"),
        "uuids": ("id uuid", "md5(n::text)::uuid"),
        "skewed": ("tenant text, id int", "(n / 3900)::text, n"),
    }
    for name, (key, value) in keys.items():
        fill(db, name, key, value, order="md5(n::text)")
    db.execute("create table parted (id int primary key, v int) partition by hash (id)")
    for number in range(3):
        db.execute(f"create table p{number} partition of parted for values with (modulus 3, remainder {number})")
    db.execute(f"insert into parted select n, n from generate_series(1, {ROWS}) n")
    tables = [*keys, "parted"]
    configure(replica, *tables, rows=7000, replication=replication)
    watcher = Watcher(lambda: [db.execute(f"delete from {t} where v % 2 = 0") for t in tables], lambda: connections(db))

    assert set(sync_watched(replica.source, watcher).values()) == {ROWS}

    assert max(watcher.seen) == 4
    assert watcher.expected[0] == {f"public-{name}": ROWS for name in tables}
    for name in tables:
        assert replica.live(f"public_{name}", "v") == [(n,) for n in range(1, ROWS + 1)]


@newest
def test_a_small_job_takes_one_connection(db, replica):
    fill(db)
    watcher = Watcher(look=lambda: connections(db))
    replica.source.discover(watcher)
    wait_until(lambda: not connections(db), "discovery's connection has gone")
    sync_watched(replica.source, watcher)
    assert set(watcher.seen) == {1}


@newest
def test_a_limit_on_connections_only_means_fewer(db, server, replica):
    fill(db)
    user = f"{db.info.dbname}_reader"
    db.execute(f"create user {user} password '{PASSWORD}' connection limit 2; grant select on t to {user}")
    replica.url = server.url(db.info.dbname, user)
    configure(replica, "t")
    replica.sync()
    assert_equal(db, replica)


@newest
def test_no_helper_waits_behind_an_alter_that_waits_for_the_snapshot(db, replica):
    fill(db)
    configure(replica, "t")
    with psycopg.connect(replica.url, autocommit=True) as other:
        alter = threading.Thread(target=other.execute, args=["alter table t add column w int"])

        def queue_it():
            alter.start()
            wait_until(lambda: db.execute("select 1 from pg_locks where not granted").fetchone(), "the ALTER waits")

        sync_watched(replica.source, Watcher(queue_it))
        alter.join()
    assert_equal(db, replica)
