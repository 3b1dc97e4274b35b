"""A user with only REPLICATION and SELECT follows what the DBA made, and leaves it as it is."""

import json
import re
import secrets
from contextlib import closing

import psycopg
import pytest

from support.databases.replica import Replica, Told
from support.servers.postgres import PASSWORD
from tapgate.core.errors import ConfigError, SourceError
from tapgate.pipeline.sync import owner_of
from tapgate.project.project import read_project
from tapgate.sources.database.base import DatabaseSettings
from tapgate.sources.database.postgres.connection import PgConnection
from tapgate.sources.database.postgres.replication import Goal, stream_messages
from tapgate.sources.database.postgres.session import connect

only_newest = pytest.mark.parametrize("build", ["postgres-18"])
PUBLICATION = 'Pub\'s "a\\b", c'
PUB = '"Pub\'s ""a\\b"", c"'
SLOT = "select pg_create_logical_replication_slot('dba', 'pgoutput')"
TABLES = """
    create table t (id int primary key, secret text, v text); insert into t values (1, 's', 'a'), (2, 's', 'b');
    create table other (id int primary key)
"""
PARTS = """
    create table p (id int primary key, v text) partition by range (id);
    create table p1 partition of p for values from (0) to (10);
    create table p2 partition of p for values from (10) to (20);
    insert into p values (1, 'a'), (11, 'b')
"""


@pytest.fixture
def user(server, db, replica):
    """Give a read-only user who may read `t`, and as whom the replica reads."""
    name = f"Reader {secrets.token_hex(4)}"
    db.execute(f"""{TABLES}; create user "{name}" replication password '{PASSWORD}'; grant select on t to "{name}" """)
    db.execute(f'alter user "{name}" set default_transaction_read_only = on')
    replica.url = server.url(db.info.dbname, name.replace(" ", "%20"))
    return f'"{name}"'


def follow(replica, *tables, slot="dba", publication=PUBLICATION, **settings):
    return replica.follow(*tables, database={"url": replica.url, "slot": slot, "publication": publication}, **settings)


def make(db, publication):
    db.execute(SLOT)
    db.execute("update t set v = v")  # which the slot has, from before the publication
    db.execute(f"create publication {PUB} {publication}")


def assert_equal(db, replica, table="t", columns="id, v"):
    assert (
        replica.live(f"public_{table}", columns) == db.execute(f"select {columns} from {table} order by 1").fetchall()
    )


def run_sql(db, error):
    for statement in re.findall(r" (.*?);", str(error.value).partition("The SQL:")[2]):
        db.execute(statement)


def publications(db):
    query = (
        "select p.xmin::text, pubname, r.oid from pg_publication p left join pg_publication_rel r on prpubid = p.oid"
    )
    return sorted(db.execute(query).fetchall())


def test_least_rights_are_enough_and_nothing_of_the_dbas_is_altered(db, replica, user, slots):
    db.execute(f"create table events (id int primary key); grant select on events to {user}")
    make(db, "for table t, other")
    made = publications(db)
    streams = {"public-t": {"replication": "log_based"}, "public-events": {"replication_key": "id"}}
    database = {"url": replica.url, "slot": "dba", "publication": PUBLICATION}
    replica.configure(database=database, streams=streams)
    replica.sync()
    db.execute(
        "insert into other values (1); truncate other; insert into events values (1); delete from t where id = 1"
    )
    assert replica.sync().streams["public-t"].read == 1
    assert replica.told.warnings == []
    assert slots() == {"dba": replica.state()["bookmarks"]["public-t"]["lsn"]}
    assert set(replica.verify().values()) == {(0, 0, 0)}
    assert replica.source.log_lag(replica.destination, "{}") > 0
    replica.sync(full_refresh=True)
    assert_equal(db, replica)
    assert (publications(db), list(slots())) == (made, ["dba"])


@only_newest
def test_not_even_a_superuser_alters_or_drops_them(db, replica, slots):
    db.execute(
        f"{TABLES}; create table keyless (); create publication tapgate_x_0123456789ab for table t, other, keyless"
    )
    db.execute(SLOT)
    made, named = publications(db), {"slot": "dba", "publication": "tapgate_x_0123456789ab"}
    follow(replica, "t", "other", **named)
    follow(replica, "t", **named)
    assert replica.source.release_log(replica.destination, "{}", replica.told) is None
    replica.configure(database={"url": replica.url, **named}, select=["public-t"])
    replica.sync()
    assert "pg_drop_replication_slot('dba')" in replica.told.warnings[0]
    assert (publications(db), list(slots())) == (made, ["dba"])


def test_without_the_settings_the_error_names_them_and_its_sql_works(db, replica, user):
    with pytest.raises(ConfigError, match=r"read-only.*`database.publication`.*`database.slot`") as error:
        replica.follow("t")
    run_sql(db, error)
    replica.sync()
    db.execute("delete from t where id = 1")
    assert replica.sync().streams["public-t"].read == 1
    assert_equal(db, replica)


@only_newest
@pytest.mark.parametrize(
    ("publication", "said"),
    [
        ("for table other", "t is not in the publication"),
        ("for all tables with (publish = 'insert')", "leaves out inserts, updates or deletes"),
        ("for table t where (id > 1)", "row filter"),
        ("for table t (id)", "leaves out the column `v`"),
    ],
)
def test_a_publication_that_lacks_changes_stops_the_stream_with_sql_that_works(db, replica, user, publication, said):
    db.execute("create table keyless as select 1 as id")
    make(db, publication)
    with pytest.raises(ConfigError, match=said) as error:
        follow(replica, "t", exclude=["secret"])
    run_sql(db, error)
    replica.sync()
    db.execute("update t set v = 'new' where id = 1; delete from t where id = 2; update keyless set id = 2")
    assert replica.sync().streams["public-t"].read == 2
    assert_equal(db, replica)


@only_newest
@pytest.mark.parametrize(
    ("publication", "unseen"),
    [
        ("for table t", f"alter publication {PUB} drop table t; {{}}; alter publication {PUB} add table t"),
        ("for all tables", f"drop publication {PUB}; {{}}; create publication {PUB} for all tables"),
        ("for all tables", "alter table t set unlogged; {}; alter table t set logged"),
        (
            "for table t",
            f"alter publication {PUB} set (publish = 'insert'); {{}}; "
            f"alter publication {PUB} set (publish = 'insert, update, delete, truncate')",
        ),
        ("for table t with (publish = 'insert, update, delete')", "truncate t"),
        (
            "for tables in schema public",
            "create schema s; alter table t set schema s; delete from s.t where id = 1;"
            "alter table s.t set schema public",
        ),
    ],
    ids=["taken out", "made again", "unlogged", "no deletes", "no truncates", "another schema"],
)
def test_changes_that_went_unpublished_have_the_table_read_anew(db, replica, user, publication, unseen):
    make(db, publication)
    follow(replica, "t")
    db.execute("insert into t values (3)")
    assert (replica.sync().streams["public-t"].read, replica.told.warnings) == (1, [])
    for statement in unseen.format("delete from t where id = 1").split(";"):
        db.execute(statement)
    replica.sync()
    assert "read anew" in replica.told.warnings[0]
    assert_equal(db, replica)


@only_newest
def test_a_column_that_is_neither_granted_nor_listed_stays_on_the_server(db, replica, user):
    db.execute(f"revoke select on t from {user}; grant select (id, v) on t to {user}")
    db.execute("insert into t select n, 's', 'c' from generate_series(3, 3000) n")
    make(db, "for table t (id, v)")
    follow(replica, "t", checkpoint={"rows": 1000})
    db.execute("update t set v = 'new' where id = 1")
    assert replica.sync().streams["public-t"].read == 1
    assert replica.live("public_t") == db.execute("select id, v from t order by 1").fetchall()


def test_partitions_are_followed_with_select_on_their_table_alone(db, replica, user):
    db.execute(f"{PARTS}; grant select (id, v) on p to {user}")
    make(db, "for table p, t with (publish_via_partition_root)")
    with pytest.raises(ConfigError, match=r"(?s)hides which partition.*other streams are loaded") as error:
        follow(replica, "p", "t", write="append")
    run_sql(db, error)
    follow(replica, "p")
    db.execute("create table p3 partition of p default; insert into p values (21, 'c'), (2, 'd'); truncate p2")
    assert replica.sync().streams["public-p"].read < 4
    assert replica.told.warnings == []
    assert_equal(db, replica, "p")


@pytest.mark.parametrize("write", ["merge", "history"])
def test_partitions_are_followed_via_their_root(db, replica, user, write):
    db.execute(f"{PARTS}; insert into p select n, 'c' from generate_series(2, 9) n; grant select on p to {user}")
    make(db, "for table p with (publish_via_partition_root)")
    follow(replica, "p", write=write)
    new = "create table p3 partition of p for values from (20) to (30); insert into p values (21, 'd'), (22, 'e')"
    for sql, is_read_anew in [
        ("update p set id = 12 where id = 1; delete from p where id = 11; update p set v = 'f' where id = 2", False),
        (f"{new}; truncate p3; insert into p values (23, 'g')", False),
        ("insert into p values (13, 'h'); truncate p2", False),
        ("drop table p3", False),
        ("create table p4 (v text, id int primary key); alter table p attach partition p4 default", False),
        ("insert into p values (41, 'i'); update p set v = 'j' where id = 41", False),
        (f"{new}; drop table p3", True),
        ("truncate p; insert into p values (3, 'k')", True),
    ]:
        db.execute(sql)
        read = replica.sync().streams["public-p"].read
        assert (read < 8, bool(replica.told.warnings)) == (True, False) or is_read_anew, sql
        current = "_tapgate_valid_to" if write == "history" else "_sdc_deleted_at"
        stored = replica.rows(f"select id, v from db.public_p where {current} is null order by id")
        assert stored == db.execute("table p order by id").fetchall(), sql


@only_newest
def test_the_row_filter_of_a_root_is_refused_and_its_column_list_is_followed(db, replica, user):
    db.execute(f"{PARTS}; alter table p add secret text; grant select (id, v) on p to {user}")
    make(db, "for table p (id, v) where (id > 1) with (publish_via_partition_root)")
    with pytest.raises(ConfigError, match=r"row filter on public\.p,") as error:
        follow(replica, "p")
    run_sql(db, error)
    replica.sync()
    db.execute("update p set v = 'new' where id = 1")
    assert replica.sync().streams["public-p"].read == 1
    assert_equal(db, replica, "p")


@only_newest
@pytest.mark.parametrize(
    ("made", "said"),
    [
        ("select", "does not exist"),
        ("select pg_create_physical_replication_slot('dba', true)", "is a physical slot"),
        ("select pg_create_logical_replication_slot('dba', 'test_decoding')", "has the plugin test_decoding"),
        ("select pg_create_logical_replication_slot('dba', 'pgoutput', twophase => true)", "two_phase"),
        (SLOT, "belongs to the database postgres"),
    ],
)
def test_a_slot_that_cannot_serve_is_left_alone_and_the_sql_makes_one(server, db, replica, user, made, said):
    db.execute(f"create publication {PUB} for table t")
    with psycopg.connect(server.url("postgres" if made == SLOT else db.info.dbname), autocommit=True) as dba:
        dba.execute(made)
    state = "select restart_lsn, confirmed_flush_lsn from pg_replication_slots where slot_name = 'dba'"
    before = db.execute(state).fetchall()
    with pytest.raises(ConfigError, match=said) as error:
        follow(replica, "t")
    assert db.execute(state).fetchall() == before
    run_sql(db, error)
    follow(replica, "t", slot="dba_tapgate" if before else "dba")
    assert_equal(db, replica)


@only_newest
def test_a_lost_slot_is_not_made_again_by_tapgate(db, replica, user, slots):
    make(db, "for table t")
    follow(replica, "t")
    db.execute("select pg_drop_replication_slot('dba')")
    db.execute("delete from t where id = 1")
    with pytest.raises(ConfigError, match="does not exist"):
        replica.sync(full_refresh=True)
    with pytest.raises(SourceError, match=r"is gone.*--full-refresh") as error:
        replica.sync()
    run_sql(db, error)
    with pytest.raises(SourceError, match="made anew"):
        replica.sync()
    replica.sync(full_refresh=True)
    assert_equal(db, replica)


@only_newest
def test_a_slot_has_one_reader(db, replica, user, slots, tmp_path_factory):
    make(db, "for table t")
    follow(replica, "t")
    db.execute("delete from t where id = 1")
    start = int(slots()["dba"])
    with closing(PgConnection.to(DatabaseSettings(f"{replica.url}?application_name=debezium"), Told())) as link:
        with closing(stream_messages(link, "dba", PUBLICATION, start, Goal(2**62))) as messages:
            next(messages)
            replica.configure(
                database={"url": replica.url, "slot": "dba", "publication": PUBLICATION, "timeout_seconds": 0.5},
                replication="log_based",
            )
            with pytest.raises(SourceError, match=r"in use by the process \d+ .*application debezium"):
                replica.sync()
        assert "Waiting up to" in replica.told.warnings[0]
        follow(Replica(tmp_path_factory.mktemp("second"), replica.url), "t")
        with pytest.raises(SourceError, match="Something else has just read the slot"):
            next(stream_messages(link, "dba", PUBLICATION, start, Goal(2**62)))
    with pytest.raises(SourceError, match="each source needs a slot of its own"):
        follow(replica, "t")


def test_two_sources_of_a_project_cannot_name_one_slot(tmp_path):
    source = {"database": {"url": "${URL}", "slot": "dba"}}
    document = {"destinations": {"w": {"url": "duckdb:///w.duckdb"}}, "sources": {"a": source, "b": source}}
    (tmp_path / "tapgate.yaml").write_text(json.dumps(document))
    with pytest.raises(ConfigError, match="is also the slot of `b`"):
        read_project(tmp_path / "tapgate.yaml")


@only_newest
def test_no_free_slot_stops_only_the_stream_that_needs_a_snapshot(db, replica, user):
    db.execute(f"grant select on other to {user}")
    make(db, "for table t, other")
    follow(replica, "t")
    db.execute("delete from t where id = 1")
    db.execute("select pg_create_physical_replication_slot('s' || n) from generate_series(2, 10) n")
    with pytest.raises(ConfigError, match=r"public-other.*ALTER SYSTEM SET max_replication_slots = 15"):
        follow(replica, "t", "other")
    assert_equal(db, replica)


def test_a_source_moves_to_the_dbas_and_back(db, replica, slots):
    def changed(number, **given):
        db.execute(f"delete from t where id > 2; insert into t values ({number})")
        read = follow(replica, "t", **given).streams["public-t"].read
        assert_equal(db, replica)
        return read, sorted(slots()), [name for _, name, _ in publications(db)]

    db.execute(TABLES)
    replica.follow("t")
    (own,) = slots()
    db.execute(SLOT)
    replica.sync()
    assert changed(3, publication=None) == (1, ["dba"], [own])  # the new slot has all since the bookmark
    db.execute(f"create publication {PUB} for table t")
    assert changed(4) == (3, ["dba"], [PUBLICATION])
    assert changed(5, slot=None) == (3, ["dba", own], [PUBLICATION])
    assert "pg_drop_replication_slot('dba')" in replica.told.warnings[-1]
    assert changed(6, slot=None, publication=None) == (3, ["dba", own], [PUBLICATION, own])
    assert changed(7, slot=None, publication=None)[0] == 2


@pytest.mark.parametrize("named", [{"slot": "dba", "publication": PUBLICATION}, {}], ids=["named", "unnamed"])
def test_check_finds_all_at_once_and_its_sql_makes_the_sync_work(db, replica, user, slots, named):
    db.execute(f'{PARTS}; create schema "My; s"; create table "My; s"."a.""b" as select 1 as id')
    db.execute(f"alter table t enable row level security; alter user {user} noreplication")

    def failures():
        with connect(DatabaseSettings(replica.url, **named), Told()) as session:
            found = list(session.check(lambda table, _=True: table.name != "other" and "log_based", owner, []))
        assert "max_slot_wal_keep_size" in [finding.subject for finding in found if finding.status == "warning"]
        return [finding for finding in found if finding.status == "failed"]

    replica.configure(
        database={"url": replica.url, **named}, replication="log_based", keys=["id"], select=["*", "!*-other"]
    )
    owner = owner_of(replica.destination, "db")
    found = failures()
    assert [finding.subject.split()[0] for finding in found] == ["SELECT", "row-level", "a", "following", "the", "the"][
        : 6 if named else 5
    ]
    assert not (slots() or publications(db))
    for finding in found:
        for statement in finding.sql:
            db.execute(statement)
    assert failures() == []
    replica.sync()
    db.execute('update "My; s"."a.""b" set id = 2; delete from p where id = 1; delete from t where id = 1')
    assert sorted(stream.read for stream in replica.sync().streams.values()) == [1, 1, 2]
    assert_equal(db, replica)
    assert_equal(db, replica, "p")
