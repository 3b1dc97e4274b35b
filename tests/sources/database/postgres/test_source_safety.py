"""Following a database leaves its tables writable, and no slot unmentioned."""

import json
import re

import psycopg
import pytest

from support.databases.replica import Replica
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.scopes import Range
from tapgate.pipeline.stored import set_state

only_newest = pytest.mark.parametrize("build", ["postgres-18"])
VISITS = """
    create table t (id int, week int, page text) partition by list (week);
    create table t1 partition of t for values in (1);
    alter table t1 replica identity full;
    insert into t values (1, 1, 'home')
"""
BOXES = """
    create table t (id int primary key, side int, area int generated always as (side * side) {});
    alter table t replica identity full;
    insert into t values (1, 2), (2, 3)
"""


def published(db):
    return [name for (name,) in db.execute("select prrelid::regclass::text from pg_publication_rel order by 1")]


def assert_equal(db, replica):
    assert replica.live("public_t") == db.execute("select * from t order by 1").fetchall()


def run_advice(db, error):
    db.execute(re.search(r"ALTER TABLE \S+ REPLICA IDENTITY \w+", str(error.value))[0])


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("create table t (id int, v text)", "no replica identity"),
        ("create table t (id int primary key, v text); alter table t replica identity nothing", "no replica identity"),
        ("create table t (id int primary key deferrable, v text)", "deferrable"),
        ("create unlogged table t (id int primary key, v text)", "unlogged"),
    ],
)
def test_a_table_that_cannot_be_followed_is_never_published(db, replica, slots, table, said):
    db.execute(table)
    with pytest.raises(ConfigError, match=said):
        replica.follow("t", keys=["id"])
    assert not slots()
    db.execute("insert into t values (1, 'a'); update t set v = 'b'")


def test_a_stored_generated_column_leaves_the_table_writable_even_if_it_comes_later(db, replica):
    db.execute(BOXES.format("stored"))
    replica.follow("t")
    db.execute("update t set side = 5 where id = 1; delete from t where id = 2")
    replica.sync()
    assert replica.live("public_t") == [(1, 5, 25)]
    db.execute("alter table t add twice int generated always as (2 * side) stored; update t set side = 6")
    replica.sync()
    assert replica.live("public_t") == [(1, 6, 36, 12)]


@only_newest
def test_a_virtual_column_in_the_identity_is_refused_with_sql_that_works(db, replica):
    db.execute(BOXES.format("virtual"))
    with pytest.raises(ConfigError, match="virtual generated column `area`") as error:
        replica.follow("t")
    db.execute("delete from t where id = 2")
    run_advice(db, error)
    replica.sync()
    db.execute("update t set side = 5")
    replica.sync()
    assert replica.live("public_t") == [(1, 5, 25)]


def test_a_new_partition_is_writable_and_none_of_its_rows_is_missed(db, replica):
    db.execute(VISITS)
    replica.follow("t", keys=["id"])
    db.execute("create table t2 (page text, week int, id int); alter table t attach partition t2 for values in (2)")
    db.execute("insert into t values (2, 2, 'home'); update t set page = 'cart'")
    with pytest.raises(ConfigError, match="t2 has no replica identity") as error:
        replica.sync()
    db.execute("update t set page = 'till'")
    run_advice(db, error)
    replica.sync()
    assert_equal(db, replica)
    db.execute("update t set week = 2 where id = 1; update t set page = 'exit' where id = 2")
    assert replica.sync().streams["public-t"].read == 3
    assert (replica.told.warnings, published(db)) == ([], ["t1", "t2"])
    assert_equal(db, replica)


def test_a_partition_that_was_out_of_the_publication_has_its_table_read_anew(db, replica, slots):
    db.execute(VISITS)
    replica.follow("t", keys=["id"])
    db.execute("alter publication {} drop table t1; update t set page = 'cart'".format(*slots()))
    replica.sync()
    assert "read anew" in replica.told.warnings[0]
    assert_equal(db, replica)


def test_a_followed_table_that_becomes_a_partition_of_another_feeds_both_streams(db, replica):
    db.execute("create table t (id int primary key) partition by range (id); create table u (id int primary key)")
    replica.follow("t", "u")
    db.execute("alter table t attach partition u default")
    replica.sync()
    db.execute("insert into t values (1)")
    replica.sync()
    assert replica.live("public_t") == replica.live("public_u") == [(1,)]


def test_a_publication_of_a_partitioned_table_is_replaced_by_one_of_its_partitions(db, replica, slots):
    db.execute(VISITS)
    replica.follow("t", keys=["id"])
    # As version 0.1.0 left it.
    db.execute(
        "alter publication {0} set table t; alter publication {0} set (publish_via_partition_root)".format(*slots())
    )
    state = replica.state()
    del state["bookmarks"]["public-t"]["stamps"]
    (state["bookmarks"]["public-t"]["published"],) = db.execute("select oid from pg_publication_rel").fetchone()
    set_state(replica.destination, "db", json.dumps(state))
    db.execute("insert into t values (2, 1, 'home')")
    replica.sync()
    assert_equal(db, replica)
    db.execute("delete from t where id = 1")
    assert replica.sync().streams["public-t"].read == 1
    assert_equal(db, replica)
    db.execute("create table t2 partition of t for values in (2); insert into t values (3, 2); update t set page = ''")


@only_newest
def test_a_publication_that_leaves_out_generated_columns_is_repaired_and_goes_on(db, replica, slots):
    db.execute(BOXES.format("stored"))
    replica.follow("t")
    db.execute("alter publication {} set (publish_generated_columns = none)".format(*slots()))  # as 0.1.0 made it
    db.execute("insert into t values (3, 4)")
    with pytest.raises(psycopg.errors.InvalidColumnReference):
        db.execute("update t set side = 5")
    assert replica.sync().streams["public-t"].read == 1
    assert_equal(db, replica)
    db.execute("update t set side = 5")
    assert replica.sync().streams["public-t"].read == 3
    assert_equal(db, replica)


def test_a_publication_that_another_source_left_is_repaired_and_a_users_own_is_not(db, replica):
    db.execute("create table t (id int); create table u (id int); insert into t values (1)")
    db.execute("create publication tapgate_old_0123456789ab for table t; create publication tapgate_mine for table u")
    replica.sync()
    db.execute("update t set id = 2")
    assert published(db) == ["u"]


def test_even_a_sync_that_fails_frees_a_table_that_has_lost_its_identity(db, replica):
    db.execute("create table a (id int primary key); create table t (id int primary key); insert into t values (1)")
    replica.follow("a", "t")
    db.execute("drop table a; alter table t drop constraint t_pkey")
    with pytest.raises(SourceError, match=r"public\.a is gone"):
        replica.sync()
    assert "Took t out of the publication" in replica.told.warnings[0]
    db.execute("update t set id = 2; alter table t add primary key (id)")
    replica.follow("t")
    assert_equal(db, replica)


def test_a_sync_of_another_stream_unpublishes_what_is_no_longer_selected(db, replica):
    db.execute(VISITS)
    db.execute("create table a (id int primary key); create table b (id int primary key)")
    replica.follow("a", "t", keys=["id"])
    replica.configure(select=["public-a", "public-b"], streams={"public-a": {"replication": "log_based"}})
    replica.sync(streams=["public-b"])
    assert published(db) == ["a"]


def test_every_sync_names_the_idle_slots_of_others_with_sql_that_drops_them(db, replica, slots, tmp_path_factory):
    db.execute("create table t (id int primary key)")
    db.execute("select pg_create_logical_replication_slot('not_ours', 'pgoutput')")
    replica.follow("t")
    replica.sync()
    assert not replica.told.warnings
    slot = replica.state()["bookmarks"]["public-t"]["slot"]
    db.execute("create table filler as select generate_series(1, 5000)")

    renamed = Replica(tmp_path_factory.mktemp("renamed"), replica.url)
    renamed.configure(select=["public-t"])
    for within in (None, Range("id", "1", "2")):
        renamed.sync(within=within)
        (warning,) = renamed.told.warnings
        assert re.search(rf"{slot} of the database {db.info.dbname} .* keep \d+ [kM]B of WAL.* leave it", warning)
    renamed.follow("t")
    (warning,) = renamed.told.warnings
    db.execute(warning[warning.index("SELECT pg_drop") :])
    renamed.sync()
    assert not renamed.told.warnings
    assert (len(slots()), published(db)) == (2, ["t"])
