"""Following a standby, and telling its log from another's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psycopg
import pytest

from support.databases.replica import Replica, Told
from support.harness import Folder, wait_until
from support.servers.postgres import postgres_server
from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError
from tapgate.sources.database.base import DatabaseSettings
from tapgate.sources.database.postgres.connection import PgConnection

SLOT = "select pg_create_logical_replication_slot('dba', 'pgoutput')"


@pytest.fixture
def build():
    return "postgres-18"


@pytest.fixture
def pair(build, tmp_path):
    """Give a primary with the published table `t`, its standby, and a replica that is not yet configured."""
    with ExitStack() as stack:
        primary = stack.enter_context(postgres_server(build=build))
        db = stack.enter_context(psycopg.connect(primary.url(), autocommit=True))
        db.execute("create table t (id int primary key); insert into t values (1); create publication dba for table t")
        standby = stack.enter_context(postgres_server("max_standby_streaming_delay=0", build=build, primary=primary))
        copy = stack.enter_context(psycopg.connect(standby.url(), autocommit=True))

        def write(sql):
            db.execute(sql)
            (end,) = db.execute("select pg_current_wal_flush_lsn()").fetchone()
            is_replayed = "select pg_last_wal_replay_lsn() >= %s"
            wait_until(lambda: copy.execute(is_replayed, [end]).fetchone()[0], "the standby has caught up")

        replica = Replica(tmp_path, standby.url())
        yield SimpleNamespace(primary=primary, standby=standby, db=db, copy=copy, write=write, replica=replica)


def follow(replica, server, **database):
    return replica.follow("t", database={"url": server.url(), "publication": "dba", "timeout_seconds": 1, **database})


def while_logging_snapshots(pair, work):
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        wait_until(lambda: working.done() or not pair.db.execute("select pg_log_standby_snapshot()"), "it is done")
        return working.result()


def ids(replica):
    return [id for (id,) in replica.live("public_t")]


def test_a_standby_is_followed_also_through_its_promotion(pair):
    replica = pair.replica
    with pytest.raises(ConfigError, match=r"is a standby.*`database.publication`"):
        replica.follow("t")
    assert "hot_standby_feedback = on" in replica.told.warnings[0]
    pair.copy.execute("alter system set hot_standby_feedback = on")
    pair.copy.execute("select pg_reload_conf()")

    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(follow, replica, pair.standby)
        is_told = lambda: any("run SELECT pg_log_standby_snapshot() there" in told for told in replica.told.warnings)  # noqa: E731
        wait_until(lambda: is_told() or syncing.done(), "the wait for the idle primary is told")
        while_logging_snapshots(pair, syncing.result)
    pair.write("insert into t values (2); delete from t where id = 1")
    assert (replica.sync().streams["public-t"].read, ids(replica), replica.told.warnings) == (2, [2], [])
    replica.sync(full_refresh=True)  # the primary is idle, and nobody helps

    with psycopg.connect(pair.primary.url()) as late, ThreadPoolExecutor(1) as pool:
        late.execute("insert into t values (3)")
        pair.write("insert into t values (4)")
        replica.told = Told()
        syncing = pool.submit(replica.sync, full_refresh=True)
        wait_until(is_told, "the snapshot waits for the open transaction")
        late.commit()
        while_logging_snapshots(pair, syncing.result)
    assert ids(replica) == [2, 3, 4]

    pair.standby.promote()
    for id in (5, 6):
        pair.copy.execute("insert into t values (%s)", [id])
        assert replica.sync().streams["public-t"].read == 1
    assert ids(replica) == [2, 3, 4, 5, 6]


def test_a_conflict_with_recovery_is_worth_another_try_and_a_destroyed_slot_says_why(pair):
    while_logging_snapshots(pair, lambda: pair.copy.execute(SLOT))
    follow(pair.replica, pair.standby, slot="dba")
    with closing(PgConnection.to(DatabaseSettings(pair.standby.url()), Told())) as link:
        link.rows("begin isolation level repeatable read; table t")
        pair.db.execute("create table gone ()")
        pair.db.execute("delete from t; drop table gone")
        pair.db.execute("vacuum t, pg_class")
        pair.write("insert into t values (2)")  # a vacuum does not wait for its log to be written
        with pytest.raises(SourceUnavailableError, match="conflict with recovery"):
            link.rows("table t")
    with pytest.raises(SourceError, match=r"conflicted with recovery.*--full-refresh"):
        pair.replica.sync()


def test_a_bookmark_is_refused_by_a_server_that_lacks_its_commits(pair):
    replica = pair.replica
    while_logging_snapshots(pair, lambda: pair.copy.execute(SLOT))
    pair.db.execute(SLOT)
    pair.standby.promote()
    pair.db.execute("insert into t values (2)")
    follow(replica, pair.primary, slot="dba")
    pair.copy.execute("insert into t select generate_series(3, 1000)")  # so its log has passed the bookmark
    before = pair.copy.execute("select confirmed_flush_lsn from pg_replication_slots").fetchall()
    with pytest.raises(SourceError, match=r"lost in a failover.*--full-refresh"):
        follow(replica, pair.standby, slot="dba")
    assert pair.copy.execute("select confirmed_flush_lsn from pg_replication_slots").fetchall() == before

    with postgres_server(build="postgres-18") as other, psycopg.connect(other.url(), autocommit=True) as db:
        db.execute("create table t (id int primary key); create publication dba for table t")
        db.execute(SLOT)
        for _ in range(5):
            db.execute("create table filler (); drop table filler; select pg_switch_wal()")
        with pytest.raises(SourceError, match="loaded from another server"):
            follow(replica, other, slot="dba")
    assert ids(replica) == [1, 2]


@pytest.mark.parametrize("build", ["postgres-13"])
def test_an_older_standby_is_refused_with_the_cause(pair):
    with pytest.raises(ConfigError, match="standby of Postgres 13, and only from 16 on"):
        follow(pair.replica, pair.standby)


def test_the_check_says_which_sql_is_for_the_primary(pair):
    pair.write("create table u (id int primary key)")
    database = {"url": pair.standby.url(), "publication": "dba", "slot": "dba"}
    pair.replica.configure(database=database, replication="log_based")
    project = Folder(pair.replica.path, starts_cold=False)
    _, first, second = project.run("check", exit=1).stdout.split("-- As an administrator, run this on the ")
    assert first.startswith("primary server")
    pair.write(first.partition("\n")[2])
    while_logging_snapshots(pair, lambda: [pair.copy.execute(sql) for sql in second.splitlines()[1:]])
    project.run("check")
