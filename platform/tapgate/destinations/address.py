"""A destination as the user names it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from tapgate.core.errors import ConfigError
from tapgate.core.report import Observer
from tapgate.core.user_input import did_you_mean

_SECRET_WORDS = ("password", "passphrase", "private_key", "token", "credentials")
_SHORTEST_INSIDE_WORDS = 12


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    dataset: str
    folder: Path  # where relative paths start
    observer: Observer = field(default_factory=Observer)
    wait_seconds: float | None = None  # for a caller in a hurry: wait no longer for a lock, and retry nothing
    settings: Mapping[str, str] = field(default_factory=dict, repr=False)  # those beside `url` in the project file
    kept_loads: int | None = None  # of each source, in `_tapgate_loads`; None for all

    @property
    def parts(self) -> SplitResult:
        try:
            return urlsplit(self.url)
        except ValueError:
            raise ConfigError("The destination's URL cannot be read. Percent-encode [ and ] in a password.") from None

    def options(self, *known: str) -> dict[str, str]:
        """Lay the settings over the parameters of the URL."""
        given = dict(_parameters(self.parts.query)) | dict(self.settings)
        for key in given.keys() - set(known):
            near = did_you_mean(key, known)
            takes = f"It takes: {', '.join(known)}." if known else "Remove it."
            # An unencoded ? in a password makes its end look like a parameter.
            name = f"setting `{key}`" if near or key in self.settings else "such parameter as its URL has"
            raise ConfigError(f"A {self.parts.scheme} destination has no {name}. {takes}")
        return given

    def choice(self, options: Mapping[str, str], key: str, choices: Collection[str]) -> str:
        """Read a setting that must be one of the choices, of which the first is the default."""
        chosen = options.get(key, next(iter(choices))).lower()
        if chosen not in choices:
            raise ConfigError(f"The destination's `{key}` cannot be {chosen!r}. Choose from: {', '.join(choices)}.")
        return chosen

    def redact(self, text: str) -> str:
        login = self.url.partition("://")[2].rpartition("@")[0]
        given = [*_parameters(self.url.partition("?")[2]), *self.settings.items()]
        secrets = [value for key, value in given if any(word in key for word in _SECRET_WORDS) and "file" not in key]
        secrets.append(login.partition(":")[2])
        spellings = {spelt for secret in secrets for spelt in (secret, unquote(secret), quote(secret, safe=""))}
        for secret in sorted(filter(None, spellings), key=len, reverse=True):
            # Inside a word, a short one would be given away by what is left: ***ql://
            is_short = len(secret) < _SHORTEST_INSIDE_WORDS
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)" if is_short else re.escape(secret), "***", text)
        return text


def _parameters(query: str) -> list[tuple[str, str]]:
    """Read the URL's parameters. A + stands for itself, as secrets often hold one."""
    return parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)
