"""A third party's log-based tap confirms its slot from the state file that Tapgate keeps current."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.harness import lacking, wait_until
from support.servers.postgres import PASSWORD
from tapgate.core.report import Observer


class Polls(Observer):
    """The tap looks at its state file every 10 seconds, and says so."""

    count = 0

    def info(self, message):
        self.count += "wal message received was" in message


@pytest.mark.parametrize("build", ["postgres"])  # the system's own, which has wal2json
def test_pipelinewises_slot_never_passes_what_was_committed(db, server, replica, slots):
    name = db.info.dbname
    if not db.execute(
        "select 1 from pg_config where name = 'PKGLIBDIR' and 'wal2json.so' in (select pg_ls_dir(setting))"
    ).fetchone():
        lacking("wal2json")
    db.execute("create table t (id int primary key); insert into t values (0)")
    db.execute("select pg_create_logical_replication_slot(%s, 'wal2json')", [f"pipelinewise_{name}"])
    login = {"host": "127.0.0.1", "port": server.port, "user": "postgres", "password": PASSWORD, "dbname": name}

    def configure(seconds):
        replica.configure(
            database=None,
            tap={"package": "pipelinewise-tap-postgres==2.1.0", "command": "tap-postgres"},
            config=login | {"logical_poll_total_seconds": seconds, "break_at_end_lsn": True},
            streams={"public-t": {"replication": "log_based"}},
            checkpoint={"rows": 1},
        )

    def confirmed():
        return next(iter(slots().values()))

    def committed():
        return replica.state()["bookmarks"]["public-t"]["lsn"]

    configure(1)
    replica.sync()
    first = committed()
    db.execute("insert into t select generate_series(1, 10500)")  # the tap sends a STATE after 10,000
    configure(120)
    destination, polls, while_waiting, afterwards = replica.destination, Polls(), [], []
    commit = destination.commit

    def slow_commit(load):
        if while_waiting:
            return commit(load)
        wait_until(lambda: polls.count, "the tap has looked at its state file")
        while_waiting.append(confirmed())
        counts = commit(load)
        afterwards.append(committed())
        return counts

    destination.commit = slow_commit
    with ThreadPoolExecutor() as pool:
        run = pool.submit(replica.source.sync, destination, polls)
        try:
            wait_until(lambda: run.done() or (afterwards and confirmed() > first), "the slot moves")
            assert while_waiting[0] <= first < confirmed() == afterwards[0]
        finally:
            db.execute("select pg_terminate_backend(active_pid) from pg_replication_slots where database = %s", [name])
        assert run.result().error
    assert confirmed() <= committed()

    db.execute("insert into t values (10501)")
    configure(1)
    replica.sync()
    assert replica.live("public_t", "id") == [(id,) for id in range(10502)]
