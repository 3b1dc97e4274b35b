"""The destinations of a trial, read without Tapgate."""

import json
import shutil
import tempfile
from contextlib import closing, contextmanager

import duckdb
import psycopg
from filelock import FileLock

from faults.disk import small_disk
from faults.proxy import Proxy


def tables(connection):
    listing = connection.execute("select table_name from information_schema.tables where table_schema = 'shop'")
    return {name for (name,) in listing.fetchall()}


def select(connection, columns, table, rest=""):
    """Give no rows for a table that is not there yet."""
    if table not in tables(connection):
        return []
    return connection.execute(f"select {columns} from shop.{table} {rest}").fetchall()


class DuckDB:
    def __init__(self, trial):
        self.folder = trial.folder / "warehouse"
        self.folder.mkdir()
        self.path = self.folder / "w.duckdb"
        self.url = f"duckdb:///{self.path}"

    def connect(self):
        """Read-only, so that it mends nothing for the next run."""
        return duckdb.connect(self.path, read_only=True) if self.path.exists() else duckdb.connect()

    def on_small_disk(self):
        return small_disk(self.folder)

    def leftovers(self):
        return sorted({path.name for path in self.folder.iterdir()} - {"w.duckdb", "w.duckdb.lock"})


class Files:
    def __init__(self, trial):
        self.folder = trial.folder / "warehouse"
        self.folder.mkdir()
        self.url = f"file://{self.folder}"
        self._own = self.folder / "shop" / "_tapgate"

    @contextmanager
    def connect(self):
        """Show the files that the manifest lists, and its state, as tables."""
        with FileLock(self._own / "lock"), duckdb.connect() as db:
            db.execute("create schema shop")
            for table, files in self._listed().items():
                db.read_parquet(list(map(str, files)), union_by_name=True).create_view(table)
                db.execute(f"create view shop.{table} as from main.{table}")
            if source := self._manifest()["sources"].get("shop"):
                db.execute("create table shop._tapgate_state as select ?::text as state", [source["state"]])
            yield db

    def on_small_disk(self):
        return small_disk(self.folder)

    def leftovers(self):
        own = {self._own / "manifest.json", self._own / "lock"}.union(*self._listed().values())
        return sorted({path for path in self.folder.rglob("*") if path.is_file()} - own)

    def _manifest(self):
        file = self._own / "manifest.json"
        return json.loads(file.read_text()) if file.exists() else {"tables": {}, "sources": {}}

    def _listed(self):
        return {
            table: [
                self._own.parent / table / f"{number:010d}.parquet"
                for first, last in entry["files"]
                for number in range(first, last + 1)
            ]
            for table, entry in self._manifest()["tables"].items()
            if entry["files"]
        }


class Postgres:
    def __init__(self, trial):
        self.server = trial.rig["destination"]
        self.proxy = trial.enter_context(closing(Proxy(self.server.port)))
        self.url = f"postgresql://postgres@127.0.0.1:{self.proxy.port}/postgres?sslmode=disable&gssencmode=disable"
        trial.callback(self._clear)

    @contextmanager
    def connect(self):
        """One snapshot, as a killed run's COMMIT may still be under way."""
        with psycopg.connect(self.server.url()) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            yield connection

    @contextmanager
    def on_small_disk(self):
        """The tables, and not the server's log of changes."""
        with tempfile.TemporaryDirectory() as folder, small_disk(folder) as disk:
            if self.server.user:
                shutil.chown(folder, self.server.user)
            self._execute(f"create tablespace small location '{folder}'")
            self.url += "&options=-cdefault_tablespace%3Dsmall"
            try:
                yield disk
            finally:
                self._clear()
                self._execute("drop tablespace small")

    def leftovers(self):
        return self._execute(
            "select 'session: ' || query from pg_stat_activity where application_name = 'tapgate' "
            "union all select 'table: ' || relname from pg_class where relpersistence = 't' and relkind = 'r'"
        )

    def _clear(self):
        self._execute("drop schema if exists shop cascade")

    def _execute(self, sql):
        with psycopg.connect(self.server.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return [value for (value,) in cursor.fetchall()] if cursor.description else []
