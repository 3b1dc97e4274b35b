"""A consistent snapshot, and its place in the binlog."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from tapgate.core.errors import SourceError
from tapgate.sources.database.base import TableName, UnreadableTableError
from tapgate.sources.database.mysql.binlog.events import FIRST_OFFSET, BinlogOffset, events_from
from tapgate.sources.database.mysql.binlog.transactions import TransactionReader
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError, quoted
from tapgate.sources.database.mysql.tables import read_tables

T = TypeVar("T")
PATIENCE_SECONDS = 5
_TABLE_CHANGED = 1412
_SHARING_SECONDS = 2


_NEEDED = {"log_bin": "ON", "binlog_format": "ROW", "binlog_row_image": "FULL", "binlog_row_metadata": "FULL"}
_PARSE_ERROR = 1064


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
        begun = _with_helpers(connection, begin)
        try:
            for table in tables:
                connection.rows(f"SELECT 1 FROM {quoted(*table)} LIMIT 1")
        except ServerError as error:
            if error.code != _TABLE_CHANGED or not (attempts := attempts - 1):
                raise UnreadableTableError(str(error), table) from None
            connection.rows("ROLLBACK")
        else:
            return begun


def _with_helpers(connection: MySqlConnection, begin: Callable[[], T]) -> T:
    """Have the helpers begin while nothing commits. Do without them on a server that is never that quiet."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while connection.helpers and time.monotonic() < deadline:
        before = end_of_log(connection)
        if not (connection.is_mariadb or _commits_finish(connection, before, PATIENCE_SECONDS)):
            break
        begun = begin()
        try:
            for helper in connection.helpers:
                _begin(helper)
            if connection.is_mariadb:
                is_shared = len({_snapshot_place(member) for member in (connection, *connection.helpers)}) == 1
            else:
                is_shared = end_of_log(connection) == before
        except SourceError:
            break
        if is_shared:
            return begun
        time.sleep(0.005)
    connection.close_helpers()
    return begin()


def logs_every_commit(connection: MySqlConnection, schemas: Collection[str]) -> bool:
    """Tell whether the user can see from the binlog's position that nothing has committed."""
    variables = connection.variables
    if variables.get("log_bin") != "ON":
        return False
    try:
        only, never = (set(filter(None, names.split(","))) for names in _status(connection)[2:4])
        if "ON" not in (variables.get("log_replica_updates"), variables.get("log_slave_updates")) and _is_replica(
            connection
        ):
            return False
    except ServerError:
        return False
    return only.issuperset(schemas) if only else never.isdisjoint(schemas)


def _snapshot_place(connection: MySqlConnection) -> BinlogOffset:
    status = {name.lower(): value for name, value in connection.rows("SHOW STATUS LIKE 'binlog_snapshot_%'")}
    return BinlogOffset(status["binlog_snapshot_file"], int(status["binlog_snapshot_position"]))


def _begin(connection: MySqlConnection) -> None:
    connection.rows("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    connection.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")


def _begin_placed(connection: MySqlConnection, tables: Collection[TableName]) -> BinlogOffset:
    if connection.is_mariadb:
        _begin(connection)
        return _snapshot_place(connection)
    # MySQL logs a commit before it shows it, so one under way would be missed by both.
    place = end_of_log(connection)
    if not _commits_finish(connection, place, PATIENCE_SECONDS):
        with suppress(ServerError), MySqlConnection(connection.login) as other:  # few users may lock
            other.rows("SET SESSION lock_wait_timeout = 5")  # writers queue behind the wait
            other.rows("LOCK TABLES " + ", ".join(f"{quoted(*table)} READ" for table in tables))
            place = end_of_log(connection)
            _begin(connection)
            return place
        label, patience = connection.login.label, connection.login.patience
        patience.observer.warning(f"{label}: the snapshot waits for transactions that are committing or replicating.")
        if not _commits_finish(connection, place, patience.seconds):
            raise SourceError(
                f"{label}: no moment between commits was found for a snapshot in {patience.seconds:g} s, and the "
                "tables could not be locked for one. Sync again, raise `timeout_seconds`, or grant LOCK TABLES."
            )
    _begin(connection)
    return place


def _commits_finish(connection: MySqlConnection, place: BinlogOffset, seconds: float) -> bool:
    """Wait for the commits that were logged before that place. Those without GTIDs can only be counted."""

    def owned() -> set[str]:
        """Parse `uuid:7#thread:8#thread,uuid:…`."""
        servers = (text.strip().split(":") for text in connection.rows("SELECT @@global.gtid_owned")[0][0].split(","))
        return {f"{server}:{number}" for server, *numbers in servers for number in numbers}

    def anonymous() -> int:
        return int(connection.rows("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")[0][1])

    def are_overtaken() -> bool:
        """Commits end in the log's order, so those under way are its last. A busy server always has some."""
        if connection.variables["binlog_order_commits"] != "ON" or (end := end_of_log(connection)) == place:
            return False
        under_way = len(owned()) + anonymous()
        later = TransactionReader(connection.login, (), lambda _: False).gtids(place, end)
        return len(list(islice(later, under_way))) == under_way

    waiting, began = owned(), time.monotonic()
    while waiting or anonymous():
        waited = time.monotonic() - began
        if waited > (PATIENCE_SECONDS if connection.login.patience.is_hurried else seconds):
            return False
        if waited > 0.05 and are_overtaken():
            return True
        time.sleep(min(max(0.002, waited / 4), 1))
        waiting = waiting and waiting & owned()
    return True


# Where the binlog stands, and whether it can be trusted to hold every change.


def check_logging(connection: MySqlConnection) -> None:
    if wrong := wrong_settings(connection):
        needed = ", ".join(f"{name}={value}" for name, value in wrong.items())
        raise SourceError(
            f"{connection.login.label}: log-based streams need {needed}. Set that on the server, and sync again."
        )


def wrong_settings(connection: MySqlConnection) -> dict[str, str]:
    """Give the value that each of them must have."""
    variables = connection.variables
    if "binlog_row_metadata" not in variables:
        raise SourceError(
            f"{connection.login.label}: log-based streams need MySQL 8.0 or MariaDB 10.5, whose binlogs name their "
            "columns. Use `replication: incremental` on this server."
        )
    wrong = {name: value for name, value in _NEEDED.items() if variables[name] != value}
    if variables.get("binlog_row_value_options"):
        wrong["binlog_row_value_options"] = "''"
    with suppress(ServerError):  # a user who may not ask cannot read the binlog either
        if "ON" not in map(variables.get, ("log_replica_updates", "log_slave_updates")) and _is_replica(connection):
            wrong["log_slave_updates"] = "ON"
    return wrong


def check_schemas(connection: MySqlConnection, schemas: Collection[str]) -> None:
    label = connection.login.label
    only, never = (set(filter(None, names.split(","))) for names in _status(connection)[2:4])
    for schema in schemas:
        is_logged = schema in only if only else schema not in never
        if not is_logged:
            raise SourceError(
                f"{label}: the binlog leaves out the database {schema}. Change binlog_do_db or binlog_ignore_db on the "
                "server, or use `replication: incremental`."
            )


def end_of_log(connection: MySqlConnection) -> BinlogOffset:
    file, offset, *_ = _status(connection)
    return BinlogOffset(file, int(offset))


def log_files(connection: MySqlConnection) -> dict[str, int]:
    return {file: size for file, size, *_ in connection.rows("SHOW BINARY LOGS")}


def origin_of(connection: MySqlConnection, file: str) -> str:
    return next(events_from(connection.login, BinlogOffset(file, FIRST_OFFSET))).origin


def _status(connection: MySqlConnection) -> tuple[str, ...]:
    try:
        return connection.rows("SHOW MASTER STATUS")[0]
    except ServerError as error:
        if error.code != _PARSE_ERROR:
            raise
    return connection.rows("SHOW BINARY LOG STATUS")[0]  # its name from MySQL 8.4 on


def _is_replica(connection: MySqlConnection) -> bool:
    if connection.is_mariadb:
        return bool(int(connection.rows("SHOW GLOBAL STATUS LIKE 'Slaves_running'")[0][1]))
    with suppress(ServerError):
        return bool(connection.rows("SHOW REPLICA STATUS"))
    return bool(connection.rows("SHOW SLAVE STATUS"))
