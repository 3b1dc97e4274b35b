"""Partitions come and go, and only their own rows are read or deleted."""

import json

import pytest

from tapgate.core.errors import SourceError

# Every layout gets the rows 1 to 6, with their day of January and their `kind`.
ROWS = """
    insert into t select n, date '2024-01-01' + n - 1, (array['a', 'it''s', null])[n % 3 + 1], 0
    from generate_series(1, 6) n
"""
BY_DAY = """range (day);
    create table p partition of t for values from (minvalue) to ('2024-01-03');
    create table q partition of t for values from ('2024-01-03') to ('2024-01-05')"""
WITH_REST = f"{BY_DAY}; create table rest partition of t default"
BY_ID = """range (id);
    create table p partition of t for values from (-5) to (2);
    create table q partition of t for values from (10) to (20);
    create table r partition of t for values from (3) to (5); create table rest partition of t default"""
BY_KIND = """list (kind);
    create table p partition of t for values in ('it''s', null); create table rest partition of t default"""
BY_HASH = """hash (id);
    create table p partition of t for values with (modulus 2, remainder 0);
    create table q partition of t for values with (modulus 2, remainder 1)"""
BY_TWO = """range (id, n);
    create table p partition of t for values from (0, 0) to (3, 1); create table rest partition of t default"""
NESTED = """list (kind);
    create table a partition of t for values in ('a') partition by range (id);
    create table p partition of a for values from (0) to (5); create table q partition of a default;
    create table rest partition of t default partition by hash (id);
    create table r partition of rest for values with (modulus 2, remainder 0);
    create table s partition of rest for values with (modulus 2, remainder 1)"""
NEW = "create table new (like t); insert into new values (7, '2024-03-01', 'a', 0)"
MARCH = "for values from ('2024-03-01') to (maxvalue)"
# The layout, the statements between two syncs, and how many rows the second may read.
CHANGES = {
    "attached": (WITH_REST, f"{NEW}; alter table t attach partition new {MARCH}", 1),
    "created": (WITH_REST, f"create table new partition of t {MARCH}; insert into t values (7, '2024-03-01')", 1),
    "came and went": (
        WITH_REST,
        f"create table new partition of t {MARCH}; update t set day = '2024-03-01' where id = 1; drop table new",
        1,
    ),
    "dropped": (WITH_REST, "update t set n = 1 where id in (1, 3); drop table p", 1),
    "detached": (WITH_REST, "alter table t detach partition q; update q set n = 1", 0),
    "detached and back": (
        WITH_REST,
        "alter table t detach partition q; update q set day = '2024-03-01'; "
        f"alter table t attach partition q {MARCH}; insert into t values (7, '2024-01-03')",
        4,
    ),
    "truncated": (
        WITH_REST,
        "insert into t values (7, '2024-01-03'); truncate q; insert into t values (8, '2024-01-04')",
        2,
    ),
    "all truncated": (WITH_REST, "truncate t; insert into t values (8, '2024-01-04')", 1),
    "vacuumed": (WITH_REST, "vacuum full t", 0),
    "the default of a range": (BY_ID, "drop table rest", 0),
    "a list with null": (BY_KIND, "drop table p", 0),
    "the default of a list": (BY_KIND, "drop table rest", 0),
    "two columns": (BY_TWO, "drop table p", 0),
    "a sub-partition": (NESTED, "drop table p", 0),
    "a partition with its own": (NESTED, "drop table a", 0),
    "a hash below a list": (NESTED, "truncate r", "select count(*) from rest"),
    "a hash": (BY_HASH, "drop table p", "select count(*) from t"),
}


def run(db, statements):
    for statement in statements.split(";"):
        db.execute(statement)
    leaves = db.execute("select relid::text from pg_partition_tree('t') where isleaf").fetchall()
    for (name,) in leaves:
        db.execute(f"alter table {name} replica identity full")


def make(db, layout):
    run(db, f"create table t (id int, day date, kind text, n int) partition by {layout}; {ROWS}")


def sync(replica):
    return replica.sync().streams["public-t"].read


def assert_equal(db, replica, columns="id, day, kind, n"):
    assert replica.live("public_t", columns) == db.execute(f"select {columns} from t order by id").fetchall()


@pytest.mark.parametrize(("layout", "statements", "read"), CHANGES.values(), ids=CHANGES)
def test_only_the_rows_of_changed_partitions_are_read(db, replica, layout, statements, read):
    make(db, layout)
    replica.follow("t", keys=["id"])
    run(db, statements)
    assert sync(replica) == (read if isinstance(read, int) else db.execute(read).fetchone()[0])
    assert_equal(db, replica)
    updated = db.execute("update t set n = -1").rowcount
    assert sync(replica) == updated
    assert_equal(db, replica)


@pytest.mark.parametrize(
    "settings", [{"exclude": ["kind"]}, {"transforms": [{"field": "kind", "type": "MASK-HIDDEN"}]}], ids=str
)
def test_the_bounds_of_a_hidden_column_are_not_stored_and_its_partition_still_goes(db, replica, settings):
    make(db, BY_KIND)
    replica.follow("t", keys=["id"], **settings)
    assert "it''s" not in json.dumps(replica.state())
    db.execute("drop table p")
    replica.sync()
    assert_equal(db, replica, "id")


def test_a_partition_goes_though_its_column_is_stored_as_another_type(db, replica):
    make(db, WITH_REST)
    replica.follow("t", keys=["id"], columns={"day": "text"})
    db.execute("drop table p")
    replica.sync()
    assert_equal(db, replica, "id")


def test_an_appended_table_gets_only_the_rows_of_a_new_partition(db, replica):
    make(db, WITH_REST)
    replica.follow("t", keys=["id"], write="append")
    run(db, f"drop table p; {NEW}; alter table t attach partition new {MARCH}")
    replica.sync()
    assert replica.live("public_t", "id") == [(id,) for id in range(1, 8)]


def test_a_truncated_partition_is_remembered_by_a_run_that_could_not_read_it(db, replica, server):
    make(db, WITH_REST)
    replica.follow("t", keys=["id"])
    db.execute("truncate q")
    db.execute("select pg_create_physical_replication_slot('s' || n) from generate_series(2, 10) n")  # none is left
    with pytest.raises(SourceError, match="all replication slots are in use"):
        replica.sync()
    db.execute("select pg_drop_replication_slot('s2')")
    assert sync(replica) == 0
    assert_equal(db, replica)


def test_a_row_that_moves_to_a_new_partition_as_it_is_published_stays(db, replica):
    make(db, WITH_REST)
    replica.follow("t", keys=["id"])
    run(db, f"create table new partition of t {MARCH}")
    db.execute("""
        create function move() returns event_trigger language plpgsql
        as $$ begin update t set day = '2024-03-01' where id = 1; end $$;
        create event trigger moving on ddl_command_start when tag in ('ALTER PUBLICATION') execute function move()
    """)
    for _ in range(2):
        replica.sync()
        assert_equal(db, replica)
