"""Postgres as a destination."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg
from psycopg.conninfo import make_conninfo

from tapgate.core.capabilities import POSTGRES_ROW_BYTES, Capabilities
from tapgate.core.errors import DestinationError
from tapgate.destinations.address import Address
from tapgate.destinations.postgres import errors
from tapgate.destinations.postgres.login import label_of, parameters_of
from tapgate.destinations.postgres.session import PostgresSession
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import SqlSession
from tapgate.schema.names import Naming

_NAME_BYTES = 63


def at(address: Address) -> "Postgres":
    return Postgres(address, parameters_of(address))


class Postgres(SqlDestination):
    naming = Naming(_NAME_BYTES, reserved=frozenset({"tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"}))
    # A jsonb value holds less than 256 MiB, and a table 1,600 columns, ours included.
    capabilities = Capabilities(
        nul=False, json_as_spelt=False, message_bytes=255 * 2**20, columns=1550, row_bytes=POSTGRES_ROW_BYTES
    )

    def __init__(self, address: Address, parameters: dict[str, str]) -> None:
        super().__init__(address, label_of(parameters))
        self.dataset = _schema_name(address.dataset)
        self._parameters = parameters
        self._has_connected = False

    @contextmanager
    def connect(self, write: bool) -> Iterator[SqlSession]:
        wait_seconds = self.address.wait_seconds
        with closing(self._connection()) as connection:
            if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
                raise DestinationError(
                    f"The database {self.label} has the encoding {encoding}, in which not all text can be stored as "
                    "it is. Load into one made with `CREATE DATABASE name ENCODING 'UTF8' TEMPLATE template0`."
                )
            try:
                session = PostgresSession(connection, self.dataset, self._warn_once)
                if wait_seconds is not None:
                    session.wait_at_most(wait_seconds)
                if not write:
                    session.begin_reading()
                yield session
                if connection.info.transaction_status is psycopg.pq.TransactionStatus.INTRANS:
                    connection.rollback()  # or the server would log a lost client
            except psycopg.Error as error:
                raise errors.working(error, self.label, wait_seconds is not None) from None

    def _connection(self) -> psycopg.Connection:
        try:
            # Nothing is prepared, as a pooler may not keep it.
            connection = psycopg.connect(
                make_conninfo("", **self._parameters),
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
            )
        except psycopg.Error as error:
            raise errors.connecting(error, self.label, self._has_connected) from None
        except UnicodeError:
            raise DestinationError(f"The host of {self.label} is not a valid name. Correct the URL.") from None
        self._has_connected = True
        return connection


def _schema_name(dataset: str) -> str:
    """Check the name. Postgres keeps `pg_` for itself, and would cut a long name, making two datasets one."""
    name = f"_{dataset}" if dataset.startswith("pg_") else dataset
    if len(name.encode()) <= _NAME_BYTES:
        return name
    stem = name.encode()[: _NAME_BYTES - 9].decode(errors="ignore")
    return f"{stem}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
