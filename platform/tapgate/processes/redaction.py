"""Mask a program's secrets in text, however a log line may have spelt them."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
_SHORTEST_FROM_ENVIRONMENT = 4  # masking every `1` or `eu` would hide nothing and garble the log
_SHORTEST_INSIDE_WORDS = 6  # a shorter value, such as a port, is masked only where it stands alone
_SHORTEST_LINE = 8  # of a value with several lines, which reach the log one at a time

_SECRET_KEY = re.compile(
    r"passw|passphrase|(?<![a-z])(?:pwd|pass|pat|pin|auth|sas)$|secret|token|credential|authorization|cookie|signature"
    r"|(?:api|access|private|account|client|consumer|license|signing|encryption|ssh|ssl|app|auth|developer).?key|^key$"
)
_ABOUT_A_SECRET = re.compile(r"[_.-](?:ur[il]|endpoint|path|file|type|method|header|name|expiry|expires_\w+)$")
_HOLDS_SECRETS = re.compile(r"credentials?$|secrets?$")
_URL_USER = re.compile(r"(?<=://)(?P<user>[^\s/:@\"']*)(?::(?P<password>[^\s/\"]*))?@")
_ASSIGNMENT = re.compile(r"(?<![\w-])(?P<key>[\w-]+)=(?P<value>'[^']*'|[^\s&;]+)")


class Redactor:
    def __init__(self, config: Mapping[str, Any], from_environment: Iterable[str], package: str | None) -> None:
        from_environment = [value for value in from_environment if value.lower() not in ("true", "false")]
        secrets = {value for value in from_environment if len(value) >= _SHORTEST_FROM_ENVIRONMENT}
        secrets.update(_secrets_in([config, from_environment, package], is_secret=False))
        spellings = {spelling for secret in secrets for spelling in _spellings(secret) if spelling.strip()}
        patterns = map(_pattern, sorted(spellings, key=len, reverse=True))
        self._secret = re.compile("|".join(patterns)) if spellings else None
        self._spellings = spellings

    def __call__(self, text: str) -> str:
        if self._secret is not None:
            text = self._secret.sub(MASK, text)
            *cut, rest = text.split("…")
            text = "…".join([*map(self._without_cut_secret, cut), rest])
        return _URL_USER.sub(lambda url: f"{url['user']}:{MASK}@" if url["password"] else url[0], text)

    def _without_cut_secret(self, text: str) -> str:
        """Hide the start of a secret, where a message has shortened a long value in the middle of it."""
        for length in range(min(len(text), max(map(len, self._spellings))), _SHORTEST_FROM_ENVIRONMENT - 1, -1):
            if any(spelling.startswith(text[-length:]) for spelling in self._spellings):
                return text[:-length] + MASK
        return text


def _is_secret_key(key: str) -> bool:
    key = key.lower()
    return bool(_SECRET_KEY.search(key)) and not _ABOUT_A_SECRET.search(key)


def _secrets_in(value: Any, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(item, Mapping):
                marked = bool(_HOLDS_SECRETS.search(str(key).lower()))
            else:
                marked = _is_secret_key(str(key))
            yield from _secrets_in(item, is_secret=is_secret or marked)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret=is_secret)
    elif value is not None and not isinstance(value, bool):
        if is_secret:
            yield str(value)
        yield from _secrets_inside(str(value))


def _secrets_inside(text: str) -> Iterator[str]:
    """Yield the secrets in a URL, a connection string, a header or a JSON document."""
    for url in _URL_USER.finditer(text):
        if url["password"]:
            yield from (url["password"], unquote(url["password"]))
        elif text[: url.start()].endswith(("http://", "https://")):  # a token in place of the user
            yield url["user"]
    for pair in _ASSIGNMENT.finditer(text):
        if _is_secret_key(pair["key"]):
            yield from (pair["value"].strip("'"), unquote(pair["value"]))
    if text.startswith(("Bearer ", "Basic ")):
        yield text.partition(" ")[2]
    if text.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            yield from _secrets_in(json.loads(text), is_secret=False)


def _spellings(secret: str) -> set[str]:
    plain = {secret, secret.strip()}
    plain.update(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
    escaped = {spelling for text in plain for spelling in _escapes(text)}
    escaped_twice = {spelling for text in escaped for spelling in _escapes(text)}  # a repr inside a JSON log line
    data = secret.encode(errors="replace")
    return (
        plain | escaped | escaped_twice | {quote(data), quote(data, safe=""), quote(data, safe=" +"), quote_plus(data)}
    )


def _escapes(text: str) -> set[str]:
    return {
        json.dumps(text)[1:-1],
        json.dumps(text)[1:-1].replace("/", "\\/"),
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(f'"{text}')[2:-1],  # beside a double quote, Python escapes single ones
        repr(text.encode(errors="replace"))[2:-1],
    }


def _pattern(spelling: str) -> str:
    if len(spelling) >= _SHORTEST_INSIDE_WORDS:
        return re.escape(spelling)
    return rf"(?:(?<![^\W_])|(?<=%[0-9A-F]{{2}})|(?<=\\[nt])){re.escape(spelling)}(?![^\W_])"
