"""The log is streamed: the server holds no backlog for us, and reading confirms nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.harness import wait_until
from tapgate.core.errors import DestinationError, SourceError
from tapgate.core.report import Observer
from tapgate.sources.database.base import DatabaseSettings
from tapgate.sources.database.postgres.connection import PgConnection
from tapgate.sources.database.postgres.replication import HEADER, Goal, stream_messages

ROWS = 40_000  # more than the sockets between us and the server hold
FILL = "insert into t select n, repeat('x', 500) from generate_series(%s::int, %s::int) n"


@pytest.fixture(autouse=True)
def followed(db, replica):
    db.execute("create table t (id int primary key, body text)")
    replica.follow("t")


@pytest.fixture
def link(replica):
    with closing(PgConnection.to(DatabaseSettings(replica.url), Observer())) as link:
        yield link


def log_end(db):
    return int(db.execute("select pg_current_wal_flush_lsn() - '0/0'").fetchone()[0])


def messages_of(link, slot, end):
    return (message[HEADER:] for run in stream_messages(link, slot, slot, 0, Goal(end)) for message in run)


def sender(db):
    query = "select active_pid from pg_replication_slots where active and database = current_database()"
    return db.execute(query).fetchone()


@pytest.mark.parametrize("per_transaction", [500, 10_000])
def test_a_backlog_is_read_though_it_passes_temp_file_limit(db, replica, per_transaction):
    db.execute(f"alter database {db.info.dbname} set temp_file_limit = '1MB'")
    db.execute(f"alter database {db.info.dbname} set work_mem = '64kB'")
    for first in range(0, 10_000, per_transaction):
        db.execute(FILL, [first, first + per_transaction - 1])
    replica.sync()
    assert replica.live("public_t", "count(distinct id), sum(length(body))") == [(10_000, 5_000_000)]


def test_changes_that_were_read_but_not_committed_are_read_again(db, replica, slots):
    db.execute(FILL, [1, 3])
    before = slots()

    def refuse(load):
        raise DestinationError("full")

    destination = replica.destination
    destination.commit = refuse
    assert str(replica.source.sync(destination, Observer()).error) == "full"
    assert slots() == before
    replica.sync()
    assert replica.live("public_t", "id") == [(1,), (2,), (3,)]


def test_the_stream_has_the_commits_before_its_end_and_no_later_one(db, link, slots):
    db.execute(FILL, [1, 2])
    link.rows("begin; insert into t values (3, 'begun before the end')")
    end = log_end(db)
    link.rows("commit")
    inserts = [message for message in messages_of(link, *slots(), end) if message.startswith(b"I")]
    assert len(inserts) == 2


@pytest.mark.parametrize("per_transaction", [100, ROWS])
def test_a_reader_that_is_hung_up_on_gets_each_message_once_and_confirms_nothing(
    db, replica, link, slots, per_transaction
):
    for first in range(0, ROWS, per_transaction):
        db.execute(FILL, [first, first + per_transaction - 1])
    before, end = slots(), log_end(db)
    unbroken = [message for message in messages_of(link, *before, end) if not message.startswith(b"R")]
    assert len(unbroken) >= ROWS + 2
    wait_until(lambda: not sender(db), "the slot is free")

    with closing(PgConnection.to(DatabaseSettings(replica.url, timeout_seconds=2), Observer())) as impatient:
        messages = messages_of(impatient, *before, end)
        read = [next(messages)]
        wait_until(lambda: not sender(db), "the server has hung up")
        read += messages
    assert sum(message.startswith(b"R") for message in read) >= 2  # one for each connection
    assert [message for message in read if not message.startswith(b"R")] == unbroken
    assert slots() == before


def test_asking_a_silent_server_for_its_position_confirms_nothing(db, link, slots):
    db.execute(FILL, [1, 1])
    before = slots()
    asked = "select 1 from pg_stat_replication where reply_time is not null"
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(list, messages_of(link, *before, 2**62))
        try:
            wait_until(lambda: db.execute(asked).fetchone(), "the server has been asked")
        finally:
            link.interrupt()
        with pytest.raises(SourceError, match="canceling statement"):
            reading.result()
    assert slots() == before


def test_a_stream_that_is_cut_off_and_cannot_resume_fails(db, link, slots):
    db.execute(FILL, [1, ROWS])
    (name,) = slots()
    messages = messages_of(link, name, log_end(db))
    next(messages)
    db.execute("select pg_terminate_backend(%s)", sender(db))
    wait_until(lambda: not sender(db), "the slot is free")
    db.execute("select pg_drop_replication_slot(%s)", [name])
    with pytest.raises(SourceError, match="Could not read the log of"):
        list(messages)
