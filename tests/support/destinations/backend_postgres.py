from contextlib import contextmanager

import psycopg

from support.destinations.backend import Backend
from support.servers.postgres import postgres_server
from tapgate.destinations.postgres import destination as product
from tapgate.destinations.postgres.session import PostgresSession

CAPABILITIES = product.Postgres.capabilities


class Postgres(Backend):
    session_class = PostgresSession

    def __init__(self, server):
        self.server = server
        self.url = server.url()

    def run(self, destination, sql):
        """The rows of the last statement."""
        schema = f'"{destination.dataset}"'
        with psycopg.connect(self.url, autocommit=True) as db:
            db.execute(f"create schema if not exists {schema}; set search_path = {schema}; set TimeZone = 'UTC'")
            cursor = db.execute(sql)
            while cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else []

    def make_table(self, destination, name):
        self.run(destination, f"create table {name} as select 7 as id")

    def ids_in(self, destination, name):
        return [id for (id,) in self.run(destination, f"select id from {name} order by id")]

    def drop_table(self, destination, name):
        self.run(destination, f"drop table {name}")

    def table_names(self, destination):
        query = "select tablename from pg_tables where schemaname = current_schema"
        return [name for (name,) in self.run(destination, query)]


@contextmanager
def start(folder):
    with postgres_server() as server:
        yield Postgres(server)
