"""A project whose source `db` is a database, synced without Dagster. As a program, it syncs the current folder's."""

import json
import os
import signal
import sys
from pathlib import Path

import duckdb

from tapgate.core.report import Observer
from tapgate.pipeline.stored import read_state
from tapgate.project.project import read_project


class Told(Observer):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


def differences(verification):
    for found in verification.streams.values():
        if found.error:
            raise found.error
    return {stream: (found.missing, found.extra, found.different) for stream, found in verification.streams.items()}


class Replica:
    def __init__(self, path, url):
        self.path, self.url = path, url
        self.told = Told()

    def configure(self, **settings):
        source = {"database": self.url and {"url": self.url}, "discover_every": "never", **settings}
        document = {"destinations": {"warehouse": {"url": "duckdb:///warehouse.duckdb"}}, "sources": {"db": source}}
        (self.path / "tapgate.yaml").write_text(json.dumps(document, indent=2))

    @property
    def source(self):
        return read_project(self.path / "tapgate.yaml").source("db")

    @property
    def destination(self):
        return self.source.store.open("db")

    def sync(self, **options):
        """Sync, and raise the run's error."""
        self.told = Told()
        report = self.source.sync(self.destination, self.told, **options)
        if report.error:
            raise report.error
        return report

    def verify(self, **options):
        """Give each stream's differences as (missing, extra, different), and raise any error."""
        self.verification = self.source.verify(self.destination, self.told, **options)
        return differences(self.verification)

    def follow(self, *tables, **settings):
        """Sync those tables of Postgres's schema `public`, and no others, as log-based streams."""
        streams = {f"public-{table}": {"replication": "log_based"} for table in tables}
        self.configure(select=list(streams), streams=streams, **settings)
        return self.sync()

    def state(self):
        return json.loads(read_state(self.destination, "db") or "{}")

    def rows(self, sql):
        with duckdb.connect(self.path / "warehouse.duckdb", read_only=True) as db:
            db.execute("set TimeZone = 'UTC'")
            return db.execute(sql).fetchall()

    def live(self, table, columns="columns('^[a-z]')"):
        return self.rows(f"select {columns} from db.{table} where _sdc_deleted_at is null order by all")


def _sync_until_killed(steps):
    """Die just before or just after a commit, once so many such moments have passed."""
    replica = Replica(Path.cwd(), None)
    destination = replica.destination
    commit, left = destination.commit, iter(range(steps, -1, -1))

    def step():
        if not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    def fatal_commit(load):
        step()
        counts = commit(load)
        step()
        return counts

    destination.commit = fatal_commit
    print("started", flush=True)
    if error := replica.source.sync(destination, Observer()).error:
        raise error


if __name__ == "__main__":
    _sync_until_killed(int(sys.argv[1]))
