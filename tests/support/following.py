"""Follows a source in a thread of this process, without Dagster."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import duckdb

from support.databases.replica import Told
from support.databases.snapshots import Watcher
from support.harness import wait_until
from tapgate.sources.base import Following


class Follower(Told):
    """Its `report` is there once it has ended."""

    def __init__(self, pool, source):
        super().__init__()
        self.following = Following(until=time.monotonic() + 600)
        self._sync = pool.submit(source.sync, source.store.open(source.dataset), self, following=self.following)

    @property
    def report(self):
        return self._sync.result(timeout=120)

    def until(self, condition):
        def holds():
            assert not self._sync.done(), self.report.error
            with suppress(duckdb.Error):  # the file is in use, or the table or column is yet to come
                return condition()

        wait_until(holds, "the follower has loaded it")


@contextmanager
def followed(source):
    with ThreadPoolExecutor(1) as pool:
        follower = Follower(pool, source)
        try:
            wait_until(lambda: follower.following.is_live or follower._sync.done(), "it has caught up")
            yield follower
        finally:
            follower.following.stop.set()


def changed_during_snapshot(source, change):
    """Follow through one slow snapshot, at whose start the change is made. Give the streams of each commit."""
    destination, commits = source.store.open(source.dataset), []
    commit = destination.commit

    def noted_commit(load):
        commits.append([part.table.stream for part in load.tables if part.rows.count])
        return commit(load)

    destination.commit = noted_commit
    watcher = Watcher(lambda: (change(), time.sleep(1)))
    assert source.sync(destination, watcher, following=Following(until=0, pass_seconds=0)).error is None
    return commits
