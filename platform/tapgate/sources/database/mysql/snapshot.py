"""A consistent snapshot, and its place in the binlog."""

import time
from collections.abc import Callable, Collection
from typing import TypeVar

from tapgate.core.errors import SourceError
from tapgate.sources.database.base import TableName, UnreadableTableError
from tapgate.sources.database.mysql.binlog.events import BinlogOffset
from tapgate.sources.database.mysql.binlog.position import end_of_log
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError, quoted
from tapgate.sources.database.mysql.tables import read_tables

T = TypeVar("T")
PATIENCE_SECONDS = 5
_TABLE_CHANGED = 1412


def begin_snapshot(connection: MySqlConnection, tables: Collection[TableName]) -> None:
    _holding(connection, tables, lambda: _begin(connection))


def begin_placed_snapshot(connection: MySqlConnection, tables: Collection[TableName]) -> BinlogOffset:
    """Begin a snapshot, and give an offset before which it has every change of the log."""
    return _holding(connection, tables, lambda: _begin_placed(connection, tables))


def _holding(connection: MySqlConnection, names: Collection[TableName], begin: Callable[[], T]) -> T:
    """Begin, and read each table once: that holds off a TRUNCATE or a rebuild, which takes it out of the snapshot."""
    tables = [table.name for table in read_tables(connection, names) if not table.is_view]
    attempts = 3
    while True:
        begun = begin()
        try:
            for table in tables:
                connection.rows(f"SELECT 1 FROM {quoted(*table)} LIMIT 1")
        except ServerError as error:
            if error.code != _TABLE_CHANGED or not (attempts := attempts - 1):
                raise UnreadableTableError(str(error), table) from None
            connection.rows("ROLLBACK")
        else:
            return begun


def _begin(connection: MySqlConnection) -> None:
    connection.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    connection.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")


def _begin_placed(connection: MySqlConnection, tables: Collection[TableName]) -> BinlogOffset:
    if connection.is_mariadb:
        _begin(connection)
        status = {name.lower(): value for name, value in connection.rows("SHOW STATUS LIKE 'binlog_snapshot_%'")}
        return BinlogOffset(status["binlog_snapshot_file"], int(status["binlog_snapshot_position"]))
    # MySQL logs a commit before it shows it, so one under way would be missed by both.
    place = end_of_log(connection)
    if _commits_finish(connection):
        _begin(connection)
        return place
    with MySqlConnection(connection.login) as other:
        try:
            other.rows("SET SESSION lock_wait_timeout = 5")  # writers queue behind the wait
            other.rows("LOCK TABLES " + ", ".join(f"{quoted(*table)} READ" for table in tables))
        except ServerError as error:
            raise SourceError(
                f"{connection.login.label}: no moment between commits was found for a snapshot, and locking the tables "
                f"for one failed: {error.cause}. Sync again, grant LOCK TABLES, or set gtid_mode=ON."
            ) from None
        place = end_of_log(connection)
        _begin(connection)
    return place


def _commits_finish(connection: MySqlConnection) -> bool:
    """Wait for the commits under way. Without GTIDs they can only be counted, and a busy server always has some."""

    def owned() -> set[str]:
        """Parse `uuid:7#thread:8#thread,uuid:…`."""
        servers = (text.strip().split(":") for text in connection.rows("SELECT @@global.gtid_owned")[0][0].split(","))
        return {f"{server}:{number}" for server, *numbers in servers for number in numbers}

    def anonymous() -> int:
        return int(connection.rows("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")[0][1])

    waiting, deadline = owned(), time.monotonic() + PATIENCE_SECONDS
    while waiting or anonymous():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
        waiting = waiting and waiting & owned()
    return True
