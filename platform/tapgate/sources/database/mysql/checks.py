"""Every right and setting that a sync needs, tried without changing anything."""

from collections.abc import Callable, Iterator, Sequence

from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError
from tapgate.core.findings import Finding
from tapgate.core.report import Observer
from tapgate.sources.database.base import FollowedStream, LogPosition, ReplicationOf, SourceTable, TableName
from tapgate.sources.database.mysql.binlog.cascades import ForeignKeys
from tapgate.sources.database.mysql.binlog.log import check_table
from tapgate.sources.database.mysql.binlog.positions import ServerLog
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError, quoted
from tapgate.sources.database.mysql.snapshot import check_schemas, log_files, origin_of, wrong_settings
from tapgate.sources.database.mysql.tables import read_table_names, read_tables

NO_RIGHT_IN_DATABASE = 1044
_DENIED = (NO_RIGHT_IN_DATABASE, 1045, 1142, 1143, 1227)
_NEED_A_RESTART = ("log_bin", "log_slave_updates")
_DAY = 86_400
_SHORT_RETENTION, _GOOD_RETENTION = 3 * _DAY, 7 * _DAY  # the first is less than a weekend's outage
_FEWEST_CONNECTIONS = 4  # the session, its binlog, a transaction that is read again, and the question about a wait


def account_of(connection: MySqlConnection) -> str:
    """Give the account that the server has matched, whose host may be a pattern."""
    user, _, host = connection.rows("SELECT CURRENT_USER()")[0][0].rpartition("@")
    return f"{quoted(user)}@{quoted(host)}"


def grant_of_database(connection: MySqlConnection, name: str) -> str:
    if connection.variables.get("partial_revokes") != "ON":  # or else these are no wildcards
        name = name.replace("\\", "\\\\").replace("_", r"\_").replace("%", r"\%")
    return f"GRANT SELECT ON {quoted(name)}.* TO {account_of(connection)};"


class ServerCheck:
    def __init__(self, connection: MySqlConnection) -> None:
        self._connection, self._variables = connection, connection.variables
        self._account = account_of(connection)

    def findings(self, replication_of: ReplicationOf, positions: Sequence[LogPosition]) -> Iterator[Finding]:
        readable = {table.name: table for table in read_tables(self._connection, None)}
        selected = [name for name in read_table_names(self._connection) if replication_of(name)]
        logged = {name for name in selected if replication_of(name) == "log_based"}
        yield from self._tables(selected, readable, logged)
        if not logged:
            return
        yield from (needs := self.needs_of_the_log())
        if self._variables["log_bin"] == "ON":
            yield self._retention()
            yield self._gtids()
        if all(finding.status != "failed" for finding in needs):
            schemas = sorted({name.schema for name in logged})
            yield _tried("the databases in the binlog", lambda: check_schemas(self._connection, schemas))
            if positions:
                yield _tried("the bookmarks", lambda: self._check_positions(positions))

    def needs_of_the_log(self) -> list[Finding]:
        needs = [self._connection_limit(), *self._settings()]
        if needs[0].status != "failed":  # trying the binlog takes a second connection
            needs += self._replication_rights()
        return needs

    def _tables(
        self, selected: Sequence[TableName], readable: dict[TableName, SourceTable], logged: set[TableName]
    ) -> Iterator[Finding]:
        denied = []
        keys = ForeignKeys(self._connection, Observer())
        for name in selected:
            table = readable.get(name)
            try:
                if table is None or table.is_view:  # a view's own tables, or its definer, may be gone
                    self._connection.rows(f"SELECT 1 FROM {quoted(*name)} LIMIT 0")
                elif name in logged:
                    follow = FollowedStream("-".join(name), table, table.columns, table.keys, None, False)
                    check_table(keys, follow)
                    keys.cascades_into(follow)
            except (ServerError, ConfigError) as error:
                if isinstance(error, ServerError) and error.code in _DENIED:
                    denied.append(name)
                else:
                    yield Finding(f"reading {name}", "failed", str(error))
        subject = f"SELECT on {len(selected)} table{'s' * (len(selected) != 1)}"
        if denied:
            message = f"The user may not read {_listed(denied)}. A log-based table needs the right on all its columns."
            yield Finding(subject, "failed", message, self._grants(denied))
        else:
            yield Finding(subject)
        if parents := sorted(keys.denied):
            message = f"Changes to {_listed(parents)} reach a selected table, and their own cascades cannot be seen."
            yield Finding("SELECT on the tables that foreign keys refer to", "warning", message, self._grants(parents))

    def _grants(self, tables: Sequence[TableName]) -> tuple[str, ...]:
        return tuple(f"GRANT SELECT ON {quoted(*name)} TO {self._account};" for name in tables)

    def _connection_limit(self) -> Finding:
        [(limit,)] = self._connection.rows("SELECT @@max_user_connections")
        if not 0 < limit < _FEWEST_CONNECTIONS:
            return Finding("the user's connections")
        message = f"The user may have {limit} at a time, and reading the binlog takes up to {_FEWEST_CONNECTIONS}."
        sql = f"ALTER USER {self._account} WITH MAX_USER_CONNECTIONS {2 * _FEWEST_CONNECTIONS};"
        return Finding("the user's connections", "failed" if limit == 1 else "warning", message, (sql,))

    def _replication_rights(self) -> Iterator[Finding]:
        client = "BINLOG MONITOR" if self._connection.is_mariadb else "REPLICATION CLIENT"
        for right, purpose, attempt in (
            (client, "see where the binlog ends", lambda: log_files(self._connection)),
            ("REPLICATION SLAVE", "read the binlog", lambda: origin_of(self._connection, "")),  # its first file
        ):
            finding = Finding(f"the right {right}")
            try:
                attempt()
            except ServerError as error:
                if error.code in _DENIED:
                    sql = f"GRANT {right} ON *.* TO {self._account};"
                    finding = Finding(finding.subject, "failed", f"The user may not {purpose}.", (sql,))
                elif self._variables["log_bin"] == "ON":
                    finding = Finding(finding.subject, "failed", str(error))
            yield finding

    def _settings(self) -> Iterator[Finding]:
        try:
            wrong = wrong_settings(self._connection)
        except SourceUnavailableError:
            raise
        except SourceError as error:
            yield Finding("the server's version", "failed", str(error))
            return
        for name, value in wrong.items():
            message = f"It is {self._variables[name]}, and must be {value}."
            if name in _NEED_A_RESTART:
                option = "log_bin" if name == "log_bin" else f"{name}={value}"
                yield Finding(name, "failed", f"{message} Put `{option}` in the server's option file, and restart it.")
            else:
                message += " Sessions that are open keep the old value until they connect again."
                yield self._to_set(Finding(name, "failed", message), value)
        if not wrong:
            yield Finding("the binlog's settings")

    def _retention(self) -> Finding:
        name, unit = "binlog_expire_logs_seconds", 1
        if name not in self._variables:  # MariaDB 10.5
            name, unit = "expire_logs_days", _DAY
        seconds = float(self._variables[name]) * unit
        if not 0 < seconds < _SHORT_RETENTION or self._variables.get("binlog_expire_logs_auto_purge") == "OFF":
            return Finding(name)
        message = f"Binlogs are kept for {seconds / 3600:.3g} hours. After a longer pause, every table is read anew."
        return self._to_set(Finding(name, "warning", message), str(_GOOD_RETENTION // unit))

    def _gtids(self) -> Finding:
        if (mode := self._variables.get("gtid_mode", "ON")) == "ON":
            return Finding("GTIDs")
        return Finding(
            "GTIDs",
            "warning",
            f"gtid_mode is {mode}, so after a failover the source needs --full-refresh. Set gtid_mode=ON and "
            "enforce_gtid_consistency=ON, on the primary and its replicas together.",
        )

    def _to_set(self, finding: Finding, value: str) -> Finding:
        """Add the SQL for the setting that is its subject."""
        name, message, scope = finding.subject, finding.message, "PERSIST"
        if self._connection.is_mariadb:
            message, scope = f"{message} To keep it, put `{name}={value}` in the server's option file too.", "GLOBAL"
        literal = f"'{value}'" if value.isalpha() else value
        return Finding(name, finding.status, message, (f"SET {scope} {name} = {literal};",))

    def _check_positions(self, positions: Sequence[LogPosition]) -> None:
        log = ServerLog(self._connection)
        for position in positions:
            log.check(position)


def _tried(subject: str, attempt: Callable[[], None]) -> Finding:
    try:
        attempt()
    except SourceError as error:
        return Finding(subject, "failed", str(error))
    return Finding(subject)


def _listed(tables: Sequence[TableName]) -> str:
    return ", ".join(map(str, tables[:5])) + (f" and {len(tables) - 5} more" if len(tables) > 5 else "")
