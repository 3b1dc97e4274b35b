"""A stream fails alone. A log-based one keeps its place, and loses and doubles nothing once it is mended."""

import secrets

import pytest

from support.servers.postgres import PASSWORD
from tapgate.core.errors import ConfigError, ContractError, SourceError, SourceUnavailableError

APPENDED = {"replication": "log_based", "write": "append"}  # so that a change that comes twice shows
BREAKS = {
    "renamed": ("alter table b rename to elsewhere", "alter table elsewhere rename to b", "public.b is gone"),
    "unreadable": ("revoke select on b from {user}", "grant select on b to {user}", "may not read it"),
    "with another key": (
        "alter table b drop constraint b_pkey, add primary key (id, v)",
        "alter table b drop constraint b_pkey, add primary key (id)",
        "key",
    ),
    "inherited from": ("create table child () inherits (b)", "drop table child", "other tables inherit"),
}


@pytest.fixture
def user(server, db, replica):
    """Give the owner of the tables `a`, `b` and `c`, as whom the replica reads."""
    name = f"owner_{secrets.token_hex(4)}"
    db.execute(f"create user {name} replication password '{PASSWORD}'")
    db.execute(f"grant create on database {db.info.dbname} to {name}")
    for table in "abc":
        db.execute(f"create table {table} (id int primary key, v int); alter table {table} replica identity full")
        db.execute(f"alter table {table} owner to {name}")
    replica.url = server.url(db.info.dbname, name)
    return name


def insert(db, id, tables="abc"):
    for table in tables:
        db.execute(f"insert into {table} values ({id}, {id})")


def ids(replica, table):
    return [id for (id,) in replica.rows(f"select id from db.public_{table} order by id")]


def position(replica, table):
    return replica.state()["bookmarks"][f"public-{table}"]["lsn"]


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_log_stream_keeps_its_place_while_the_others_go_on(db, replica, user, slots, name):
    breaks, mends, cause = (text.format(user=user) for text in BREAKS[name])
    merged = {"replication": "log_based"}
    streams = {"public-a": APPENDED, "public-b": merged if "key" in name else APPENDED}
    replica.configure(select=["public-?"], streams=streams)
    insert(db, 1)
    replica.sync()
    before = position(replica, "b")
    insert(db, 2)
    db.execute(breaks)
    with pytest.raises((SourceError, ConfigError), match=f"(?s){cause}.*The other streams are loaded"):
        replica.sync()
    assert [ids(replica, table) for table in "abc"] == [[1, 2], [1], [1, 2]]
    assert position(replica, "b") == before < position(replica, "a")
    assert max(slots().values()) <= before
    assert any("state reset SOURCE/public-b" in warning for warning in replica.told.warnings)

    insert(db, 3, ["a", "elsewhere" if name == "renamed" else "b", "c"])
    db.execute(mends)
    replica.sync()
    assert [ids(replica, table) for table in "abc"] == [[1, 2, 3]] * 3
    assert min(slots().values()) > before
    assert not replica.told.warnings


def test_a_stream_that_its_contract_stops_holds_the_slot_back(db, replica, user, slots):
    replica.configure(streams={"public-a": APPENDED, "public-b": APPENDED})
    insert(db, 1)
    replica.sync()
    db.execute("alter table b add note text; insert into b values (2, 2, 'new')")
    insert(db, 2, "a")
    frozen = APPENDED | {"contract": {"columns": "freeze-and-raise"}}
    replica.configure(streams={"public-a": APPENDED, "public-b": frozen})
    with pytest.raises(ContractError):
        replica.sync()
    assert (ids(replica, "a"), ids(replica, "b")) == ([1, 2], [1])
    assert max(slots().values()) <= position(replica, "b") < position(replica, "a")
    replica.configure(streams={"public-a": APPENDED, "public-b": APPENDED})
    replica.sync()
    assert ids(replica, "a") == ids(replica, "b") == [1, 2]


def test_the_slot_moves_on_once_a_dropped_table_is_taken_out_of_the_settings(db, replica, user, slots):
    replica.follow("a", "b")
    db.execute("drop table b")
    insert(db, 1, "a")
    with pytest.raises(SourceError, match=r"public\.b is gone"):
        replica.sync()
    assert ids(replica, "a") == [1]
    assert any("take it out of the source's settings" in warning for warning in replica.told.warnings)
    replica.follow("a")
    assert list(slots().values()) == [position(replica, "a")]


def test_changes_that_cannot_be_applied_have_only_their_table_read_anew(db, replica, user):
    insert(db, 1)
    replica.follow("a", "b")
    db.execute("alter table b alter v set not null; create unique index by_v on b (v)")
    db.execute("alter table b replica identity using index by_v; delete from b; alter table b replica identity full")
    insert(db, 2)
    assert replica.sync().streams["public-a"].read == 1
    assert "did not cover its keys" in replica.told.warnings[0]
    assert (ids(replica, "a"), replica.live("public_b", "id")) == ([1, 2], [(2,)])


@pytest.mark.parametrize(
    ("breaks", "cause"),
    [
        ("update b set v = 0 where id = 100000", "division by zero"),  # after a batch has been sent
        ("alter table b enable row level security, force row level security", "row-level security"),
    ],
)
def test_a_failing_query_leaves_the_snapshot_to_the_other_tables(db, replica, user, breaks, cause):
    db.execute("create view b_shares as select id, 1 / v as share, repeat('x', 100) as pad from b")
    db.execute(f"alter view b_shares owner to {user}")
    insert(db, 1, "b")
    replica.configure(select=["public-b_shares"])
    replica.sync()
    replica.configure(select=["public-a", "public-b_shares", "public-c"], streams={"public-c": APPENDED})
    insert(db, 1, "ac")
    db.execute("insert into b select n, n from generate_series(2, 100000) n")
    db.execute(breaks)
    with pytest.raises(SourceError, match=cause):
        replica.sync()
    assert [ids(replica, table) for table in ("a", "b_shares", "c")] == [[1]] * 3


def test_a_lost_connection_fails_the_whole_source(db, replica):
    db.execute("create view a as select pg_terminate_backend(pg_backend_pid()) as ended; create table b (id int)")
    replica.configure(database={"url": replica.url, "timeout_seconds": 1})
    with pytest.raises(SourceUnavailableError, match="Could not read") as caught:
        replica.sync()
    assert "other streams" not in str(caught.value)
    assert not replica.state()
