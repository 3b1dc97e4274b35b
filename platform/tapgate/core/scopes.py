"""Parts of a stream: the range that a user asks for, and what a read has covered in full."""

import re
from dataclasses import dataclass, replace

from tapgate.core.errors import ConfigError


@dataclass(frozen=True)
class Range:
    """The rows whose field is between two values, both included. An end that is None is open."""

    field: str
    low: str | None
    high: str | None
    or_null: bool = False
    without_high: bool = False
    inside: "FieldScope | None" = None  # only the rows that lie in this one too
    since: int | None = None  # set by the run, for a scope that comes ahead of its rows: their first sequence number

    def of_timestamps(self) -> "Range":
        """Let a date as its end include that whole day. No time has finer digits than these."""
        is_date = self.high is not None and re.fullmatch(r"\d{4}-\d\d-\d\d", self.high)
        return replace(self, high=f"{self.high}T23:59:59.999999") if is_date else self


def parse_range(text: str) -> Range | None:
    if not text.strip():
        return None
    found = re.fullmatch(r"(.+?)=(.*?)\.\.(.*)", text, re.DOTALL)
    if not found:
        raise ConfigError(f"The range {text!r} is not COLUMN=FROM..TO. Write it as id=100..200, or day=2024-01-01..")
    return Range(found[1].strip(), found[2].strip() or None, found[3].strip() or None)


# The part of a stream that a read has covered in full.


@dataclass(frozen=True)
class WholeStream:
    """All its rows, as under `write: replace` or in a full refresh."""


@dataclass(frozen=True)
class Version:
    """The rows that came with this version of the table, which retires the earlier versions."""

    number: int
    truncated_at: int | None = None  # microseconds since 1970, where a log's TRUNCATE began it


@dataclass(frozen=True)
class Values:
    """The rows whose field has one of these values, such as the rows of one file."""

    field: str
    values: tuple[str, ...]
    or_null: bool = False
    all_but: bool = False  # those with any other value instead
    inside: "FieldScope | None" = None  # this and `since` are as in `Range`
    since: int | None = None


@dataclass(frozen=True)
class EarlierRows:
    """The rows that earlier runs stored: those with these sequence numbers, or else all."""

    sequences: tuple[int, ...] | None = None


FieldScope = Range | Values
RowScope = FieldScope | EarlierRows
Scope = WholeStream | Version | RowScope
