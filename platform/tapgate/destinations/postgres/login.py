"""From a destination's URL and settings to libpq's connection parameters."""

import os
import re

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tapgate.core.errors import ConfigError
from tapgate.core.user_input import did_you_mean
from tapgate.destinations.address import Address

_UNREADABLE = (
    "The Postgres URL cannot be read. Write it as postgresql://user:password@host:5432/database, with only libpq's "
    "parameters after a ?, and percent-encode any of @ / ? % [ ] or a space in the password."
)
# Each gives way to its environment variable.
_DEFAULTS = {"connect_timeout": ("PGCONNECT_TIMEOUT", "10"), "application_name": ("PGAPPNAME", "tapgate")}
_KEEP_ALIVE = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}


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
    for key in sorted(address.settings.keys() - set(known)):
        advice = did_you_mean(key, known).strip() or "Remove it."
        raise ConfigError(f"A Postgres destination takes libpq's parameters, and `{key}` is not one. {advice}")
    given |= address.settings
    if not re.fullmatch("[0-9,]*", given.get("port", "")):
        raise ConfigError(_UNREADABLE)
    defaults = {key: value for key, (variable, value) in _DEFAULTS.items() if variable not in os.environ}
    return defaults | _KEEP_ALIVE | given | {"client_encoding": "UTF8"}


def label_of(parameters: dict[str, str]) -> str:
    port = f":{parameters['port']}" if parameters.get("port") else ""
    return f"postgresql://{parameters.get('host', '')}{port}/{parameters.get('dbname', '')}"
