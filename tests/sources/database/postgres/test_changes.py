"""Changes of values, keys and tables that are easy to copy wrongly."""

from dataclasses import replace
from decimal import Decimal

import psycopg
import pytest

from tapgate.core.events import ChangeBatch
from tapgate.core.report import Observer
from tapgate.core.settings import CheckpointSettings
from tapgate.formats.batches import BATCH_BYTES
from tapgate.sources.database.base import DatabaseSettings, FollowedStream
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.postgres.session import connect

LARGE = "(select string_agg(md5(n::text), '') from generate_series(1, 500) n)"  # too random to stay inside its row
# What is done before the snapshot, what after it, and the columns that must then be equal.
CASES = {
    "large_value_inserted_and_updated": ("", f"insert into t values (3, 0, {LARGE}); update t set n = 5", "id, n, v"),
    "large_array_under_full_identity": (
        f"alter table t replica identity full, add tags text[]; update t set tags = array[{LARGE}, 'b']",
        "update t set n = 5",
        "id, n, tags",
    ),
    "part_of_a_key": ("alter table t drop constraint t_pkey, add primary key (id, n)", "update t set n = 8", "id, n"),
    "volatile_default": ("", "alter table t add zone text default md5(random()::text)", "id, zone"),
    "renamed_column": ("", "alter table t rename v to w; insert into t values (3, 3, 'c')", "id, w"),
    "twenty_megabytes": (
        "update t set v = repeat('lark ', 4200000) where id = 1",
        "update t set v = repeat('wren ', 4200000) where id = 2",
        "id, md5(v)",
    ),
}


@pytest.mark.parametrize(("before", "after", "columns"), CASES.values(), ids=CASES)
def test_the_copy_ends_equal(db, replica, before, after, columns):
    db.execute("create table t (id int primary key, n int, v text); insert into t values (1, 1, 'a'), (2, 2, 'b')")
    db.execute(before)
    replica.follow("t")
    db.execute(after)
    replica.sync()
    assert replica.live("public_t", columns) == db.execute(f"select {columns} from t order by 1").fetchall()


def test_a_log_that_is_routed_by_a_field_moves_whole_rows_and_deletes_them(db, replica):
    db.execute("create table t (id int primary key, kind text, v text)")
    db.execute(f"insert into t values (1, 'a', {LARGE}), (2, 'a', 'x'), (3, 'b', 'y'), (4, 'a', 'z')")
    replica.follow("t", route={"table": "t_{kind}"})
    db.execute("update t set kind = 'b' where id = 1; delete from t where id in (2, 3)")
    replica.sync()
    rows = replica.live("t_b", "id, kind, v") + replica.live("t_a", "id, kind, v")
    assert rows == db.execute("select * from t order by id").fetchall()


def test_a_decimal_whose_scale_grows_keeps_every_digit(db, replica):
    db.execute("create table t (id int primary key, rate numeric(6, 2)); insert into t values (1, 4.25)")
    replica.follow("t")
    db.execute("alter table t alter rate type numeric(12, 5); insert into t values (2, 0.00125)")
    replica.sync()
    rows = replica.live("public_t", "id, concat(*columns('^rate'))")
    assert [(id, Decimal(rate)) for id, rate in rows] == db.execute("select * from t order by id").fetchall()


def test_a_transaction_that_commits_late_is_caught_by_lookback(db, replica):
    db.execute("create table t (id int primary key, seen timestamptz default now())")
    replica.configure(streams={"public-t": {"replication_key": "seen", "lookback": "10m"}})
    with psycopg.connect(replica.url) as slow:
        slow.execute("insert into t values (1)")
        db.execute("insert into t values (2)")
        replica.sync()
    replica.sync()
    assert replica.live("public_t", "id") == [(1,), (2,)]


def test_a_row_moves_between_partitions_whose_columns_are_in_different_orders(db, replica):
    db.execute("create table t (id int primary key, a text, b int) partition by range (id)")
    db.execute("create table low partition of t for values from (0) to (10)")
    db.execute("create table high (b int, a text, id int primary key)")
    db.execute("alter table t attach partition high for values from (10) to (20)")
    replica.follow("t")
    db.execute("insert into t values (1, 'one', 10), (12, null, 120), (3, 'three', null)")
    db.execute("update t set id = 11 where id = 1; update t set id = 1 where id = 12; delete from t where id = 3")
    replica.sync()
    assert replica.live("public_t", "id, a, b") == [(1, None, 120), (11, "one", 10)]


def test_json_that_nests_too_deep_is_loaded_as_text(db, replica):
    deep = "[" * 2000 + "]" * 2000
    db.execute("create table t (id int primary key, doc json)")
    for id in (1, 4):
        db.execute("insert into t values (%s, %s), (%s, null), (%s, ' [ 1 ]')", [id, deep, id + 1, id + 2])
        replica.follow("t")
    assert [doc for _, doc in replica.live("public_t", "id, doc")] == [f'"{deep}"', None, "[1]"] * 2


@pytest.mark.parametrize("route", ["snapshot", "log"])
def test_large_rows_come_in_bounded_batches(db, replica, route):
    db.execute("create table t (id int primary key, body text)")
    fill = "insert into t select n, repeat('x', 1000000) from generate_series(1, 40) n"
    with connect(DatabaseSettings(replica.url), Observer()) as session:
        (table,) = session.tables()
        log, stream = (
            session.log("bounded", []),
            FollowedStream("t", table, table.columns, table.keys, None, whole_rows=False),
        )
        log.open([table.name], is_resumed=False)
        log.admit(stream)
        log.prepare([stream])
        stream = replace(stream, position={**log.end(), **log.stamps(stream)})
        db.execute(fill)
        if route == "snapshot":
            batches = [ChangeBatch.of("t", rows) for rows in session.rows(table, table.columns, None)]
        else:
            log.open([table.name], is_resumed=True)
            log.prepare([stream])
            events = log.changes([stream], log.end(), BatchLimits(CheckpointSettings(), 2), None)
            batches = [event for event in events if isinstance(event, ChangeBatch)]
    assert sum(batch.count for batch in batches) == 40
    assert max(batch.nbytes for batch in batches) <= BATCH_BYTES
