"""Postgres as a destination."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tapgate.core.capabilities import POSTGRES_ROW_BYTES, Capabilities
from tapgate.core.errors import (
    ConfigError,
    DestinationBusyError,
    DestinationError,
    DestinationUnavailableError,
    TransientError,
)
from tapgate.core.findings import Finding
from tapgate.core.user_input import did_you_mean
from tapgate.destinations.address import Address
from tapgate.destinations.postgres.rights import check_rights, refused_login
from tapgate.destinations.postgres.session import PostgresSession
from tapgate.destinations.sql.destination import SqlDestination
from tapgate.destinations.sql.session import SqlSession
from tapgate.postgres.watch import NOT_READY, Watch, WatchedConnection
from tapgate.schema.names import Naming

_NAME_BYTES = 63
_TIMEOUT, _TIMEOUT_SECONDS = "timeout_seconds", 300


_UNREADABLE = (
    "The Postgres URL cannot be read. Write it as postgresql://user:password@host:5432/database, with only libpq's "
    "parameters after a ?, and percent-encode any of @ / ? % [ ] or a space in the password."
)
# Each gives way to its environment variable.
_DEFAULTS = {"connect_timeout": ("PGCONNECT_TIMEOUT", "10"), "application_name": ("PGAPPNAME", "tapgate")}
_KEEP_ALIVE = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}


_RESUMES = "Mend that and run again; the run resumes from its last commit."

# libpq gives no code for a failure to connect.
_REFUSALS = {
    "password|authentication|role .* (does not exist|is not permitted)": "Check the user and password.",
    "database .* does not exist": "Create the database, or correct its name in the URL.",
    "permission denied": "Grant the user CONNECT on the database.",
    "pg_hba": "Allow this user and machine in the server's pg_hba.conf, or set `sslmode` as it demands.",
    "invalid .*value|bad value|certificate|does not support SSL": "Check the destination's parameters.",
}

# A lost connection, a deadlock or serialization failure, a shutdown, a session or lock that timed out.
_TRANSIENT = ("08", "40", "57P01", "57P02", "57P03", "57P05", "25P03", "53300", "55P03")
_RIGHTS = (
    "The user needs TEMPORARY on the database, CREATE on it unless the schema exists, USAGE and CREATE on the schema, "
    "and to own the tables that it loads. Grant what is missing and run again."
)
_VIEWS = "Tapgate drops nothing of yours: drop what depends on the table, run again, and then create it again."
_HIDDEN_ROWS = (
    "Tapgate must see every row of a table to update it. Give its user BYPASSRLS, or run `ALTER TABLE ... NO FORCE ROW "
    "LEVEL SECURITY`, and run again."
)
_ADVICE = {
    "42501": _RIGHTS,
    "2BP01": _VIEWS,
    "25006": "Point the destination at the primary server, as a user who may write.",
    "54011": "Dropped columns count too. Drop the table to load it anew, or `exclude` some fields.",
}
_TOO_BIG = (
    "Records that each fit have added up to a row that does not. `exclude` some fields, or set "
    "`missing_fields: clear`, and run again."
)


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
        seconds = float(address.settings.get(_TIMEOUT, _TIMEOUT_SECONDS))
        self._watch = Watch(self.label, seconds, address.observer.warning, usual_seconds=seconds)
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
                if connection.given_up:
                    raise TransientError(
                        f"Gave up the work on {self.label}: {connection.given_up}. Check the server and the network."
                    ) from None
                raise _statement_error(error, self.label, wait_seconds is not None) from None

    def check(self, source: str) -> Iterator[Finding]:
        try:
            findings = self._using(lambda session: list(check_rights(session, source)))
        except DestinationError as error:
            yield refused_login(error, self.label, self._parameters)
        else:
            yield Finding(f"the connection to {self.label}")
            yield from findings

    def _connection(self) -> WatchedConnection:
        try:
            connection = WatchedConnection.open(self._parameters, self._watch)
        except psycopg.Error as error:
            raise _connection_error(error, self.label, self._has_connected) from None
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


# From a destination's URL and settings to libpq's connection parameters.


def parameters_of(address: Address) -> dict[str, str]:
    """Parse the URL. No error quotes it, as libpq's would: a part that is out of place may be the password."""
    rest = address.url.partition("://")[2]
    authority, _, path = rest.partition("/")
    if authority.count("@") > 1 or "@" in path.partition("?")[0] or "\0" in rest:
        raise ConfigError(_UNREADABLE)
    try:
        given = {key: str(value) for key, value in conninfo_to_dict(f"postgresql://{rest}").items()}
    except (psycopg.Error, UnicodeError):
        raise ConfigError(_UNREADABLE) from None
    known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    settings = {key: value for key, value in address.settings.items() if key != _TIMEOUT}
    for key in sorted(settings.keys() - set(known)):
        advice = did_you_mean(key, known).strip() or "Remove it."
        raise ConfigError(f"A Postgres destination takes libpq's parameters, and `{key}` is not one. {advice}")
    given |= settings
    if not re.fullmatch("[0-9,]*", given.get("port", "")):
        raise ConfigError(_UNREADABLE)
    defaults = {key: value for key, (variable, value) in _DEFAULTS.items() if variable not in os.environ}
    return defaults | _KEEP_ALIVE | given | {"client_encoding": "UTF8"}


def label_of(parameters: dict[str, str]) -> str:
    port = f":{parameters['port']}" if parameters.get("port") else ""
    return f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"


# The driver's errors as ours, each with its next step.


def _connection_error(error: psycopg.Error, label: str, has_connected: bool) -> DestinationError:
    """Explain a failed login. A server that has never answered is likely misspelt, so it is not tried again."""
    text = str(error)
    cause = re.split(r"(?:failed|FATAL): +", text.partition("\n")[0])[-1].rstrip(".")
    start = f"Could not connect to {label}: {cause}."
    if re.search(NOT_READY, text):
        return TransientError(f"{start} Run again when the server takes connections.")
    for pattern, advice in _REFUSALS.items():
        if re.search(pattern, cause):
            return DestinationError(f"{start} {advice}")
    kind = TransientError if has_connected else DestinationUnavailableError
    return kind(f"{start} Check the host and port, and that the server is running.")


def _statement_error(error: psycopg.Error, label: str, in_a_hurry: bool) -> DestinationError:
    code, found = error.sqlstate or "", error.diag
    cause = (found.message_primary or str(error).partition("\n")[0]).rstrip(".")
    if code == "55P03" and in_a_hurry:
        return DestinationBusyError(f"Another run or program is using {label}. Try again when it has committed.")
    if code.startswith(_TRANSIENT) or (not code and isinstance(error, psycopg.OperationalError)):
        return TransientError(f"Postgres broke off the work on {label}: {cause}. Run again.")
    advice = _ADVICE.get(code) or f"{found.message_hint or ''} {_RESUMES}".lstrip()
    # Other details may quote a row.
    if code in ("2BP01", "0A000") and found.message_detail:
        cause, advice = f"{cause} ({'; '.join(found.message_detail.splitlines())})", _VIEWS
    elif code == "42501" and "row-level security" in cause:
        advice = _HIDDEN_ROWS
    elif code == "54000" and "row is too big" in cause:
        advice = _TOO_BIG
    return DestinationError(f"Postgres refused the work on {label}: {cause}. {advice}")
