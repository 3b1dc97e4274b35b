"""Discovery, whole tables, increments and ranges."""

import pytest

from support.databases.replica import Replica
from support.harness import wait_until
from support.servers.postgres import PASSWORD
from tapgate.core.errors import ConfigError, DestinationError, SourceError
from tapgate.core.report import Observer
from tapgate.core.scopes import parse_range
from tapgate.sources.database.postgres import connection
from tapgate.sources.database.postgres.connection import parameters_of


def test_a_url_with_a_nul_is_not_cut_short():
    with pytest.raises(ConfigError, match="cannot be read"):
        parameters_of("postgresql://me@127.0.0.1/x\0?sslmode=require")


def test_the_catalog_has_the_databases_metadata_and_row_counts_leave_its_version_alone(db, replica):
    db.execute("""
        create schema "a-b"; create schema a;
        create table "a-b".c (x int); create table a."b-c" ("%s $1 ""q" text);
        insert into "a-b".c values (1); insert into a."b-c" values ('two');
        create table t (b varchar(5), a int, primary key (a, b)) partition by list (a);
        create table t1 partition of t for values in (1);
        insert into t values ('x', 1);
        create view v as select a from t;
    """)
    catalog = replica.source.discover(Observer())
    first, second, *others = catalog.streams
    assert others == ["public-t", "public-v"]
    table, view = (catalog.streams[id] for id in others)
    assert (table.keys, table.metadata().schema_name, table.metadata().is_view) == (("a", "b"), "public", False)
    assert table.metadata(("properties", "b")).sql_datatype == "character varying(5)"
    assert view.metadata().is_view

    report = replica.sync()
    rows = [replica.live(report.streams[id].table) for id in (first, second, *others)]
    assert rows == [[("two",)], [(1,)], [("x", 1)], [(1,)]]
    db.execute("analyze")
    counted = replica.source.discover(Observer())
    assert counted.streams[first].metadata().row_count == 1
    assert counted.content_hash == catalog.content_hash


def test_a_table_that_nobody_configured_ends_equal_with_its_added_columns(db, replica):
    db.execute("create table t (v int); create table other (v int); insert into t values (1), (1), (2)")
    replica.sync()
    db.execute("delete from t where v = 2; alter table t add w text default 'new'")
    replica.sync()
    assert replica.rows("select v, w from db.public_t") == [(1, "new")] * 2
    assert not replica.told.warnings
    db.execute("drop table other")
    with pytest.raises(SourceError, match=r"public\.other is gone"):
        replica.sync()
    assert list(replica.sync().streams) == ["public-t"]


@pytest.mark.parametrize("build", ["postgres-18"])
def test_a_snapshot_is_free_of_the_servers_transaction_timeout(db, replica):
    db.execute("create view v as select current_setting('transaction_timeout')")
    db.execute(f"alter database {db.info.dbname} set transaction_timeout = '1h'")
    replica.sync()
    assert replica.live("public_v") == [("0",)]


def test_an_excluded_column_is_never_read(db, replica):
    db.execute("create view v as select n, 1 / (n - n) as trap from generate_series(1, 2) n")
    with pytest.raises(SourceError, match=r"public\.v of .* division by zero"):
        replica.sync()
    replica.configure(exclude=["trap"])
    replica.sync()
    assert replica.live("public_v") == [(1,), (2,)]


@pytest.mark.parametrize("replication", ["full_table", "log_based"])
def test_a_table_rewritten_as_the_snapshot_begins_is_not_read_as_empty(db, replica, monkeypatch, replication):
    db.execute("create table a (id int); create table b (id int primary key, v int); insert into b values (1, 2)")
    replica.configure(streams={"public-b": {"replication": replication}})
    rows, rewrites = connection.PgConnection.rows, ["alter table b alter v type bigint"]

    def racing(link, query, *values):
        if query.startswith('SELECT FROM "public"."b"') and rewrites:
            db.execute(rewrites.pop())
        return rows(link, query, *values)

    monkeypatch.setattr(connection.PgConnection, "rows", racing)
    replica.sync()
    assert (replica.live("public_b"), rewrites) == ([(1, 2)], [])


def test_hidden_rows_and_a_wrong_password_fail_with_the_way_out(db, replica, server):
    user = f"user_{db.info.dbname}"
    db.execute(f"""
        create user {user} password '{PASSWORD}'; create table t (v int); insert into t values (1);
        grant select on t to {user}; alter table t enable row level security
    """)
    for password, said in [(PASSWORD, "BYPASSRLS"), ("wrong-secret", "Check the user and password")]:
        replica.url = server.url(db.info.dbname, user, password)
        replica.configure()
        with pytest.raises(SourceError, match=said) as raised:
            replica.sync()
        assert password not in str(raised.value)


def test_an_increment_loses_no_tie_no_null_and_nothing_behind_an_odd_date(db, replica):
    db.execute("""
        create table t (id int primary key, at timestamptz);
        insert into t values (0, '2020-01-01Z'), (1, '2024-01-01 12:00Z'), (2, 'infinity'), (3, '2999-01-01Z')
    """)
    replica.configure(streams={"public-t": {"replication_key": "at"}})
    replica.sync()
    db.execute("insert into t values (4, '2024-01-01 12:00Z'), (5, null), (6, '2024-01-01 11:55Z')")
    assert replica.sync().streams["public-t"].read == 5
    assert replica.live("public_t", "id") == [(id,) for id in range(6)]
    replica.configure(streams={"public-t": {"replication_key": "at", "lookback": "5m"}})
    assert replica.sync().streams["public-t"].read == 6
    assert replica.live("public_t", "id") == [(id,) for id in range(7)]

    for stream, said in [
        ({"lookback": 5}, "does not fit"),
        ({"transforms": [{"field": "at", "type": "HASH", "key": False}]}, "clear values"),
    ]:
        replica.configure(streams={"public-t": {"replication_key": "at", **stream}})
        with pytest.raises(ConfigError, match=said):
            replica.sync()


def test_another_replication_key_starts_afresh(db, replica):
    db.execute("create table t (n int, v text); insert into t values (1, 'a'), (null, 'b')")
    for key in ("n", "v"):
        replica.configure(streams={"public-t": {"replication_key": key}})
        replica.sync()
    assert replica.live("public_t", "v") == [("a",), ("b",)]


def test_a_range_of_times_means_the_same_at_both_ends(db, replica):
    db.execute(
        "create table t as select n, '2024-01-01'::timestamp + n * interval '1h' as at, 'old' as v "
        "from generate_series(1, 5) n"
    )
    replica.sync()
    db.execute("update t set v = 'new'")
    replica.sync(within=parse_range("at=2024-01-01T04:00:00+02:00..2024-01-01T05:00:00+02:00"))
    assert replica.live("public_t", "n, v") == [(1, "old"), (2, "new"), (3, "new"), (4, "old"), (5, "old")]
    db.execute("delete from t where n = 5")
    replica.sync(within=parse_range("at=..2024-01-01"))  # that whole day
    assert replica.live("public_t", "n, v") == [(1, "new"), (2, "new"), (3, "new"), (4, "new")]
    with pytest.raises(ConfigError, match="cannot bound a range"):
        replica.sync(within=parse_range("n=1'; select 1.."))


def test_the_commands_sync_a_range_and_drop_the_slot(db, replica, project, slots):
    db.execute("create table t (id int primary key, v text); insert into t select generate_series(1, 5), 'old'")
    project.write(".env", f"DB={replica.url}")
    replica.configure(database={"url": "${DB}"}, streams={"public-t": {"replication": "log_based"}})
    replica.sync()
    state = replica.state()
    db.execute("update t set v = 'new'; delete from t where id in (3, 5)")
    project.run("sync", "db/public-t", "--range", "id=2..4")
    assert replica.live("public_t") == [(1, "old"), (2, "new"), (4, "new"), (5, "old")]
    assert replica.state() == state
    recorded = b"".join(path.read_bytes() for path in (project.path / "dagster_home").rglob("*") if path.is_file())
    assert PASSWORD.encode() not in recorded

    assert "Dropped the slot and the publication" in project.run("state", "reset", "db").stderr
    assert not slots()
    assert not db.execute("select 1 from pg_publication").fetchall()
    replica.sync()
    assert replica.live("public_t") == [(1, "new"), (2, "new"), (4, "new")]


def test_a_failed_commit_ends_the_query_that_the_buffer_waits_for(db, replica):
    db.execute("create table a as select 1 as n; create view slow as select pg_sleep(3600)::text")
    replica.configure(streams={"public-a": {"replication_key": "n"}}, checkpoint={"rows": 1})

    def is_sleeping():
        return db.execute("select 1 from pg_stat_activity where wait_event = 'PgSleep'").fetchone()

    def refuse(load):
        wait_until(is_sleeping, "the next table is being read")
        raise DestinationError("full")

    destination = replica.destination
    destination.commit = refuse
    assert str(replica.source.sync(destination, Observer()).error) == "full"
    wait_until(lambda: not is_sleeping(), "the query has ended")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("oracle://me:secret@127.0.0.1/x", "must start with postgresql://"),
        ("postgresql://me:secret@more@127.0.0.1/x", "percent-encode"),
    ],
)
def test_a_bad_url_is_refused_unquoted(tmp_path, url, said):
    replica = Replica(tmp_path, url)
    replica.configure()
    with pytest.raises(ConfigError, match=said) as raised:
        replica.sync()
    assert "secret" not in str(raised.value)
