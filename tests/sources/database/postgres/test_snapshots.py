"""Snapshots on several connections, and those that go on after a break."""

import threading

import psycopg
import pytest

from support.databases.replica import Replica
from support.databases.snapshots import Watcher, break_off, rows_sent, sync_watched
from support.harness import wait_until
from support.servers.postgres import PASSWORD, postgres_server
from tapgate.core.errors import ConfigError, ContractError

ROWS = 4000
newest = pytest.mark.parametrize("build", ["postgres-18"])


def fill(db, name="t", key="id int", value="n", order="n"):
    names = ", ".join(column.split()[0] for column in key.split(", "))
    db.execute(f"create table {name} ({key}, v int, primary key ({names}))")
    db.execute(f"insert into {name} select {value}, n from generate_series(1, {ROWS}) n order by {order}")


def configure(replica, *tables, rows=5000, **settings):
    streams = {f"public-{name}": settings for name in tables}
    replica.configure(select=list(streams), streams=streams, checkpoint={"rows": rows})


def read_as_plain_user(db, server, replica, options=""):
    user = f"{db.info.dbname}_reader"
    db.execute(f"create user {user} password '{PASSWORD}' {options}; grant select on t to {user}")
    replica.url = server.url(db.info.dbname, user)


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
    read_as_plain_user(db, server, replica, "connection limit 2")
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


CHANGES = """
    update t set v = -v where id in (5, 3500); delete from t where id in (6, 3600);
    update t set id = 9000 where id = 7; update t set id = -1 where id = 3700
"""


@pytest.mark.parametrize("settings", [{}, {"replication_key": "v"}], ids=["full_table", "incremental"])
def test_a_resumed_snapshot_reads_only_the_rest_and_the_parts_that_have_changed(db, server, replica, settings):
    fill(db)
    read_as_plain_user(db, server, replica)
    configure(replica, "t", rows=900, **settings)
    break_off(replica.source, commits=3)
    db.execute("update t set v = -v where id = 1500")  # in the second part
    break_off(replica.source, commits=1)
    db.execute("delete from t where id = 5")

    assert 900 < rows_sent(replica.source) <= ROWS - 2 * 900

    assert_equal(db, replica)


@pytest.mark.parametrize("write", ["merge", "history"])
def test_a_resumed_log_based_snapshot_keeps_all_its_parts_and_replays_the_log(db, replica, write):
    fill(db)
    configure(replica, "t", rows=1000, replication="log_based", write=write)
    break_off(replica.source, commits=2)
    db.execute(CHANGES)

    assert rows_sent(replica.source) == ROWS - 2000 - 2 + 1

    current = "_tapgate_valid_to" if write == "history" else "_sdc_deleted_at"
    stored = replica.rows(f"select id, v from db.public_t where {current} is null order by id")
    assert stored == db.execute("select id, v from t order by id").fetchall()


@newest
def test_the_slot_waits_for_an_unfinished_snapshot_while_other_streams_go_on(db, replica):
    fill(db, "other")
    fill(db)
    replica.follow("other")
    configure(replica, "other", "t", rows=1000, replication="log_based")
    break_off(replica.source, commits=2)
    db.execute(f"{CHANGES}; delete from other where id = 1; create table child () inherits (t)")
    with pytest.raises(ConfigError, match="inherit"):
        replica.sync()
    assert_equal(db, replica, "other")
    db.execute("drop table child")

    assert rows_sent(replica.source) < ROWS / 2

    assert_equal(db, replica)


@newest
@pytest.mark.parametrize(
    ("replication", "change"),
    [
        ("full_table", "alter type mood rename value 'ok' to 'fine'"),
        ("log_based", "alter table t alter v type bigint using v + 1"),
        (
            "log_based",
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots; delete from t where id = 1",
        ),
    ],
)
def test_a_snapshot_starts_again_after_a_change_that_its_parts_would_miss(db, replica, replication, change):
    fill(db)
    db.execute("create type mood as enum ('ok'); alter table t add mood mood default 'ok'")
    configure(replica, "t", rows=1000, replication=replication)
    break_off(replica.source, commits=2)
    for statement in change.split("; "):
        db.execute(statement)

    assert rows_sent(replica.source) >= ROWS - 1

    assert_equal(db, replica, columns="id, v, mood")


@newest
def test_no_note_shows_a_masked_key(db, replica):
    fill(db, key="id text", value="'secret' || n")
    configure(
        replica, "t", rows=900, replication="log_based", transforms=[{"field": "id", "type": "HASH", "key": False}]
    )
    break_off(replica.source, commits=2)

    assert "secret" not in repr(replica.destination.read_source("db"))
    assert rows_sent(replica.source) <= ROWS - 2 * 900
    assert replica.live("public_t", "v") == [(n,) for n in range(1, ROWS + 1)]


@newest
def test_the_rest_of_a_table_is_not_read_once_its_stream_has_failed(db, replica):
    db.execute("create table t (id int primary key, v numeric, pad text); create table u as select 1 as id")
    db.execute("insert into t select n, 'NaN', repeat('x', 20000) from generate_series(1, 10000) n")
    replica.configure(checkpoint={"rows": 500}, streams={"public-t": {"contract": {"types": "freeze-and-raise"}}})
    watcher = Watcher()

    with pytest.raises(ContractError):
        sync_watched(replica.source, watcher)

    assert {"public-t": 10000} not in watcher.expected  # which is told at a table's end
    assert replica.live("public_u") == [(1,)]


@newest
def test_a_standby_is_read_on_several_connections_and_resumed(build, tmp_path):
    with postgres_server(build=build) as primary:
        with psycopg.connect(primary.url(), autocommit=True) as db:
            fill(db)
        with (
            postgres_server(build=build, primary=primary) as standby,
            psycopg.connect(standby.url(), autocommit=True) as db,
        ):
            replica = Replica(tmp_path, standby.url())
            configure(replica, "t", rows=900)
            break_off(replica.source, commits=1)
            watcher = Watcher(look=lambda: connections(db))

            assert sync_watched(replica.source, watcher)["public-t"] <= ROWS - 900

            assert max(watcher.seen) >= 4
            assert_equal(db, replica)
