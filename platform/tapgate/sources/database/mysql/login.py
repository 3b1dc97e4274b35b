"""From a URL to the driver's arguments."""

import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from tapgate.core.errors import ConfigError
from tapgate.sources.database.mysql.waits import Patience

_UNREADABLE = (
    "The MySQL URL cannot be read. Write it as mysql://user:password@host:3306/database, and percent-encode any of "
    "@ / ? # % [ ] in the password."
)
_FILES = ("ssl-ca", "ssl-cert", "ssl-key")
_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")


@dataclass(frozen=True)
class MySqlLogin:
    host: str
    port: int
    user: str
    database: str  # "" for all that the user can see
    password: str = field(repr=False)
    tls: dict[str, Any]
    waits_for_log: bool = field(default=False, kw_only=True)  # at the binlog's end
    patience: Patience

    @property
    def label(self) -> str:
        return f"mysql://{self.host}:{self.port}/{self.database}"


def login_of(url: str, patience: Patience) -> MySqlLogin:
    """Parse the URL. No error quotes it: a part of it that is out of place may be the password."""
    try:
        parts = urlsplit(url)
        port = parts.port or 3306
    except ValueError:
        raise ConfigError(_UNREADABLE) from None
    if not (parts.hostname and parts.username) or "@" in parts.path + parts.query or "#" in url:
        raise ConfigError(_UNREADABLE)
    pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
    tls = _tls({name: unquote(value) for name, _, value in pairs})
    user, database, password = (unquote(part or "") for part in (parts.username, parts.path[1:], parts.password))
    return MySqlLogin(parts.hostname, port, user, database, password, tls, patience)


def _tls(given: dict[str, str]) -> dict[str, Any]:
    """Give the driver's TLS options. The parameters and their defaults are those of the `mysql` client."""
    mode = given.pop("ssl-mode", "verify_ca" if "ssl-ca" in given else "required" if given else "preferred").lower()
    if given.keys() - set(_FILES):
        raise ConfigError(f"A MySQL URL takes only the parameters ssl-mode, {', '.join(_FILES)}. Remove the others.")
    if mode not in _MODES:
        raise ConfigError(f"The ssl-mode of the MySQL URL is unknown. Use one of {', '.join(_MODES)}.")
    if mode in ("disabled", "preferred"):
        if given:
            raise ConfigError(f"The MySQL URL has certificates, which ssl-mode={mode} would ignore. Remove ssl-mode.")
        return {"ssl_disabled": mode == "disabled"}
    try:
        context = ssl.create_default_context(cafile=given.get("ssl-ca"))
        if "ssl-cert" in given:
            context.load_cert_chain(given["ssl-cert"], given.get("ssl-key"), password="")
    except OSError as error:
        raise ConfigError(
            f"The files of the MySQL URL ({', '.join(given)}) cannot be read: {error}. Name PEM files, by full path."
        ) from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself would fail
    context.check_hostname = mode == "verify_identity"
    context.verify_mode = ssl.CERT_NONE if mode == "required" else ssl.CERT_REQUIRED
    return {"ssl": context}
