"""`write: history` of a table that is followed in the log."""

import pytest

from support.databases.snapshots import break_off

pytestmark = pytest.mark.parametrize("build", ["postgres-18"])

VERSIONS = "select id, v, _tapgate_valid_from, _tapgate_valid_to from db.public_t order by id, _tapgate_valid_from"


def test_each_transaction_is_one_version_as_of_its_commit(db, replica):
    def commit(sql):
        """Give the server's time before and after it commits."""
        with db.transaction():
            db.execute(sql)
            (before,) = db.execute("select clock_timestamp()").fetchone()
        return before, db.execute("select clock_timestamp()").fetchone()[0]

    db.execute("create table t (id int primary key, v text, big text); alter table t alter big set storage external")
    db.execute("insert into t select id, 'a', repeat('x', 5000) from generate_series(1, 3) id")
    replica.follow("t", write="history")
    spans = [
        commit("update t set v = 'never seen' where id = 1; update t set v = 'b' where id = 1"),
        commit("update t set v = v; update t set v = 'c' where id = 1"),
        commit("update t set id = 4 where id = 2"),
        commit("delete from t where id = 3"),
    ]
    replica.sync()
    assert replica.verify() == {"public-t": (0, 0, 0)}
    spans.append(commit("truncate t"))
    replica.sync()

    def number(time):
        return next((number for number, (low, high) in enumerate(spans, 1) if low <= time <= high), 0)

    found = [(id, v, number(start), number(end)) for id, v, start, end in replica.rows(VERSIONS)]
    assert found == [(1, "a", 0, 1), (1, "b", 1, 2), (1, "c", 2, 5), (2, "a", 0, 3), (3, "a", 0, 4), (4, "a", 3, 5)]
    assert replica.rows("select distinct length(big) from db.public_t") == [(5000,)]


def test_a_resumed_snapshot_has_no_versions_of_the_changes_that_its_later_parts_had(db, replica):
    db.execute("create table t (id int primary key, v text); insert into t select generate_series(1, 2000), 'a'")
    replica.configure(streams={"public-t": {"replication": "log_based", "write": "history"}}, checkpoint={"rows": 1000})
    break_off(replica.source, commits=1)
    for value in "bcd":
        db.execute("update t set v = %s where id in (1, 2000)", [value])
        if value == "c":
            replica.sync()
    replica.sync()
    versions = "select id, string_agg(v, '' order by _tapgate_valid_from) from db.public_t where id in (1, 2000)"
    assert replica.rows(f"{versions} group by id order by id") == [(1, "abcd"), (2000, "cd")]


@pytest.mark.parametrize("deletes", ["soft", "hard"])
def test_a_large_value_follows_its_row_through_keys_that_it_has_left_again(db, replica, deletes):
    db.execute("create table t (id int primary key, v text); alter table t alter v set storage external")
    db.execute("insert into t values (3, repeat('x', 5000))")
    replica.follow("t", write="history", deletes=deletes)
    for change in ("id = 2", "id = 1", "v = repeat('y', 5000)", "id = 3"):
        db.execute(f"update t set {change}")
    replica.sync()
    found = replica.rows("select id, v[-1] from db.public_t order by _tapgate_valid_from")
    assert found == [(3, "x"), (2, "x"), (1, "x"), (1, "y"), (3, "y")][0 if deletes == "soft" else -1 :]
    assert not replica.told.warnings


def test_a_key_that_comes_again_after_a_truncation_has_a_gap_unless_in_one_transaction(db, replica):
    db.execute("create table t (id int primary key, v text); insert into t values (1, 'a')")
    replica.follow("t", write="history")
    db.execute("begin; truncate t; insert into t values (1, 'a'); commit")
    db.execute("truncate t")
    db.execute("insert into t values (1, 'a')")
    replica.sync()
    (_, _, _, gone), (_, _, back, end) = replica.rows(VERSIONS)
    assert gone < back and end is None


@pytest.mark.parametrize("settings", [{}, {"contract": {"types": "freeze-and-discard"}}, {"nesting": "tables"}])
def test_large_values_are_as_of_each_change_where_whole_rows_are_needed(db, replica, settings):
    db.execute("create table t (id int primary key, n int, v text); alter table t alter v set storage external")
    db.execute("insert into t values (1, 0, repeat('x', 5000))")
    replica.follow("t", write="history", **settings)
    for change in ("n = 1", "v = repeat('y', 5000)", "n = 2", "id = 2", "v = repeat('z', 5000)", "id = 3"):
        db.execute(f"update t set {change}")
    replica.sync()
    assert replica.rows("select string_agg(v[-1], '' order by _tapgate_valid_from) from db.public_t") == [("xxyyyzz",)]


def test_generated_values_are_as_of_each_change(db, replica):
    db.execute("""
        create table t (
            id int primary key, n int, body text, "Word" text collate "C", secret text,
            half numeric(5, 1) generated always as (n / 2.0),
            head text generated always as (left(body, 1)),
            whole text generated always as (left(body, 1) || n),
            loud text generated always as (upper("Word") || length(secret))
        );
        alter table t alter body set storage external;
        insert into t values (1, 1, repeat('x', 5000), 'éa', 's')
    """)
    replica.follow("t", write="history", exclude=["secret"])
    source = "select half, head, whole, loud from t"
    had = db.execute(source).fetchall()
    for changes in (["n = 2", "n = null", "n = 3, secret = 'ss'"], ["body = repeat('y', 5000)", "n = 4", "id = 2"]):
        for change in changes:
            db.execute(f"update t set {change}")
            had += db.execute(source).fetchall()
        if "id = 2" in changes:
            db.execute("delete from t")
        replica.sync()
    assert replica.rows("select half, head, whole, loud from db.public_t order by _tapgate_valid_from") == had
    assert not replica.told.warnings


def test_the_changes_before_a_new_column_with_a_default_keep_their_versions(db, replica):
    db.execute("create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'a')")
    replica.follow("t", write="history")
    db.execute("update t set v = 'b' where id = 1")
    db.execute("alter table t add n int default 3")
    db.execute("update t set v = 'c' where id = 1")
    replica.sync()
    found = replica.rows("select id, v, n from db.public_t order by id, _tapgate_valid_from")
    assert found == [(1, "a", None), (1, "b", None), (1, "c", 3), (2, "a", None), (2, "a", 3)]


def test_a_large_value_follows_its_key_in_the_replay_over_a_resumed_snapshot(db, replica):
    db.execute("create table t (id int primary key, v text); alter table t alter v set storage external")
    db.execute("insert into t values (1, repeat('x', 5000)); insert into t select generate_series(2, 2000), 'a'")
    replica.configure(streams={"public-t": {"replication": "log_based", "write": "history"}}, checkpoint={"rows": 1000})
    break_off(replica.source, commits=1)
    for change in ("id = 0", "id = -1", "v = repeat('y', 5000)"):
        db.execute(f"update t set {change} where id < 2")
    replica.sync()
    found = replica.rows("select id, v[-1] from db.public_t where id < 2 order by _tapgate_valid_from")
    assert found == [(1, "x"), (0, "x"), (-1, "x"), (-1, "y")]
