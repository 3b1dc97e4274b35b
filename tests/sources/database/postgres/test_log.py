"""Log-based streams, and what they leave on the server."""

import json
import random

import dagster as dg
import psycopg
import pytest

from support.databases.churn import churn
from support.databases.replica import Replica
from support.seeds import seeds
from support.sensors import Daemon
from support.servers.postgres import PASSWORD, postgres_server
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import ConfigError, ContractError, SourceError
from tapgate.core.scopes import Range
from tapgate.pipeline.stored import set_state

LARGE = random.Random(0).randbytes(8000).hex()


def make(db, *tables):
    for table in tables:
        db.execute(f"create table {table} (id int primary key, v text); insert into {table} values (1, 'a'), (2, 'b')")


def assert_equal(db, replica, *tables):
    for table in tables:
        assert replica.live(f"public_{table}") == db.execute(f"select * from {table} order by 1").fetchall(), table


def positions(replica):
    return [mark["lsn"] for mark in replica.state()["bookmarks"].values()]


@seeds(1)
def test_random_writes_and_kills_end_equal(db, replica, seed):
    churn(replica, db, "public", seed)


def test_changes_truncates_and_a_later_stream_arrive_once(db, replica):
    make(db, "t", "later")
    replica.follow("t")
    db.execute("insert into t values (3, 'c'); update t set id = 9 where id = 1; delete from t where id = 2")
    db.execute("update later set v = 'before its snapshot'")
    report = replica.follow("t", "later")
    assert (report.streams["public-t"].read, report.streams["public-later"].read) == (4, 2)
    assert replica.rows("select id, v from db.public_t where _sdc_deleted_at notnull order by 1") == [
        (1, "a"),
        (2, "b"),
    ]
    db.execute("insert into t values (4, 'gone'); truncate t; insert into t values (3, 'back')")
    report = replica.sync()
    assert (report.streams["public-t"].read, report.streams["public-later"].read) == (2, 0)
    assert_equal(db, replica, "t", "later")


@pytest.mark.parametrize(("identity", "missing"), [("default", "keep"), ("default", "clear"), ("full", "keep")])
def test_large_values_that_an_update_leaves_alone_are_kept(db, replica, identity, missing):
    db.execute("create table t (id int primary key, n int, body text, twice int generated always as (2 * n) stored)")
    db.execute(f"alter table t replica identity {identity}")
    db.execute("insert into t select generate_series(1, 3), 0, %s", [LARGE])
    replica.follow("t", missing_fields=missing)
    db.execute("update t set n = 1 where id = 1; update t set id = 20 where id = 2")
    db.execute("update t set id = 30 where id = 3; update t set id = 31, n = 5 where id = 30")
    replica.sync()
    assert replica.live("public_t") == [(1, 1, LARGE, 2), (20, 0, LARGE, 0), (31, 5, LARGE, 10)]


def test_a_large_value_comes_back_with_a_row_that_a_range_removed(db, replica):
    db.execute("create table t (id int primary key, n int, body text)")
    db.execute("insert into t values (1, 1, %s)", [LARGE])
    replica.follow("t", deletes="hard")
    db.execute("update t set n = 50")
    replica.sync(streams=["public-t"], within=Range("n", "0", "9"))
    replica.sync()
    assert replica.live("public_t") == [(1, 50, LARGE)]


def test_a_large_value_outlasts_its_bad_record_and_its_row(db, replica):
    db.execute("create table t (id int primary key, due date, body text)")
    db.execute("insert into t values (1, 'infinity', %s), (2, null, %s)", [LARGE, LARGE])
    replica.follow("t", contract={"types": "freeze-and-discard"})
    db.execute("update t set due = null; delete from t where id = 2")
    replica.follow("t")
    assert replica.rows("select id, body from db.public_t order by id") == [(1, LARGE), (2, LARGE)]


def test_replay_does_not_bring_back_a_truncated_row(db, replica):
    db.execute("create table t (id int primary key, due date)")
    replica.follow("t")
    db.execute("insert into t values (1, 'infinity'); truncate t; insert into t values (2, 'infinity')")
    replica.follow("t", contract={"types": "freeze-and-discard"})
    replica.follow("t")
    replica.source.replay(replica.destination, replica.told, BadRecordFilter())
    assert replica.live("public_t", "id") == [(2,)]


RENAME_AND_HASH = [{"field": "v", "type": "RENAME", "to": "x"}, {"field": "x", "type": "HASH", "key": False}]


@pytest.mark.parametrize("hiding", [{"transforms": RENAME_AND_HASH}, {"exclude": ["v"]}])
def test_a_hidden_column_is_not_loaded_under_a_new_name(db, replica, hiding):
    make(db, "t")
    db.execute("create table staff (v text)")
    replica.follow("t", **hiding)
    db.execute("alter table t rename v to w")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"new `w` may be the hidden `v`|No stream has the field `x`"):
            replica.sync()
        replica.source.discover(replica.told)
    assert "w" not in [name for name, *_ in replica.rows("describe db.public_t")]


@pytest.mark.parametrize("hiding", [{"transforms": RENAME_AND_HASH}, {"exclude": ["V*"]}])
def test_a_new_column_beside_a_hidden_one_needs_no_discovery(db, replica, hiding):
    make(db, "t")
    replica.follow("t", **hiding)
    db.execute("alter table t add w int; update t set w = id")
    replica.sync()
    assert replica.live("public_t", "w") == [(1,), (2,)]


def test_a_hidden_column_is_not_loaded_when_a_new_one_takes_its_name(db, replica):
    make(db, "t")
    replica.follow("t", exclude=["v"])
    db.execute("alter table t rename v to v_old; alter table t add v text")
    for _ in range(2):
        with pytest.raises(ConfigError, match="`v_old`"):
            replica.sync()
        replica.source.discover(replica.told)
    replica.follow("t", exclude=["v"], not_hidden=["v_old"])
    replica.follow("t", exclude=["v"])
    assert replica.live("public_t", "count(v_old)") == [(2,)]


def test_a_table_is_read_anew_only_for_what_the_log_does_not_tell(db, replica):
    make(db, "t")
    replica.follow("t")
    db.execute("insert into t values (3, 'c'); alter table t add w int; update t set w = 1 where id = 1")
    assert replica.sync().streams["public-t"].read == 2
    assert_equal(db, replica, "t")
    for change in ("add x int default 7", "alter w type bigint using 5"):
        db.execute(f"delete from t where id = (select max(id) from t); alter table t {change}")
        replica.sync()
        assert "read anew" in replica.told.warnings[0]
        assert_equal(db, replica, "t")


def test_the_slot_follows_commits_only_and_moves_while_the_tables_are_idle(db, replica, slots):
    make(db, "t", "other")
    replica.follow("t")
    (start,) = slots().values()
    db.execute("insert into other values (3, 'c')")
    replica.sync()
    (idle,) = slots().values()
    assert start < idle == min(positions(replica))

    db.execute("insert into t values (3, 'c')")
    stop = {
        "contract": "freeze-and-raise",
        "columns": {"v": "integer"},
        "streams": {"public-t": {"replication": "log_based"}},
    }
    replica.configure(**stop)
    with pytest.raises(ContractError):
        replica.sync(full_refresh=True)
    assert list(slots().values()) == [idle]
    replica.follow("t")
    assert_equal(db, replica, "t")


def test_a_run_that_fails_later_leaves_the_slot_at_the_stream_furthest_behind(db, replica, slots):
    make(db, "t", "later")
    db.execute("create view z as select 1 / (id - id) as v from t")
    replica.follow("t")
    db.execute("update t set v = 'new'")
    replica.configure(streams={f"public-{table}": {"replication": "log_based"} for table in ("t", "later")})
    with pytest.raises(SourceError, match="division by zero"):
        replica.sync()
    assert list(slots().values()) == [min(positions(replica))] != [max(positions(replica))]
    replica.follow("t", "later")
    assert_equal(db, replica, "t", "later")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ("select pg_replication_slot_advance('{}', pg_current_wal_lsn())", "ahead of the stored"),
        ("select pg_drop_replication_slot('{}')", "is gone"),
    ],
)
def test_a_gap_in_the_log_fails_and_its_way_out_works(db, replica, slots, damage, said):
    make(db, "t")
    replica.follow("t")
    db.execute("delete from t where id = 1")
    db.execute(damage.format(*slots()))
    with pytest.raises(SourceError, match=f"{said}.*--full-refresh"):
        replica.sync()
    replica.sync(full_refresh=True)
    db.execute("insert into t values (5, 'e')")
    replica.sync()
    assert_equal(db, replica, "t")


def test_an_earlier_state_is_refused(db, replica):
    make(db, "t")
    replica.follow("t")
    earlier = replica.state()
    db.execute("delete from t")
    replica.sync()
    set_state(replica.destination, "db", json.dumps(earlier))
    with pytest.raises(SourceError, match="ahead of the stored"):
        replica.sync()


def test_projects_keep_apart_and_give_up_what_they_no_longer_follow(db, replica, slots, tmp_path_factory, server):
    make(db, "t", "u")
    user = f"user_{db.info.dbname}"
    db.execute(f"create user {user} replication password '{PASSWORD}'; grant create on database {user[5:]} to {user}")
    db.execute(f"alter table t owner to {user}")
    other = Replica(tmp_path_factory.mktemp("other"), server.url(db.info.dbname, user))
    replica.follow("t", "u")
    other.follow("t")
    db.execute("delete from t where id = 1")
    replica.follow("t")
    other.sync()
    assert_equal(db, other, "t")
    assert db.execute("select tablename from pg_publication_tables").fetchall() == [("t",)] * 2
    replica.configure()
    replica.sync()
    assert list(slots()) == [other.state()["bookmarks"]["public-t"]["slot"]]


def test_the_sensor_shows_the_slots_lag(db, replica, project):
    make(db, "t")
    replica.follow("t")
    db.execute("insert into t select generate_series(3, 300), %s", [LARGE])
    with dg.instance_for_test() as instance:
        daemon = Daemon(project, instance)
        result = daemon.tick("db_state")
    assert all("postgres" in spec.kinds for spec in daemon.definitions().resolve_all_asset_specs())
    (lag,) = (event.metadata["slot_lag_bytes"] for event in result.asset_events if "slot_lag_bytes" in event.metadata)
    assert lag.value > 298 * len(LARGE)
    assert "MB of log" in result.skip_message


def test_a_low_wal_level_and_a_lost_log_name_the_way_out(tmp_path, build):
    with postgres_server(durable=True, build=build) as server:
        replica = Replica(tmp_path, server.url())
        with psycopg.connect(server.url(), autocommit=True) as db:
            make(db, "t")
            with pytest.raises(ConfigError, match="ALTER SYSTEM SET wal_level = logical"):
                replica.follow("t")
            db.execute("alter system set wal_level = logical")
            db.execute("alter system set max_slot_wal_keep_size = 0")
        server.stop()
        server.start()
        replica.sync()
        with psycopg.connect(server.url(), autocommit=True) as db:
            for step in ("delete from t where id = 1", "select pg_switch_wal()", "checkpoint") * 2:
                db.execute(step)
            with pytest.raises(SourceError, match=r"has lost its log.*--full-refresh"):
                replica.sync()
            replica.sync(full_refresh=True)
            assert_equal(db, replica, "t")
