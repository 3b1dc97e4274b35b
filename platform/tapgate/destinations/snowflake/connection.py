"""One login, and the statements that run on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import snowflake.connector
from snowflake.connector.cursor import SnowflakeCursor
from snowflake.connector.errors import Error

from tapgate.destinations.snowflake.account import Account
from tapgate.destinations.snowflake.errors import login_error, statement_error
from tapgate.destinations.snowflake.names import quoted
from tapgate.destinations.sql.session import Value

_LOGIN_SECONDS = 15
_LOCK_SECONDS = 900
_STATEMENT_SECONDS = 4 * 3600  # the connector also tries a lost network for this long, and by default for ever

# An account or a user may have other defaults, which would change names, values or results.
_PARAMETERS = {
    "ABORT_DETACHED_QUERY": True,
    "CLIENT_OUT_OF_BAND_TELEMETRY_ENABLED": False,
    "CLIENT_TELEMETRY_ENABLED": False,
    "ERROR_ON_NONDETERMINISTIC_MERGE": True,
    "PYTHON_CONNECTOR_QUERY_RESULT_FORMAT": "ARROW",
    "QUERY_TAG": "tapgate",
    "QUOTED_IDENTIFIERS_IGNORE_CASE": False,
    "ROWS_PER_RESULTSET": 0,
    "TIMESTAMP_INPUT_FORMAT": "AUTO",
    "TIMEZONE": "UTC",
    "TRANSACTION_ABORT_ON_ERROR": True,
}


class SnowflakeConnection:
    def __init__(self, account: Account, label: str, wait_seconds: float | None, was_reached: bool) -> None:
        self._label = label
        hurry = None if wait_seconds is None else max(1, round(wait_seconds))
        # Else the connector asks cloud metadata services where it runs, and reports that.
        os.environ.setdefault("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")
        try:
            self._driver = snowflake.connector.connect(
                account=account.name,
                database=quoted(account.database),
                **account.login,
                autocommit=True,
                paramstyle="qmark",  # bound by the server; the default style pastes values into the SQL
                arrow_number_to_decimal=True,
                login_timeout=min(hurry or _LOGIN_SECONDS, _LOGIN_SECONDS),
                network_timeout=_STATEMENT_SECONDS,
                platform_detection_timeout_seconds=0.0,
                log_imported_packages_in_telemetry=False,
                session_parameters=_PARAMETERS | {"LOCK_TIMEOUT": hurry or _LOCK_SECONDS},
            )
        except (Error, OSError) as error:
            raise login_error(error, label, was_reached) from None

    def rows(self, sql: str, values: Sequence[Value] = ()) -> list[tuple[Any, ...]]:
        with self._executed(sql, values) as cursor:
            return [tuple(row) for row in cursor.fetchall()]

    def records(self, sql: str) -> list[dict[str, Any]]:
        """Give rows by column name, for commands whose columns differ between releases."""
        with self._executed(sql, (), snowflake.connector.DictCursor) as cursor:
            found: list[Any] = cursor.fetchall()
            return [{name.lower(): value for name, value in row.items()} for row in found]

    def tables(self, sql: str, values: Sequence[Value]) -> Iterator[pa.Table]:
        with self._executed(sql, values) as cursor:
            yield from cursor.fetch_arrow_batches()

    def close(self) -> None:
        """Log out, upon which the server drops the session's temporary tables and stage."""
        with suppress(Error, OSError):
            self._driver.close(retry=False)

    @contextmanager
    def _executed(self, sql: str, values: Sequence[Value], kind: Any = SnowflakeCursor) -> Iterator[SnowflakeCursor]:
        try:
            with self._driver.cursor(kind) as cursor:
                cursor.execute(sql, list(values) or None)
                yield cursor
        except (Error, OSError) as error:
            raise statement_error(error, self._label) from None
