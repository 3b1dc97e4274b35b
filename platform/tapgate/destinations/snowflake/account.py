"""What the URL and the settings say: where to log in, as whom, and what kind of table to make."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from tapgate.core.errors import ConfigError
from tapgate.core.user_input import with_home
from tapgate.destinations.address import Address

_KEY_SETTINGS = ("private_key", "private_key_file")
_SETTINGS = ("warehouse", "role", *_KEY_SETTINGS, "private_key_passphrase", "table_format", "external_volume")
_URL = re.compile(
    r"(?P<user>[^:/?#]+)(:(?P<password>[^/?#]*))?@(?P<account>[\w-]+(\.[\w-]+)*?)(\.snowflakecomputing\.com)?"
    r"/(?P<database>[^/?#]+)/?(\?[^#]*)?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Account:
    name: str
    database: str  # as Snowflake stores it
    login: dict[str, str | bytes] = field(repr=False)  # arguments for the connector
    is_iceberg: bool
    external_volume: str | None


def account_at(address: Address) -> Account:
    url = _URL.fullmatch(address.url.partition("://")[2])
    if url is None:
        raise ConfigError(
            "The Snowflake URL cannot be read. Write it as snowflake://USER:PASSWORD@ORG-ACCOUNT/DATABASE, with any "
            "/, ? or # in the password percent-encoded. The schema is the source's `dataset`."
        )
    options = {key: value for key, value in address.options(*_SETTINGS).items() if value}
    is_iceberg = address.choice(options, "table_format", ("native", "iceberg")) == "iceberg"
    if "external_volume" in options and not is_iceberg:
        raise ConfigError("The destination's `external_volume` is for Iceberg tables. Add `table_format: iceberg`.")
    if bool(url["password"]) + sum(key in options for key in _KEY_SETTINGS) != 1:
        raise ConfigError(
            "A Snowflake destination needs exactly one way to log in. "
            "Give `private_key_file`, `private_key`, or a password in the URL."
        )
    login: dict[str, str | bytes] = {key: options[key] for key in ("warehouse", "role") if key in options}
    login["user"] = unquote(url["user"])
    if url["password"]:
        login["password"] = unquote(url["password"])
    else:
        login |= {"authenticator": "SNOWFLAKE_JWT", "private_key": _private_key(options, address.folder)}
    database = unquote(url["database"])
    database = exact[1] if (exact := re.fullmatch('"(.+)"', database)) else database.upper()
    return Account(url["account"], database, login, is_iceberg, options.get("external_volume"))


def _private_key(options: dict[str, str], folder: Path) -> bytes:
    """Load the key in the DER form that the connector takes."""
    setting = next(key for key in _KEY_SETTINGS if key in options)
    if setting == "private_key":
        pem = options[setting].replace("\\n", "\n").encode()  # a variable often holds it on one line
    else:
        try:
            pem = (folder / with_home(options[setting])).read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            # The value is not shown, as it may be the key itself.
            raise ConfigError(
                f"The destination's `private_key_file` cannot be read: {getattr(error, 'strerror', 'not a path')}. "
                f"Give the path of a PEM file; a relative one starts at {folder}."
            ) from None
    passphrase = options.get("private_key_passphrase")
    is_locked = b"ENCRYPTED" in pem
    try:
        key = serialization.load_pem_private_key(pem, passphrase.encode() if passphrase and is_locked else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if key is None and is_locked:
        raise ConfigError(f"The key in `{setting}` is encrypted. Give its right `private_key_passphrase`.")
    if not isinstance(key, RSAPrivateKey):
        raise ConfigError(
            f"The destination's `{setting}` holds no RSA private key. Give one as PEM text, with its BEGIN and END "
            "lines."
        )
    return key.private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
