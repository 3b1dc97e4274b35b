"""A table's stream holds the rows of the tables that inherit from it, as a SELECT of it does."""

import pytest

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.core.scopes import Range
from tapgate.sources.database.postgres import connection

FAMILY = """
    create table t (id int primary key, n int);
    create schema _timescaledb_internal;
    create table _timescaledb_internal.chunk () inherits (t);
    create table child (extra text) inherits (t);
    create table grandchild () inherits (child);
    insert into _timescaledb_internal.chunk values (1, 10);
    insert into child values (2, 20);
    insert into grandchild values (3, 30)
"""
INCREMENTAL = {"select": ["public-t"], "streams": {"public-t": {"replication_key": "n"}}}


def assert_equal(db, replica):
    assert replica.live("public_t") == db.execute("select * from t order by 1, 2").fetchall()


def test_a_whole_table_and_its_ranges_keep_every_row_whether_or_not_keys_repeat(db, replica):
    db.execute(FAMILY)
    assert list(replica.sync().streams) == ["public-child", "public-grandchild", "public-t"]
    assert replica.live("public_t") == [(1, 10), (2, 20), (3, 30)]
    db.execute("insert into child values (1, 11), (2, 20)")
    with pytest.raises(SourceError, match="--full-refresh"):
        replica.sync()
    replica.sync(full_refresh=True)
    assert_equal(db, replica)
    for id in ("1", "3"):  # the first repeats and the second does not
        db.execute(f"update t set n = n + 100 where id = {id}")
        replica.sync(streams=["public-t"], within=Range("id", id, id))
        assert_equal(db, replica)
    db.execute("delete from only child")
    replica.sync()
    assert_equal(db, replica)

    db.execute("insert into child values (1, 11)")
    replica.configure(streams={"public-t": {"keys": ["id"]}})
    with pytest.raises(SourceError, match="merging them would lose some"):
        replica.sync(full_refresh=True)


def test_an_increment_merges_until_keys_repeat_and_is_then_read_whole(db, replica):
    db.execute(FAMILY)
    replica.configure(**INCREMENTAL)
    replica.sync()
    db.execute("update t set n = 40 where id = 1")
    assert replica.sync().streams["public-t"].read == 1
    db.execute("delete from t where id = 3")
    replica.sync(within=Range("n", "25", "35"))
    assert_equal(db, replica)

    db.execute("insert into grandchild values (2, 50)")
    with pytest.raises(SourceError, match=r"now share a key \(id\).*--full-refresh"):
        replica.sync()
    assert replica.live("public_t") == [(1, 40), (2, 20)]
    replica.sync(full_refresh=True)
    assert_equal(db, replica)
    for change in ("update grandchild set n = 60", "delete from grandchild"):
        db.execute(change)
        replica.sync()
        assert "reads and replaces all" in replica.told.warnings[0]
        assert_equal(db, replica)


@pytest.mark.parametrize("key", ["primary key", ""])
def test_an_increment_that_has_not_read_children_before_reads_their_rows_behind_its_bookmark(db, replica, key):
    db.execute(f"create table t (id int {key}, n int); insert into t values (1, 10), (2, 20)")
    replica.configure(**INCREMENTAL)
    replica.sync()
    db.execute("create table child () inherits (t); insert into child values (3, 5)")
    replica.sync()
    assert replica.sync().streams["public-t"].read == 0
    assert_equal(db, replica)


def test_keys_of_a_catalog_from_before_the_first_child_lose_no_row(db, replica):
    db.execute("create table t (id int primary key, n int); insert into t values (1, 10)")
    replica.source.discover(Observer())
    db.execute("create table child () inherits (t); insert into child values (1, 11)")
    with pytest.raises(SourceError, match="--full-refresh"):
        replica.sync()
    replica.sync(full_refresh=True)
    assert_equal(db, replica)


def test_a_child_rewritten_as_the_snapshot_begins_is_not_read_as_empty(db, replica, monkeypatch):
    db.execute(FAMILY)
    replica.configure(select=["public-t"])
    rows, rewrites = connection.PgConnection.rows, ["alter table child alter extra type int using 1"]

    def racing(link, query, *values):
        if query.startswith("SELECT FROM") and rewrites:
            rows(link, "SELECT 1")  # which takes the snapshot
            db.execute(rewrites.pop())
        return rows(link, query, *values)

    monkeypatch.setattr(connection.PgConnection, "rows", racing)
    replica.sync()
    assert not rewrites
    assert_equal(db, replica)


def test_a_followed_table_is_refused_once_it_has_a_child_which_stays_writable(db, replica):
    db.execute("create table t (id int primary key, n int)")
    replica.follow("t")
    db.execute("create table child () inherits (t); insert into child values (1, 10)")
    with pytest.raises(ConfigError, match=r"other tables inherit from public\.t"):
        replica.sync()
    db.execute("update t set n = 11; delete from child")


@pytest.mark.parametrize("hiding", ["public-t", "public-grandchild"])
def test_a_column_that_one_of_the_family_hides_is_not_loaded_by_another(db, replica, hiding):
    db.execute(FAMILY)
    streams = {hiding: {"exclude": ["n"]}}
    replica.configure(select=["public-child"], streams=streams)
    with pytest.raises(ConfigError, match=f"shares rows with `{hiding}`.*`n`"):
        replica.sync()
    replica.configure(select=["public-child"], streams=streams, exclude=["n"])
    replica.sync()
    assert replica.live("public_child") == [(2, None), (3, None)]
