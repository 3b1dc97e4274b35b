import json
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from tapgate.schema.values import excerpt
from tapgate.sources.singer import Tap

AWKWARD = "p\"a's\\s wö/rd&1"


def tap(config=None, **settings):
    return Tap("tap-x", config or {}, Path(), Path(), **settings)


@pytest.mark.parametrize("spell", [str, json.dumps, repr, quote, quote_plus, lambda text: json.dumps(repr(text))])
def test_every_spelling(spell):
    redacted = tap({"accounts": [{"auth": {"clientSecret": AWKWARD}}]}).redact(f"<{spell(AWKWARD)}>")
    assert redacted.strip("<>\"'") == "***"


@pytest.mark.parametrize(
    ("config", "text", "expected"),
    [
        ({"url": "postgresql://ann:p%40ss1@db/x"}, "tried p@ss1 and p%40ss1 on db", "tried *** and *** on db"),
        ({}, "see mysql://ann:p@ss@db/x", "see mysql://ann:***@db/x"),
        ({"dsn": "host=db password=hunter22"}, "db refused hunter22", "db refused ***"),
        ({"private_key": "-----BEGIN KEY-----\nMIIEvQIBADAN\n"}, "bad line MIIEvQIBADAN", "bad line ***"),
        ({"account": '{"private_key": "MIIEvQIB", "user": "ann"}'}, "ann MIIEvQIB", "ann ***"),
        ({"headers": {"Authorization": "Bearer abc.def.ghi"}}, "abc.def.ghi expired", "*** expired"),
        ({"password": "pg"}, "pg upgrade", "*** upgrade"),
        ({"keys": ["id"], "replication_key": "at", "token_url": "/oauth"}, "id at /oauth", "id at /oauth"),
    ],
)
def test_what_in_a_config_is_secret(config, text, expected):
    assert tap(config).redact(text) == expected


def test_short_values_from_the_environment_do_not_garble_the_log():
    redact = tap(secrets=("5432", "1", "true", "", "db.internal")).redact
    assert redact("db.internal:5432 sent 154321 rows, exit 1, true") == "***:*** sent 154321 rows, exit 1, true"


@pytest.mark.parametrize("before", ["", "x" * 60])
def test_a_secret_that_a_message_cut_short(before):
    secret = "s3cret-" * 30
    assert tap({"token": secret}).redact(f"{excerpt(before + secret)} is new") == f'"{before}***… is new'


def test_repr_and_package_tokens():
    secret = tap({"password": "hunter22"}, package="git+https://ghp_token1@host/x.git", secrets=("hunter22",))
    assert "hunter22" not in repr(secret) and "ghp_token1" not in repr(secret)
    assert secret.redact(secret.package) == "git+https://***@host/x.git"
