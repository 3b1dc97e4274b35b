"""A connection whose settings cannot change a value, and whose failures name the next step."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pymysql

from tapgate.core.errors import SourceError
from tapgate.sources.database.mysql import wire
from tapgate.sources.database.mysql.login import MySqlLogin

_DAY = 86_400
_ENDS_THE_SNAPSHOT = (1205, 1213, 2013)  # a lock timeout, a deadlock and a lost connection
# The write timeout covers our pause during a slow commit. A server's own limits would cut a result short.
_SETTINGS = (
    "SET SESSION sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00', sql_select_limit = 18446744073709551615, "
    f"sql_big_selects = 1, sql_auto_is_null = 0, net_write_timeout = {_DAY}, wait_timeout = {7 * _DAY}"
)
_ADVICE = {
    (1045, 1698): "Check the user and password in the URL; a server that demands TLS or a certificate says this too.",
    (1044, 1142, 1143): "Grant the user SELECT on it.",
    (1227,): "Log-based streams need: GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO the user.",
    (1049,): "Check the database in the URL.",
    (1054, 1146): "Run `tapgate discover`, as the catalog is out of date.",
    (1236,): "If the binlog was purged or damaged, run `tapgate sync --full-refresh` for this source.",
    (1412,): "The table was altered during the snapshot. Sync again.",
    (2003,): "Check the host, the port and the ssl- parameters in the URL, and that the server is running.",
    (2026, 3159): "Check the ssl- parameters in the URL against the server's TLS settings.",
    (1053, 1317, 1927, 2006, 2013): "Check the server and its port, and sync again: nothing is lost.",
}


class ServerError(SourceError):
    code = 0
    cause = ""


def _explanation(login: MySqlLogin, error: pymysql.Error) -> ServerError:
    code, cause = error.args[0] if error.args else 0, str(error.args[-1] if error.args else error).rstrip(". ")
    advice = next((text for codes, text in _ADVICE.items() if code in codes), "Mend that, and sync again.")
    explained = ServerError(f"{login.label}: {cause}. {advice}")
    explained.code, explained.cause = code, cause
    return explained


def quoted(*names: str) -> str:
    return ".".join(f"`{name.replace('`', '``')}`" for name in names)


class MySqlConnection:
    def __init__(self, login: MySqlLogin) -> None:
        self.login = login
        with self._explained():
            self._driver = pymysql.connect(
                host=login.host,
                port=login.port,
                user=login.user,
                password=login.password.encode(),
                database=login.database or None,
                charset="utf8mb4",
                autocommit=True,
                read_timeout=30,
                program_name="tapgate",
                init_command=_SETTINGS,
                **login.tls,
            )
        wire.prepare_for_long_reads(self._driver)
        [(version, self._id)] = self.rows("SELECT VERSION(), CONNECTION_ID()")
        self.is_mariadb = "mariadb" in version.lower()
        self.rows(f"SET SESSION {'max_statement_time' if self.is_mariadb else 'max_execution_time'} = 0")

    def __enter__(self) -> "MySqlConnection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return bool(self._driver.open)

    def close(self) -> None:
        with suppress(pymysql.Error):
            self._driver.close()

    def recover(self) -> bool:
        """Tell whether the connection, and so any snapshot, has outlived an error."""
        try:
            self.rows("DO 0")
        except ServerError:
            return False
        return True

    def interrupt(self) -> None:
        with suppress(ServerError), MySqlConnection(self.login) as other:
            other.rows("KILL QUERY %s", self._id)

    @cached_property
    def variables(self) -> dict[str, str]:
        return dict(self.rows("SHOW GLOBAL VARIABLES"))

    def rows(self, sql: str, *values: object) -> Sequence[tuple[Any, ...]]:
        with self._explained(), self._driver.cursor() as cursor:
            cursor.execute(sql, values or None)
            return list(cursor.fetchall())

    def literal(self, value: object) -> str:
        """Quote a value as the driver would, for a statement whose names may hold a %."""
        return str(self._driver.cursor().mogrify("%s", (value,)))

    def batches(self, sql: str) -> Generator[list[pa.Array]]:
        try:
            with self._explained():
                yield from wire.batches(self._driver, sql)
        except ServerError:
            raise
        except BaseException:
            self.close()  # the rest of the result may still be on its way
            raise

    def binlog_packets(self, file: str, offset: int) -> Iterator[bytes]:
        """Stream the binlog from there. The connection serves nothing else afterwards."""
        checksum = "@@global.binlog_checksum"
        self.rows(
            f"SET @master_binlog_checksum = {checksum}, @source_binlog_checksum = {checksum}, "
            "@mariadb_slave_capability = 4"  # or MariaDB rewrites the events that old replicas do not know
        )
        with self._explained():
            yield from wire.binlog_packets(self._driver, file, offset, self.is_mariadb)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except pymysql.Error as error:
            explained = _explanation(self.login, error)
            if explained.code in _ENDS_THE_SNAPSHOT and hasattr(self, "_driver"):
                self.close()
            raise explained from None
