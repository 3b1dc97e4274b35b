"""An application that writes seeded transactions to a database, and remembers the tables after each commit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pymysql

from faults.proxy import ROW_MARK

TABLES = ("orders", "items")
ROWS = 200  # of each, at first
COLUMNS = "id, tick, note, body"  # `tick` numbers the transaction that wrote the row
_NOTES = ["", "Zoë's", '京 "q"', "a\tb\n\\", "😀"]
_LOST = (psycopg.OperationalError, pymysql.OperationalError, pymysql.InterfaceError)


class Writer:
    def __init__(self, connect, rng, deletes_rows, moves_bodies):
        self.moments = [{table: {} for table in TABLES}]  # after each commit: by table, the rows by id
        self._connect, self._rng = connect, rng
        self._moves_bodies = moves_bodies  # or Postgres's log lacks a long one when the key changes
        self._kinds = ["insert", "update", "update", "touch", *["insert", "delete", "move"] * deletes_rows]
        self._connection = self._writing = None
        self._stopping = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        for table in TABLES:
            self.execute(f"create table shop.{table} (id integer primary key, tick integer, note text, body text)")
        self.execute("create table shop.clock (tick integer)")
        self.execute("insert into shop.clock values (0)")
        self._transaction(self._fill)

    def execute(self, sql, values=None):
        if self._connection is None:
            self._connection = self._connect()
        with self._connection.cursor() as cursor:
            cursor.execute(sql, values)
            return list(cursor.fetchall()) if cursor.description else []

    def write(self):
        self._transaction(self._change_some, commits=self._rng.random() < 0.9)

    def change_every_row(self):
        self._transaction(self._change_all)

    def start(self):
        self._stopping.clear()
        self._writing = self._thread.submit(self._keep_writing)

    def stop(self):
        """Stop writing, and settle whether a commit that lost its answer has landed."""
        self._stopping.set()
        if self._writing:
            self._writing.result()
        self._disconnect()
        self._transaction(lambda tables, tick: None, commits=False)

    def close(self):
        self._stopping.set()
        self._thread.shutdown()
        self._disconnect()

    def _disconnect(self):
        connection, self._connection = self._connection, None
        if connection:
            with suppress(pymysql.Error):
                connection.close()

    def _keep_writing(self):
        while not self._stopping.wait(0.1):
            try:
                self.write()
            except _LOST:
                self._disconnect()

    def _transaction(self, change, commits=True):
        self.execute("begin")
        [(last,)] = self.execute("select tick from shop.clock for update")
        assert len(self.moments) - last in (1, 2), "the source itself has lost commits"
        del self.moments[last + 1 :]
        tables = {table: dict(rows) for table, rows in self.moments[last].items()}
        change(tables, last + 1)
        self.execute("update shop.clock set tick = tick + 1")
        if commits:
            self.moments.append(tables)
        self.execute("commit" if commits else "rollback")

    def _fill(self, tables, tick):
        for table, rows in tables.items():
            self._insert(table, rows, tick, self._rng.sample(range(2 * ROWS), ROWS))

    def _change_all(self, tables, tick):
        for table, rows in tables.items():
            self.execute(f"update shop.{table} set tick = {tick}")
            rows.update({id: (id, tick, *row[2:]) for id, row in rows.items()})

    def _change_some(self, tables, tick):
        rng = self._rng
        for _ in range(rng.randint(2, 10)):
            table, kind = rng.choice(TABLES), rng.choice(self._kinds)
            rows, note = tables[table], self._note()
            id = rng.choice(sorted(rows)[: rng.choice([10, None])])  # a few keys get many versions
            # Not a key that this transaction has deleted: whether that ends its history is not the campaign's to say.
            free = rng.choice(sorted(set(range(2 * len(rows))) - rows.keys() - self.moments[-1][table].keys()))
            if kind == "insert":
                self._insert(table, rows, tick, [free])
            elif kind == "touch":
                self.execute(f"update shop.{table} set note = note where id = {id}")
            elif kind == "delete":
                self.execute(f"delete from shop.{table} where id = {rows.pop(id)[0]}")
            elif kind == "update":
                self.execute(f"update shop.{table} set tick = {tick}, note = %s where id = {id}", [note])
                rows[id] = (id, tick, note, rows[id][3])
            else:
                rows[free] = (free, tick, note, rows.pop(id)[3])
                body, values = (", body = %s", rows[free][2:]) if self._moves_bodies else ("", [note])
                self.execute(
                    f"update shop.{table} set id = {free}, tick = {tick}, note = %s{body} where id = {id}", values
                )

    def _insert(self, table, rows, tick, ids):
        new = [(id, tick, self._note(), self._body()) for id in ids]
        places = ", ".join(["(%s, %s, %s, %s)"] * len(new))
        self.execute(f"insert into shop.{table} values {places}", [value for row in new for value in row])
        rows.update(zip(ids, new, strict=True))

    def _body(self):
        """Now and then give one that Postgres stores out of line, and leaves out of an update's log."""
        return self._rng.randbytes(1500).hex() if self._rng.random() < 0.05 else None

    def _note(self):
        return f"{ROW_MARK.decode()} {self._rng.randrange(10**6)} {self._rng.choice(_NOTES)}"
