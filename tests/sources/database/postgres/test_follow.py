"""`--follow`, and a sync whose server restarts."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dagster as dg
import duckdb
import psycopg
import pytest

from support.databases.replica import Replica
from support.following import changed_during_snapshot, followed
from support.harness import free_port, wait_until
from support.servers.postgres import postgres_server
from tapgate.core.errors import ContractError, SourceUnavailableError
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.sources.base import Following

one_build = pytest.mark.parametrize("build", ["postgres-18"])


@pytest.fixture
def items(db, replica):
    db.execute("create table items (id int primary key, v int); insert into items values (1, 1), (2, 2)")
    replica.follow("items")


def is_equal(db, replica, table="items", columns="*"):
    rows = db.execute(f"select {columns} from {table} order by 1").fetchall()
    return lambda: replica.live(f"public_{table}", *[columns] * (columns != "*")) == rows


def test_changes_are_committed_as_they_come_and_the_slot_follows_the_commits(db, replica, items, slots):
    senders = "select pid from pg_stat_replication"
    with followed(replica.source) as follower:
        sender = db.execute(senders).fetchall()
        for change in ("insert into items values (3, 3)", "update items set v = -v", "delete from items where id = 1"):
            db.execute(change)
            follower.until(is_equal(db, replica))
        follower.until(lambda: [*slots().values()] == [replica.state()["bookmarks"]["public-items"]["lsn"]])
        assert db.execute(senders).fetchall() == sender

        (confirmed,) = slots().values()
        db.execute("create table other as select 1 as id")
        (end,) = db.execute("select pg_current_wal_flush_lsn() - '0/0'").fetchone()
        is_sent = "select from pg_stat_replication where sent_lsn - '0/0' >= %s"
        wait_until(lambda: db.execute(is_sent, [end]).rowcount, "the follower has been told of that")
        assert [*slots().values()] == [confirmed]
    report = follower.report
    assert report.streams["public-items"].read == 5
    assert len(report.load_ids) <= 5  # one for each change, and the first and the last
    assert follower.warnings == []


@one_build
def test_what_the_log_does_not_tell_is_not_lost_while_following(db, replica, items):
    with followed(replica.source) as follower:
        for change in (
            "alter table items add note text; insert into items values (3, 3, 'new')",
            "alter table items alter v type bigint using v * 10",
            "truncate items; insert into items values (4, 4, null)",
            "insert into items values (5, 5, 'after')",
        ):
            db.execute(change)
            follower.until(is_equal(db, replica, columns="id, v, note"))
    assert follower.report.error is None
    assert follower.report.streams["public-items"].balanced


@one_build
def test_a_new_partition_and_a_renamed_label_are_noticed(db, replica):
    db.execute(
        "create type mood as enum ('ok'); create table parts (id int primary key, m mood) partition by range (id);"
        "create table low partition of parts for values from (0) to (10); insert into parts values (1, 'ok')"
    )
    replica.follow("parts")
    with followed(replica.source) as follower:
        for change in (
            "create table high partition of parts for values from (10) to (20); insert into parts values (11, 'ok')",
            "alter type mood rename value 'ok' to 'fine'",
        ):
            db.execute(change)
            follower.until(is_equal(db, replica, "parts"))


@one_build
def test_the_first_snapshot_is_followed_and_other_streams_are_read_once(db, replica):
    db.execute("create table items (id int primary key); create table plain as select 1 as id")
    replica.configure(streams={"public-items": {"replication": "log_based"}})
    with followed(replica.source) as follower:
        db.execute("insert into items values (1); insert into plain values (2)")
        follower.until(is_equal(db, replica))
    assert replica.live("public_plain") == [(1,)]
    assert {id: stream.read for id, stream in follower.report.streams.items()} == {"public-items": 1, "public-plain": 1}


@one_build
def test_a_new_table_is_taken_up_by_the_next_run(db, replica):
    db.execute("create table items (id int primary key)")
    replica.configure(replication="log_based")
    replica.sync()
    db.execute("create table fresh (id int primary key); insert into fresh values (1)")
    db.execute("create table keyless as select 1 as id")
    replica.sync(following=Following(until=0, pass_seconds=0, done={"public-items"}))
    assert replica.live("public_fresh") == replica.live("public_keyless") == [(1,)]


@one_build
def test_changes_are_committed_while_another_table_is_copied(db, replica, items):
    db.execute("create table big (id int primary key); insert into big select generate_series(1, 3000)")
    streams = {"public-items": {"replication": "log_based", "write": "append"}}
    replica.configure(select=["public-items"], streams=streams)
    replica.sync(full_refresh=True)
    replica.configure(select=["public-items", "public-big"], replication="log_based", streams=streams)

    commits = changed_during_snapshot(replica.source, lambda: db.execute("insert into items values (3, 3)"))

    assert commits.index(["public-items"]) < commits.index(["public-big"])
    assert is_equal(db, replica)()
    assert is_equal(db, replica, "big")()


@one_build
def test_too_many_bad_records_fail_the_run_though_it_could_go_on(db, replica, items):
    replica.follow("items", contract={"columns": "freeze-and-discard", "max_bad": 0})
    with followed(replica.source) as follower:
        db.execute("alter table items add note text; insert into items values (3, 3, 'new')")
        wait_until(lambda: _kept_aside(replica), "the record is kept aside")
        db.execute("truncate items")
        assert "past `max_bad" in str(follower.report.error)


def _kept_aside(replica):
    with suppress(duckdb.Error):
        return replica.rows("select 1 from db._tapgate_bad_records")


@one_build
def test_a_failed_stream_holds_the_slot_while_the_others_are_followed(db, replica, slots):
    db.execute("create table items (id int primary key); create table gone (id int primary key)")
    replica.follow("items", "gone")
    db.execute("alter table gone rename to elsewhere")
    held = replica.state()["bookmarks"]["public-gone"]["lsn"]
    with followed(replica.source) as follower:
        for number in (1, 2):
            db.execute("insert into items values (%s)", [number])
            follower.until(is_equal(db, replica))
    assert "gone" in str(follower.report.error)
    assert [*slots().values()] == [held]


@one_build
def test_a_contract_that_raises_ends_the_following_and_keeps_what_came_before(db, replica, items):
    replica.follow("items", contract="freeze-and-raise")
    with followed(replica.source) as follower:
        db.execute("insert into items values (3, 3)")
        follower.until(is_equal(db, replica))
        db.execute("alter table items add note text; insert into items values (4, 4, 'new')")
        assert isinstance(follower.report.error, ContractError)
    assert replica.live("public_items") == [(1, 1), (2, 2), (3, 3)]


@one_build
def test_rows_that_a_trigger_drops_from_a_followed_table_fail_the_commit(db, replica):
    db.execute("create table items (id int primary key)")
    replica.configure(select=["public-items"], replication="log_based")
    source, destination = replica.source, open_destination(Address(replica.url, "copy", replica.path))
    assert source.sync(destination, replica.told).error is None
    db.execute(
        "create function skip() returns trigger language plpgsql as 'begin return null; end';"
        "create trigger skip before insert on copy.public_items for each row execute function skip();"
        "insert into items values (1)"
    )
    report = source.sync(destination, replica.told, following=Following(until=0, pass_seconds=0))
    assert "did not come to hold the load's 1 rows" in str(report.error)


@pytest.mark.parametrize("full_refresh", [False, True])
def test_a_sync_goes_on_when_its_server_has_restarted(tmp_path, full_refresh):
    with postgres_server() as server, ThreadPoolExecutor(1) as pool:
        with psycopg.connect(server.url(), autocommit=True) as db:
            db.execute(
                "create table a (id int primary key); insert into a values (1); create table pause as select 0 as s;"
                "create view b as select id from a, pause, pg_sleep(s)"
            )
            replica = Replica(tmp_path, server.url())
            by_id = {"replication": "incremental", "replication_key": "id"}
            replica.configure(select=["public-a", "public-b"], streams={"public-a": by_id})
            replica.sync()
            db.execute("update a set id = 2; update pause set s = 600")
            sync = pool.submit(replica.sync, full_refresh=full_refresh)
            wait_until(
                lambda: db.execute("select from pg_stat_activity where wait_event = 'PgSleep'").rowcount,
                "it reads the view",
            )
            db.execute("update pause set s = 0")
        server.stop()
        server.start()
        report = sync.result()
    assert replica.live("public_a") == ([(2,)] if full_refresh else [(1,), (2,)])
    assert replica.live("public_b") == [(2,)]
    assert report.streams["public-b"].read == 1
    assert all(stream.finished and stream.balanced for stream in report.streams.values())
    assert any(warning.startswith("Trying again in 0.5 s") for warning in replica.told.warnings)


def test_a_server_that_never_answers_is_not_waited_for(tmp_path):
    replica = Replica(tmp_path, f"postgresql://nobody@127.0.0.1:{free_port()}/none")
    replica.configure()
    with pytest.raises(SourceUnavailableError, match="refused"):
        replica.sync()
    assert [warning[:20] for warning in replica.told.warnings] == [f"Trying again in {s} s a"[:20] for s in (0.5, 1, 2)]


@one_build
def test_the_command_follows_until_a_signal_and_records_its_run(db, replica, items, project):
    with project.started("sync", "db", "--follow") as follower:
        db.execute("insert into items values (3, 3)")
        wait_until(lambda: follower.poll() or _rows_if_free(project) == 3, "the change is loaded")
        assert replica.source.is_syncing()
        assert "Another process is following db" in project.run("sync", "--follow", exit=2).stderr
        follower.send_signal(signal.SIGTERM)
        out, errors = follower.communicate(timeout=120)
    assert (follower.returncode, errors) == (0, "Stopped following db. The next sync goes on from the last commit.\n")
    assert "1 record (public-items 1)" in out
    with project.instance() as instance:
        assert [run.is_success for run in instance.get_runs()] == [True]
        event = instance.get_latest_materialization_event(dg.AssetKey(["db", "public_items"]))
        assert event.asset_materialization.metadata["read"].value == 1


@one_build
def test_the_command_loads_nothing_while_the_source_is_paused_for_drift(db, replica, items, project):
    replica.follow("items", on_drift="pause")
    project.run("discover", "db")
    db.execute("alter table items add note text; insert into items values (3, 3, 'new')")
    project.run("discover", "db")
    with project.started("sync", "db", "--follow") as follower:
        assert "db is paused" in follower.stderr.readline()
        assert _rows_if_free(project) in (2, None)
        project.run("discover", "db", "--accept")
        wait_until(lambda: follower.poll() or _rows_if_free(project) == 3, "the change is loaded")
        assert follower.poll() is None


def _rows_if_free(project):
    try:
        with duckdb.connect(project.path / "warehouse.duckdb") as writer:
            return writer.execute("select count(*) from db.public_items").fetchone()[0]
    except duckdb.IOException:
        return None
