import duckdb
import pytest

pytestmark = pytest.mark.parametrize("build", ["postgres-18"])


def spoil(replica, sql):
    with duckdb.connect(replica.path / "warehouse.duckdb") as warehouse:
        warehouse.execute(sql)


@pytest.mark.parametrize(
    ("key", "columns", "settings"),
    [("day", "primary key", {}), ("day", "", {}), ("code", "", {}), ("day", "primary key", {"write": "append"})],
)
def test_what_the_next_increment_brings_is_left_to_it_and_the_rest_is_repaired(db, replica, key, columns, settings):
    db.execute(f"create table t (id int {columns}, day date, code text)")
    db.execute("insert into t values (1, '2024-01-01', 'a'), (2, '2024-01-02', 'b'), (3, '2024-01-02', 'b')")
    replica.configure(streams={"public-t": {"replication_key": key, **settings}})
    replica.sync()
    spoil(replica, "delete from db.public_t where id = 2")
    assert replica.verify(repair=True) == {"public-t": (1, 0, 0)}

    db.execute("insert into t values (4, '2024-01-02', 'b'), (5, '2024-01-03', 'c'), (6, null, null)")
    assert replica.verify(repair=True) == {"public-t": (0, 0, 0)}
    assert replica.verification.streams["public-t"].changed == 3
    replica.sync()
    assert replica.live("public_t", "id") == [(id,) for id in range(1, 7)]


def test_a_log_excuses_a_truncate_and_not_a_table_that_is_gone(db, replica):
    db.execute("create table t (id int primary key); insert into t values (1), (2)")
    replica.follow("t")
    db.execute("truncate t; insert into t values (3)")
    assert replica.verify() == {"public-t": (0, 0, 0)}
    assert replica.verification.streams["public-t"].is_to_be_read_anew
    spoil(replica, "drop table db.public_t")
    assert replica.verify() == {"public-t": (1, 0, 0)}


def test_it_makes_no_slot_for_a_stream_that_is_yet_to_be_followed(db, replica, slots):
    db.execute("create table t (id int primary key)")
    replica.sync()
    db.execute("insert into t values (1)")
    replica.configure(streams={"public-t": {"replication": "log_based"}})
    assert replica.verify() == {"public-t": (1, 0, 0)}
    assert (slots(), db.execute("select from pg_publication").fetchall()) == ({}, [])
