"""What the log does not tell reaches the copy too, at the cost of only the rows that may have changed."""

import json

import psycopg
import pytest

from support.databases.replica import Replica
from tapgate.core.errors import ConfigError, SourceError
from tapgate.pipeline.stored import set_state

TABLE = """
    create type mood as enum ('paid', 'unpaid', 'on "hold"'); create domain feeling as mood;
    create type pair as (mood mood, n int);
    create table t (id int primary key, n int, v varchar(9), mood feeling, moods mood[], pair pair);
    insert into t values (1, 1, 'a', 'paid', null, null), (2, 2, 'b', 'unpaid', '{unpaid,paid}', null),
        (3, 3, 'c', 'unpaid', array['on "hold"'::mood], null), (4, 4, 'd', null, null, '(paid,1)'),
        (5, 5, 'e', null, null, null)
"""
COLUMNS = "id, n, v, mood::text, moods::text[], pair::text"
ALL = 5
TWIN = "create table twin (like t including all); insert into twin select * from t where id > 1; update twin set n = 0"
# The statements between two syncs, and how many rows the second may read.
CHANGES = {
    "using": ("alter table t alter n type int using n * 100", ALL),
    "vacuum full": ("vacuum full t; cluster t using t_pkey; update t set n = 0 where id = 1", 1),
    "an alter that changes no value": ("alter table t alter n set default 3, alter v type text", 0),
    "such an alter, and vacuum full": ("alter table t alter n set not null; vacuum full t", 0),
    "narrower text": ("alter table t alter v type varchar(3) using v || 'x'", ALL),
    "a label": ("alter type mood rename value 'paid' to 'settled'", 3),
    "an escaped label": ("""alter type mood rename value 'on "hold"' to 'held'""", 1),
    "a new label": ("alter type mood add value 'due'; update t set mood = 'due', moods = '{due}' where id = 5", 1),
    "a new label, renamed": (
        "alter type mood add value 'due'; update t set moods = '{due}'; alter type mood rename value 'due' to 'late'",
        ALL,
    ),
    "a composite type": ("alter type pair add attribute more int", ALL),
    "dropped and added": ("alter table t drop v; alter table t add v text; update t set v = 'x' where id = 1", ALL),
    "renamed and back": ("alter table t rename n to m; update t set m = 9; alter table t rename m to n", ALL),
    "made again": (f"{TWIN}; drop table t; create table t (like twin including all); insert into t table twin", 4),
    "swapped": (f"{TWIN}; alter table t rename to old; alter table twin rename to t; delete from old", 4),
    "out of the publication": ("alter publication SLOT drop table t; delete from t where id = 1", 4),
    "without the publication": ("drop publication SLOT; delete from t where id = 1", 4),
    "a namesake": (
        "create schema other; create table other.t (like t including all); insert into other.t table t; "
        "alter publication SLOT add table other.t; alter table other.t alter n type int using 0; "
        "update other.t set v = 'x'; truncate other.t; drop table other.t",
        0,
    ),
}


def run(db, statements):
    for statement in statements.split("; "):
        db.execute(statement)


def sync(replica):
    return replica.sync().streams["public-t"].read


def assert_equal(db, replica, columns="*"):
    ours = "columns('^[a-z]')" if columns == "*" else columns
    assert replica.live("public_t", ours) == db.execute(f"select {columns} from t order by 1").fetchall()


@pytest.mark.parametrize(("statements", "read"), CHANGES.values(), ids=CHANGES)
def test_the_copy_is_mended_and_goes_on(db, replica, slots, statements, read):
    db.execute(TABLE)
    replica.follow("t")
    run(db, statements.replace("SLOT", *slots()))
    assert sync(replica) == read
    assert_equal(db, replica, COLUMNS)
    db.execute("update t set n = 50 where id = 5")
    assert sync(replica) == 1
    assert_equal(db, replica, COLUMNS)


@pytest.mark.parametrize(
    ("statements", "read"),
    [
        ("alter table t add w text default md5(random()::text); alter table t alter w drop default", 2),
        ("alter table t add w text default 'x'; alter table t alter w drop default", 2),
        ("alter table t add w text default 'x'; alter table t alter w drop default; vacuum full t", 2),
        ("alter table t add new text; update t set new = 'x'; alter table t rename new to w", 2),
        ("alter table t add w text; update t set w = 'x'; alter table t drop w; alter table t add w text", 2),
        ("alter table t add w text; alter table t alter w set default 'x'", 0),
    ],
)
def test_old_rows_get_their_values_of_a_new_column(db, replica, statements, read):
    run(db, "create table t (id int primary key) partition by list (id); create table rest partition of t default")
    db.execute("insert into t values (1), (2)")
    replica.follow("t")
    run(db, statements)
    assert sync(replica) == read
    assert_equal(db, replica)


@pytest.mark.parametrize("build", ["postgres-18"])
def test_a_generated_column_gets_the_values_of_its_new_expression(db, replica):
    run(db, "create table t (id int primary key, n int generated always as (id) stored); insert into t values (1)")
    replica.follow("t")
    db.execute("alter table t alter n set expression as (id + 6)")
    replica.sync()
    assert replica.live("public_t") == [(1, 7)]


def test_a_table_that_has_no_large_values_is_read_for_using_and_not_for_vacuum_full(db, replica):
    run(db, "create table t (id int primary key, n int); insert into t values (1, 12)")
    replica.follow("t")
    db.execute("vacuum full t")
    assert sync(replica) == 0
    db.execute("alter table t alter n type int using n * 100")
    replica.sync()
    assert replica.live("public_t") == [(1, 1200)]


def test_a_renamed_label_of_a_key_leaves_no_old_row(db, replica):
    run(db, "create type mood as enum ('a'); create table t (id mood primary key); insert into t values ('a')")
    replica.follow("t")
    db.execute("alter type mood rename value 'a' to 'b'")
    replica.sync()
    assert replica.live("public_t") == [("b",)]


@pytest.mark.parametrize(
    ("settings", "dropped"), [({}, None), ({"nesting": "flatten"}, None), ({"missing_fields": "keep"}, "a")]
)
def test_a_dropped_column_is_null_unless_kept_and_one_added_again_is_new(db, replica, settings, dropped):
    run(db, "create table t (id int primary key, v text); insert into t values (1, 'a')")
    replica.follow("t", **settings)
    db.execute("alter table t drop v")
    assert sync(replica) == ("nesting" in settings)
    assert (replica.live("public_t"), sync(replica)) == ([(1, dropped)], 0)
    db.execute("alter table t add v text")
    replica.sync()
    assert replica.live("public_t") == [(1, None)]


def test_a_hidden_column_is_not_loaded_while_it_has_the_name_of_another(db, replica):
    run(db, "create table t (id int primary key, v text, pin text); insert into t values (1, 'a', 'secret')")
    streams = {"public-t": {"replication": "log_based", "write": "append", "exclude": ["pin"]}}
    replica.configure(streams=streams)
    replica.sync()
    db.execute("alter table t alter pin type text using pin || '!'")
    assert sync(replica) == 0
    swap = "alter table t rename v to x; alter table t rename pin to v; alter table t rename x to pin"
    run(db, f"{swap}; insert into t values (2, 'b', 'secret'); {swap}")
    replica.sync()
    assert set(replica.live("public_t")) == {(1, "a"), (2, "b")}


def test_a_table_that_is_swapped_in_does_not_show_a_hidden_column_under_another_name(db, replica):
    run(db, "create table t (id int primary key, pin text); create table twin (id int primary key, code text)")
    replica.follow("t", exclude=["pin"])
    run(db, "insert into twin values (1, 'secret'); drop table t; alter table twin rename to t")
    with pytest.raises(ConfigError, match="`code` may be the hidden `pin`"):
        replica.sync()
    assert replica.live("public_t") == []


@pytest.mark.parametrize("key", ["primary key deferrable", "unique deferrable", ""])
def test_a_key_that_shifts_loses_no_row(db, replica, key):
    run(db, f"create table t (id int {key}, v text); alter table t replica identity full")
    db.execute("insert into t values (1, 'a'), (2, 'b'), (3, 'c')")
    replica.follow("t", keys=["id"])
    there_and_on = "begin; update t set id = 3 where id = 2; update t set id = 9 where v = 'a'; commit"
    for shift in ("update t set id = id + 1", there_and_on.replace(";", "; set constraints all deferred;", 1)):
        run(db, shift)
        replica.sync()
        assert_equal(db, replica)


@pytest.mark.parametrize("build", ["postgres-18"])
def test_a_shift_that_is_decoded_in_several_batches_loses_no_row(db, replica):
    run(db, "create table t (id int primary key deferrable, v text); alter table t replica identity full")
    db.execute("insert into t select n, n || repeat('x', 500000) from generate_series(1, 40) n")
    replica.follow("t", deletes="hard")
    db.execute("update t set id = id + 3")
    replica.sync()
    assert_equal(db, replica, "id, md5(v)")


@pytest.fixture
def encoded(server, db, tmp_path):
    """Give a database of that encoding, as a connection that sends bytes as they are, and its replica."""
    name = f"{db.info.dbname}_encoded"

    def make(encoding):
        db.execute(f"create database {name} encoding '{encoding}' locale 'C' template template0")
        return psycopg.connect(server.url(name), autocommit=True), Replica(tmp_path, server.url(name))

    return make


def test_a_stray_byte_is_one_bad_record(encoded):
    old, replica = encoded("SQL_ASCII")
    with old:
        old.execute("create table t (id int primary key, v text, tags text[])")
        for id in (1, 11):  # by the snapshot, and by the log
            old.execute(rf"insert into t values ({id}, E'Ren\303\251', '{{a}}'), ({id + 1}, E'Ren\351', null)")
            old.execute(rf"insert into t values ({id + 2}, null, array[E'\377'])")
            replica.follow("t")
        assert replica.live("public_t") == [(1, "René", ["a"]), (11, "René", ["a"])]
        old.execute("update t set v = 'Rene' where id = 12")
    replica.sync()
    assert replica.live("public_t", "id, v") == [(1, "René"), (11, "René"), (12, "Rene")]
    assert replica.rows("select count(*) from db._tapgate_bad_records where status = 'kept'") == [(3,)]


def test_a_byte_that_the_server_cannot_convert_stops_its_stream_only_until_the_row_is_mended(encoded):
    old, replica = encoded("WIN1252")
    with old:
        old.execute("create table t (id int primary key, v text)")
        replica.follow("t")
        old.execute(r"insert into t values (1, E'\201')")
        with pytest.raises(SourceError, match="no equivalent"):
            replica.sync()
        old.execute("update t set v = 'a'")
    replica.sync()
    assert replica.live("public_t") == [(1, "a")]


@pytest.mark.parametrize("name", ["using", "vacuum full", "a label", "made again", "out of the publication"])
def test_a_bookmark_without_stamps_goes_on_and_misses_no_change(db, replica, slots, name):
    db.execute(TABLE)
    replica.follow("t")
    state = replica.state()
    mark = state["bookmarks"]["public-t"]
    del mark["stamps"]  # as version 0.1.0 wrote it
    (mark["published"],) = db.execute("select oid from pg_publication_rel").fetchone()
    set_state(replica.destination, "db", json.dumps(state))
    statements, read = CHANGES[name]
    run(db, statements.replace("SLOT", *slots()))
    assert sync(replica) == read
    assert_equal(db, replica, COLUMNS)
