"""A trial's source database, as its administrator sees it."""

from contextlib import closing

import psycopg


class Postgres:
    def __init__(self, server, password):
        self.server, self._password = server, password
        self._execute("create schema shop")

    def url(self, port):
        return f"postgresql://postgres:{self._password}@127.0.0.1:{port}/postgres?sslmode=disable&gssencmode=disable"

    def connect(self):
        return psycopg.connect(self.server.url(), autocommit=True, application_name="campaign")

    def stop(self, crash):
        self.server.kill() if crash else self.server.stop()

    def leftovers(self):
        return self._execute(
            "(select 'slot: ' || slot_name from pg_replication_slots where not temporary offset 1) "
            "union all select 'slot: ' || slot_name from pg_replication_slots where temporary "
            "union all select 'session: ' || query from pg_stat_activity "
            "where client_port is not null and application_name <> 'campaign'"
        )

    def clear(self):
        """Return whether all is gone. A session takes a moment to end."""
        if self._execute("select pg_terminate_backend(active_pid) from pg_replication_slots where active"):
            return False
        self._execute("select pg_drop_replication_slot(slot_name) from pg_replication_slots")
        for name in self._execute("select pubname from pg_publication"):
            self._execute(f'drop publication "{name}"')
        self._execute("drop schema shop cascade")
        return True

    def _execute(self, sql):
        return _first_column(self, sql)


class MySQL:
    def __init__(self, server, password):
        self.server, self._password = server, password
        self._execute("create database shop character set utf8mb4")
        self._execute(f"create user if not exists tapgate@'127.0.0.1' identified by '{password}'")
        self._execute("grant select, replication slave, replication client on *.* to tapgate@'127.0.0.1'")

    def url(self, port):
        return f"mysql://tapgate:{self._password}@127.0.0.1:{port}/shop?ssl-mode=disabled"

    def connect(self):
        return self.server.connect()

    def stop(self, crash):
        self.server.stop(kill=crash)

    def leftovers(self):
        # The server learns that a reader of the binlog has gone only when it next has something to send.
        return self._execute(
            "select concat('session: ', command) from information_schema.processlist "
            "where user = 'tapgate' and command not like 'Binlog Dump%'"
        )

    def clear(self):
        self._execute("drop database shop")
        return True

    def _execute(self, sql):
        return _first_column(self, sql)


def _first_column(database, sql):
    with closing(database.connect()) as connection, connection.cursor() as cursor:
        cursor.execute(sql)
        return [value for (value,) in cursor.fetchall()] if cursor.description else []
