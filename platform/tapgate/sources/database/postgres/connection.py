"""A connection whose values are printed the same way on every server, and whose errors are ours."""

import os
import re
import selectors
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from selectors import EVENT_READ, BaseSelector
from typing import Any

import psycopg
from psycopg import pq, sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGconn, PGresult

from tapgate.core.errors import ConfigError, SourceError
from tapgate.sources.database.base import TableName, UnreadableTableError

SAVEPOINT = "tapgate"
_UNREADABLE = (
    "The source's Postgres URL cannot be read. Write it as postgresql://user:password@host:5432/database, with only "
    "libpq's parameters after a ?, and percent-encode any of @ / ? % [ ] or a space in the password."
)
# Each gives way to its environment variable.
_DEFAULTS = {"connect_timeout": ("PGCONNECT_TIMEOUT", "10"), "application_name": ("PGAPPNAME", "tapgate")}
_KEEP_ALIVE = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}
_SETTINGS = """
    SET DateStyle = 'ISO, YMD'; SET TimeZone = 'UTC'; SET IntervalStyle = 'iso_8601'; SET extra_float_digits = 3;
    SET bytea_output = 'hex'; SET lc_monetary = 'C'; SET row_security = off; SET statement_timeout = 0;
    SET idle_in_transaction_session_timeout = 0; SET standard_conforming_strings = on
"""
_ADVICE = {
    "row-level security": "It would hide rows. Give the user BYPASSRLS, or read a view of the rows that it may see.",
    "replication slots|walsender|wal.sender|replication role": (
        "Log-based streams need a user with REPLICATION, a free WAL sender and two free slots "
        "(max_wal_senders, max_replication_slots)."
    ),
    "must be owner|permission denied for database": (
        "The user needs CONNECT; for log-based streams also CREATE on the database, and to own their tables "
        "and partitions."
    ),
    "password|authentication|role .* does not exist": "Check the user and password.",
    "database .* does not exist": "Correct its name in the URL.",
    "pg_hba": "Allow this user and machine in the server's pg_hba.conf, or set `sslmode` as it demands.",
    "permission denied": "Grant the user USAGE on the schema and SELECT on the table.",
    "refused|timeout expired|resolve|translate host": "Check the host and port, and that the server is running.",
}


ATTEMPTS = 5
# pg_class is as the snapshot sees it, and the function tells how things are now.
_REWRITTEN = """
    WITH RECURSIVE tree (oid) AS (
        SELECT unnest($1::text[])::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
    )
    SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relfilenode <> pg_relation_filenode(oid)
"""


class RefusedValueError(SourceError):
    """The server cannot convert a value, or its type does not allow it."""


def parameters_of(url: str) -> dict[str, Any]:
    """Parse the URL. No error quotes it, as libpq's would: a part of it that is out of place may be the password."""
    rest = url.partition("://")[2]
    authority, _, path = rest.partition("/")
    if "\0" in rest:  # libpq would ignore all that follows, `sslmode` included
        raise ConfigError(_UNREADABLE)
    try:
        given = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        raise ConfigError(_UNREADABLE) from None
    if authority.count("@") > 1 or "@" in path.partition("?")[0] or re.search("[^0-9,]", str(given.get("port", ""))):
        raise ConfigError(_UNREADABLE)
    defaults = {key: value for key, (variable, value) in _DEFAULTS.items() if variable not in os.environ}
    return {**defaults, **_KEEP_ALIVE, **given, "client_encoding": "UTF8"}


def quoted(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


class CopyChannel:
    """COPY, out or both ways, through libpq itself: `cursor.copy` is slow for each row, and refuses replication."""

    def __init__(self, driver: PGconn, selector: BaseSelector) -> None:
        self._driver = driver
        self._selector = selector
        selector.register(driver.socket, EVENT_READ)
        # Gives a length and a message. The length is 0 where none has arrived yet, and -1 at the end.
        self.next_message = partial(driver.get_copy_data, 1)
        self.take_arrived = driver.consume_input  # does not wait

    def start(self, command: str) -> None:
        self._driver.send_query(command.encode())
        self._flush()
        self.check_result()

    def send(self, message: bytes) -> None:
        self._driver.put_copy_data(message)
        self._flush()

    def receive(self, gather_seconds: float = 0) -> bool:
        """Wait up to a second for more, and tell whether any came. If none is there yet, let it gather that long."""
        is_ready = bool(self._selector.select(0))
        if not is_ready:
            time.sleep(gather_seconds)
            is_ready = bool(self._selector.select(1))
        self._driver.consume_input()
        return is_ready

    def check_result(self) -> None:
        """Wait for the command's next result, and raise it if it is an error."""
        result = self._next_result()
        if result and result.status == pq.ExecStatus.FATAL_ERROR:
            with suppress(psycopg.Error):
                self._next_result()  # the end of the command, after which the connection takes another
            raise psycopg.errors.error_from_result(result)

    def _next_result(self) -> PGresult | None:
        while self._driver.is_busy():
            self.receive()
        return self._driver.get_result()

    def _flush(self) -> None:
        while self._driver.flush():
            self.receive()


class PgConnection:
    """Connects when it is first used, and again after `close`."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._driver: psycopg.Connection[Any] | None = None
        self._money_scale = 2
        self._others: list[PgConnection] = []
        port = f":{parameters['port']}" if parameters.get("port") else ""
        self.label = f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"

    def another(self, **parameters: str) -> "PgConnection":
        """Give a second connection to the database, which is interrupted with this one."""
        other = PgConnection(self._parameters | parameters)
        self._others.append(other)
        return other

    @property
    def money_scale(self) -> int:
        """Give the fraction digits of the server's own currency."""
        with self._used():
            return self._money_scale

    @property
    def encoding(self) -> str:
        """Give the one in which to ask for values. SQL_ASCII holds any bytes, of which the server would refuse some."""
        with self._used() as driver:
            return "SQL_ASCII" if driver.pgconn.parameter_status(b"server_encoding") == b"SQL_ASCII" else "UTF8"

    @property
    def server_version(self) -> int:
        with self._used() as driver:
            return driver.info.server_version

    def rows(self, query: str, *values: Any) -> list[tuple[Any, ...]]:
        with self._used() as driver:
            cursor = driver.execute(query, values or None)
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: str, *values: Any) -> Any:
        return next((row[0] for row in self.rows(query, *values)), None)

    def printed_row(self, query: str, *values: Any) -> list[str | None] | None:
        """Give the first row, as COPY and the log print it."""
        with self._used() as driver:
            result = driver.execute(query, values).pgresult
            if not (result and result.ntuples):
                return None
            cells = (result.get_value(0, column) for column in range(result.nfields))
            return [None if cell is None else bytes(cell).decode() for cell in cells]

    def literal(self, value: str | Sequence[str | None]) -> str:
        """Quote a value for COPY, which takes no parameters."""
        with self._used() as driver:
            return sql.Literal(value).as_string(driver)

    def copy(self, query: str, size: int, place: str) -> Generator[list[memoryview], None, None]:
        """Give the rows as CSV, in lists of about `size` bytes."""
        with self.wire(place) as wire:
            wire.start(f"COPY ({query}) TO STDOUT (FORMAT csv, ENCODING '{self.encoding}')")
            rows, room, next_row = [], size, wire.next_message
            while True:
                length, row = next_row()
                if length > 0:
                    rows.append(row)
                    if (room := room - length) <= 0:
                        yield rows
                        rows, room = [], size
                elif length == 0:
                    wire.receive()
                else:
                    break
            wire.check_result()
            wire.check_result()
        if rows:
            yield rows

    @contextmanager
    def wire(self, place: str) -> Iterator[CopyChannel]:
        """Lend the connection for a COPY. One that is left midway is of no more use, and is closed."""
        with self._used(place) as driver, selectors.DefaultSelector() as selector:
            try:
                yield CopyChannel(driver.pgconn, selector)
            except BaseException:
                if driver.info.transaction_status == pq.TransactionStatus.ACTIVE:
                    self.interrupt()
                    self.close()
                raise

    @property
    def is_lost(self) -> bool:
        return self._driver is not None and self._driver.broken

    def recover(self) -> bool:
        """Go on after an error, from the transaction's savepoint if it has one. Return false if it is lost."""
        if self._driver is None:
            return False
        try:
            if self._driver.info.transaction_status == pq.TransactionStatus.INERROR:
                self._driver.execute(f"ROLLBACK TO {SAVEPOINT}")
            self._driver.execute("SELECT")
        except psycopg.Error:
            return False
        return True

    def roll_back(self) -> None:
        if self._driver and self._driver.info.transaction_status != pq.TransactionStatus.IDLE:
            self.rows("ROLLBACK")

    def interrupt(self) -> None:
        for other in self._others:
            other.interrupt()
        if driver := self._driver:
            with suppress(psycopg.Error):
                driver.cancel_safe(timeout=5)

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.close()

    @contextmanager
    def _used(self, place: str = "") -> Iterator[psycopg.Connection[Any]]:
        try:
            yield self._driver or self._connect()
        except psycopg.Error as error:
            told = error.diag.message_primary or re.split(r"(?:failed|FATAL): +", str(error).partition("\n")[0])[-1]
            known = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, told, re.IGNORECASE))
            advice = next(known, "Mend that and run again; the run resumes from its last commit.")
            what = f"{place} of {self.label}" if place else self.label
            kind = RefusedValueError if (error.sqlstate or "").startswith(("22", "23")) else SourceError
            raise kind(f"Could not read {what}: {told}. {advice}") from None

    def _connect(self) -> psycopg.Connection[Any]:
        self._driver = driver = psycopg.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self._parameters
        )
        if "replication" not in self._parameters:
            (self._money_scale,) = driver.execute("SELECT scale(0::money::numeric)").fetchall()[0]
        driver.execute(_SETTINGS)
        if driver.info.server_version >= 140000:  # it waits while another connection streams the log
            driver.execute("SET idle_session_timeout = 0")
        if driver.info.server_version >= 170000:
            driver.execute("SET transaction_timeout = 0")
        return driver


# A transaction in which all tables are read as of one moment.


def begin_snapshot(connection: PgConnection, tables: Collection[TableName], exported: str | None = None) -> bool:
    """Return false where a table was truncated or rewritten before it was locked: the snapshot would see it empty."""
    names = [quoted(*table) for table in tables]
    connection.rows("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    if exported:
        connection.rows(f"SET TRANSACTION SNAPSHOT {connection.literal(exported)}")
    connection.rows(f"SAVEPOINT {SAVEPOINT}")
    for table, name in zip(tables, names, strict=True):
        try:
            connection.rows(f"SELECT FROM {name} LIMIT 0")  # LOCK would refuse some views, and need more rights
        except SourceError as error:
            raise UnreadableTableError(str(error), table) from None
    if connection.rows(_REWRITTEN, names):
        connection.roll_back()
        return False
    connection.rows(f"RELEASE {SAVEPOINT}; SAVEPOINT {SAVEPOINT}")  # going back to this one keeps the locks
    return True


def no_snapshot(connection: PgConnection) -> SourceError:
    return SourceError(
        f"Tables of {connection.label} were truncated or rewritten each time a snapshot began. Run again."
    )
