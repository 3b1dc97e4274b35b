from contextlib import contextmanager

import duckdb

from support.destinations.backend import Backend
from tapgate.destinations.duckdb import destination as product
from tapgate.destinations.duckdb.session import DuckDBSession

CAPABILITIES = product.DuckDB.capabilities


class DuckDB(Backend):
    url = "duckdb:///w.duckdb"
    session_class = DuckDBSession

    def run(self, destination, sql):
        with duckdb.connect(destination.label) as db:
            db.execute(f"create schema if not exists {destination.dataset}; set schema = '{destination.dataset}'")
            return [value for (value,) in db.execute(sql).fetchall()]

    def make_table(self, destination, name):
        self.run(destination, f"create table {name} as select 7 as id")

    def ids_in(self, destination, name):
        return self.run(destination, f"select id from {name} order by id")

    def drop_table(self, destination, name):
        self.run(destination, f"drop table {name}")

    def table_names(self, destination):
        return self.run(destination, "select table_name from duckdb_tables()")


@contextmanager
def start(folder):
    yield DuckDB()
