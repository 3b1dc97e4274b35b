"""Settings, login and errors, with the connector's `connect` mocked."""

import os
from pathlib import Path
from unittest import mock

import pytest
from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric import rsa
from snowflake.connector import errors
from snowflake.connector.connection import DEFAULT_CONFIGURATION

from tapgate.core.errors import ConfigError, DestinationError, TransientError
from tapgate.destinations import open_destination, retry
from tapgate.destinations.address import Address

URL = "snowflake://loader:hunter2@org-account/db"
NO_PASSWORD = "snowflake://loader@org-account/db"
KEY = rsa.generate_private_key(65537, 2048)
PEM, LOCKED = (
    KEY.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.PKCS8, lock).decode()
    for lock in (keys.NoEncryption(), keys.BestAvailableEncryption(b"hunter2"))
)


@pytest.fixture(autouse=True)
def connect(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    with mock.patch("snowflake.connector.connect") as connect:
        yield connect


def snowflake(url=URL, folder=Path(), **settings):
    return open_destination(Address(url, "raw", folder, settings=settings))


def test_what_the_connector_is_given(connect, monkeypatch):
    monkeypatch.delenv("SNOWFLAKE_DISABLE_PLATFORM_DETECTION")
    url = "snowflake://me%40x.org:p%2F@ss@org-account.snowflakecomputing.com/db?warehouse=wh&role=reader"
    destination = snowflake(url, role="loader")
    destination.read_source("raw")
    given = connect.call_args.kwargs
    login = {"account": "org-account", "database": '"DB"', "user": "me@x.org", "password": "p/@ss"}
    login |= {"warehouse": "wh", "role": "loader", "paramstyle": "qmark", "platform_detection_timeout_seconds": 0}
    session = {"TIMEZONE": "UTC", "QUOTED_IDENTIFIERS_IGNORE_CASE": False, "CLIENT_TELEMETRY_ENABLED": False}
    assert given.items() >= login.items() and given["session_parameters"].items() >= session.items()
    assert all(isinstance(value, DEFAULT_CONFIGURATION[name][1]) for name, value in given.items())
    assert os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] == "true"
    assert destination.label == "snowflake://org-account/DB"
    connect.return_value.close.assert_called_once()


@pytest.mark.parametrize(
    "settings",
    [
        {"private_key": PEM},
        {"private_key": PEM.replace("\n", "\\n")},
        {"private_key_file": "key.p8", "private_key_passphrase": "hunter2"},
    ],
    ids=["text", "one line", "file"],
)
def test_a_key_pair_logs_in(connect, tmp_path, settings):
    (tmp_path / "key.p8").write_text(LOCKED)
    snowflake(NO_PASSWORD, tmp_path, **settings).read_source("raw")
    given = connect.call_args.kwargs
    assert (given["authenticator"], "password" in given) == ("SNOWFLAKE_JWT", False)
    assert keys.load_der_private_key(given["private_key"], None).private_numbers() == KEY.private_numbers()


@pytest.mark.parametrize(
    ("url", "settings", "said"),
    [
        ("snowflake://org-account/db", {}, "URL cannot be read"),
        ("snowflake://loader:hunter2@org-account", {}, "URL cannot be read"),
        ("snowflake://loader:hunter2/x@org-account/db", {}, "percent-encoded"),
        (f"{URL}/schema", {}, "`dataset`"),
        (f"{URL}?warehose=x", {}, "no setting `warehose`"),
        (URL, {"table_format": "delta"}, "native, iceberg"),
        (URL, {"external_volume": "lake"}, "table_format: iceberg"),
        (URL, {"private_key": PEM}, "exactly one way"),
        (NO_PASSWORD, {}, "exactly one way"),
        (NO_PASSWORD, {"private_key": "hunter2"}, "no RSA private key"),
        (NO_PASSWORD, {"private_key": LOCKED}, "private_key_passphrase"),
        (NO_PASSWORD, {"private_key": LOCKED, "private_key_passphrase": "hunter22"}, "private_key_passphrase"),
        (NO_PASSWORD, {"private_key_file": PEM}, "cannot be read"),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(url, settings, said):
    with pytest.raises(ConfigError, match=said) as caught:
        snowflake(url, **settings)
    assert "hunter2" not in str(caught.value) and "-----" not in str(caught.value)


@pytest.mark.parametrize(
    ("at_login", "error", "tries", "said"),
    [
        (True, errors.DatabaseError("Incorrect password hunter2.", 390_100), 1, "refused the login"),
        (True, errors.DatabaseError("JWT token is invalid.", 390_144), 1, "refused the login"),
        (True, errors.OperationalError("Could not connect.", 250_001), 1, "cannot be reached"),
        (True, errors.HttpError(msg="404 Not Found", errno=290_404), 1, "Check the account"),
        (True, errors.ServiceUnavailableError(), 3, "not available"),
        (False, errors.ProgrammingError("No active warehouse.", 606), 1, "`warehouse`"),
        (False, errors.ProgrammingError("Insufficient privileges.", 3001), 1, "needs USAGE"),
        (False, errors.ProgrammingError("Lock not given.", 625), 3, "Run again later"),
        (False, errors.ProgrammingError("Token has expired.", 390_114), 3, "Run again later"),
        (False, ConnectionResetError("Reset"), 3, "Run again later"),
    ],
)
def test_each_failure_has_one_message_and_only_passing_ones_are_retried(connect, at_login, error, tries, said):
    (connect if at_login else connect.return_value.cursor().__enter__().execute).side_effect = error
    connect.return_value.cursor().__exit__.return_value = False
    with pytest.raises(DestinationError, match=said) as caught:
        snowflake().read_source("raw")
    assert (connect.call_count, isinstance(caught.value, TransientError)) == (tries, tries > 1)
    assert "hunter2" not in str(caught.value)


def test_an_account_that_has_answered_is_waited_for(connect):
    connect.side_effect = [mock.DEFAULT, errors.OperationalError("Could not connect.", 250_001), mock.DEFAULT]
    destination = snowflake()
    assert [destination.read_source("raw").revision for _ in range(2)] == [0, 0]
    assert connect.call_count == 3


def test_a_secret_in_the_url_is_redacted_as_it_is_used():
    address = Address("snowflake://me@org-acct/db?private_key_passphrase=open+sesame", "raw", Path())
    assert address.redact(address.options("private_key_passphrase")["private_key_passphrase"]) == "***"
