"""Where the binlog stands, and whether it can be trusted to hold every change."""

from collections.abc import Collection
from contextlib import suppress

from tapgate.core.errors import SourceError
from tapgate.sources.database.mysql.binlog.events import FIRST_OFFSET, BinlogOffset, events_from
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError

_NEEDED = {"log_bin": "ON", "binlog_format": "ROW", "binlog_row_image": "FULL", "binlog_row_metadata": "FULL"}
_PARSE_ERROR = 1064


def check_logging(connection: MySqlConnection) -> None:
    label, variables = connection.login.label, connection.variables
    if "binlog_row_metadata" not in variables:
        raise SourceError(
            f"{label}: log-based streams need MySQL 8.0 or MariaDB 10.5, whose binlogs name their columns. "
            "Use `replication: incremental` on this server."
        )
    wrong = [f"{name}={value}" for name, value in _NEEDED.items() if variables[name] != value]
    if variables.get("binlog_row_value_options"):
        wrong.append("binlog_row_value_options=''")
    logs_replicated_changes = "ON" in (variables.get("log_replica_updates"), variables.get("log_slave_updates"))
    if not logs_replicated_changes and _is_replica(connection):
        wrong.append("log_slave_updates=ON")
    if wrong:
        raise SourceError(
            f"{label}: log-based streams need {', '.join(wrong)}. Set that on the server, and sync again."
        )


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
