"""A database of the test's own, synced in this process by a user with only the rights that the docs ask for."""

import json

import pytest

from support.servers.mariadb import PASSWORD
from tapgate.core.errors import TapgateError
from tapgate.core.report import Observer
from tapgate.project.project import read_project

only_mariadb = pytest.mark.parametrize("build", ["mariadb"])
only_mysql = pytest.mark.parametrize("build", ["mysql-8.4"])
LOGGED = {"replication": "log_based", "deletes": "hard"}


class Shop(Observer):
    def __init__(self, server, folder):
        self.server, self.folder, self.warnings = server, folder, []
        self.url = server.url("shop", "tapgate", PASSWORD)
        self.database = {}  # its settings beside the URL
        self.db = server.connect()
        self.run(
            "DROP DATABASE IF EXISTS shop; CREATE DATABASE shop CHARACTER SET utf8mb4; USE shop",
            f"CREATE USER IF NOT EXISTS tapgate@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'",
            "GRANT SELECT ON shop.* TO tapgate@'127.0.0.1'",
            "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO tapgate@'127.0.0.1'",
        )

    def warning(self, message):
        self.warnings.append(message)

    def run(self, *scripts, on=None):
        """Return the rows of the last statement."""
        with (on or self.db).cursor() as cursor:
            for sql in "; ".join(scripts).split("; "):
                cursor.execute(sql)
            return list(cursor.fetchall())

    def configure(self, settings=None, **tables):
        streams = {f"shop-{table}": options for table, options in tables.items()}
        source = {"database": {"url": self.url, **self.database}, "streams": streams, **(settings or {})}
        source |= {"select": list(streams)} if streams else {}
        document = {"destinations": {"w": {"url": "duckdb:///warehouse.duckdb"}}, "sources": {"shop": source}}
        self.folder.write("tapgate.yaml", json.dumps(document))

    @property
    def source(self):
        return read_project(self.folder.file).source("shop")

    def sync(self, **options):
        """Return the number of records read."""
        source = self.source
        report = source.sync(source.store.open("shop"), self, **options)
        if report.error:
            raise report.error
        return sum(stream.read for stream in report.streams.values())

    def failure(self, **options):
        with pytest.raises(TapgateError) as caught:
            self.sync(**options)
        assert PASSWORD not in str(caught.value)
        return str(caught.value)

    def bookmark(self, table="t"):
        return json.loads(self.source.store.open("shop").read_source("shop").state)["bookmarks"][f"shop-{table}"]

    def loaded(self, columns="id, v", table="t"):
        return self.folder.rows(f"select {columns} from shop.shop_{table} order by id")

    def assert_equal(self, columns="id, v", table="t"):
        assert self.loaded(columns, table) == self.run(f"SELECT {columns} FROM {table} ORDER BY id")

    def follow(self, more="", **settings):
        """A log-based table `t` of three rows, after its snapshot."""
        self.run(f"CREATE TABLE t (id int PRIMARY KEY, v varchar(50)) {more}")
        self.run("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')")
        self.configure(t=LOGGED | settings)
        assert self.sync() == 3
