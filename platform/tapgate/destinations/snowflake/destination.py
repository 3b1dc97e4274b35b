"""Snowflake as a destination."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tapgate.core.capabilities import Capabilities
from tapgate.destinations.address import Address
from tapgate.destinations.metered import Marks
from tapgate.destinations.retry import retried
from tapgate.destinations.snowflake.account import Account, account_at
from tapgate.destinations.snowflake.catalog import SnowflakeCatalog
from tapgate.destinations.snowflake.connection import SnowflakeConnection
from tapgate.destinations.snowflake.names import NAMING
from tapgate.destinations.snowflake.session import SnowflakeSession
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import SqlSession


def at(address: Address) -> "Snowflake":
    return Snowflake(address, account_at(address))


class Snowflake(SqlDestination):
    naming = NAMING
    capabilities = Capabilities(json_as_spelt=False, message_bytes=64 * 2**20)  # what PARSE_JSON is sure to take
    marks_seconds = 300.0  # SHOW needs no warehouse, but counts as cloud services

    def __init__(self, address: Address, account: Account) -> None:
        super().__init__(address, f"snowflake://{account.name}/{account.database}")
        self._account = account
        self._was_reached = False
        self._in_doubt: set[str] = set()

    @contextmanager
    def connect(self, write: bool) -> Iterator[SqlSession]:
        with closing(self._log_in()) as connection:
            yield SnowflakeSession(connection, self._account, self.dataset, self._warn_once, self._in_doubt)

    def marks(self) -> Marks:
        def look() -> Marks:
            with closing(self._log_in()) as connection:
                return Marks.of(SnowflakeCatalog(connection, self._account.database, self.dataset).own_table_sizes())

        return retried(look, self.address, self.label)

    def _log_in(self) -> SnowflakeConnection:
        connection = SnowflakeConnection(self._account, self.label, self.address.wait_seconds, self._was_reached)
        self._was_reached = True
        return connection
