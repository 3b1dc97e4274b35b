"""Types of settings that take more than one form, and their JSON Schema for editors."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from string import ascii_lowercase
from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler, PlainValidator, WithJsonSchema
from pydantic_core import CoreSchema

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_FORM = "a whole number with s, m, h or d, such as 90m"


Form = dict[str, Any]

_EITHER_CASE = str.maketrans({"-": "[-_]"} | {letter: f"[{letter.upper()}{letter}]" for letter in ascii_lowercase})


TEXT: Form = {"type": ["string", "number"], "minLength": 1}


# JSON Schema for settings whose validators take more than their type says. Only editors read it.


def takes(*forms: Form) -> WithJsonSchema:
    """Give all the forms of a setting, in place of its type's."""
    return WithJsonSchema({"anyOf": list(forms)})


@dataclass(frozen=True)
class ShortForms:
    """Add forms to that of a setting's type, which the function is given."""

    forms: Callable[[Form], list[Form]]

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Form:
        full = handler(schema)
        return {"anyOf": [*self.forms(full), full]}


def matching(pattern: str) -> Form:
    return {"type": "string", "pattern": f"^({pattern})$"}


def in_any_case(words: Iterable[str], after: str = "") -> Form:
    """Match the words letter by letter, as a JSON Schema pattern takes no flags."""
    return matching(f"({'|'.join(words).lower().translate(_EITHER_CASE)}){after}")


def each_set(*keys: str) -> list[Any]:
    """List the conditions that a key is set, for `anyOf` or `oneOf`."""
    return [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in keys]


# Lengths of time as users write them, such as `90m`.


_TIME = matching("[0-9]{1,6} ?[smhd]")
_CRON = "@[a-z]+|[^ ]+( +[^ ]+){4}"


def spelt(seconds: float) -> str:
    """Spell a duration in the largest unit that it holds twice, rounded down."""
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 2 * size), "s")
    return f"{max(0, int(seconds // _UNITS[unit]))}{unit}"


def _duration(given: Any) -> timedelta | None:
    found = re.fullmatch(r"([0-9]{1,6}) ?([smhd])", given) if isinstance(given, str) else None
    return timedelta(seconds=int(found[1]) * _UNITS[found[2]]) if found else None


def _interval(given: Any) -> timedelta | None:
    if given != "never" and not _duration(given):
        raise ValueError(f"must be `never` or a time above zero: {_FORM}")
    return _duration(given)


def _window(given: Any) -> timedelta | None:
    window = _duration(given)
    if given != "none" and (window is None or window < timedelta(minutes=1)):  # Dagster's least
        raise ValueError(f"must be `none` or a time of at least a minute: {_FORM}")
    return window


def _lookback(given: Any) -> timedelta | int:
    found = given if type(given) is int and given > 0 else _duration(given)
    if not found:
        raise ValueError(f"must be above zero: a whole number for a numeric key, or else {_FORM}")
    return found


def _cron(given: Any) -> str | None:
    """Read a cron expression, or a time that one can stand for."""
    if not (every := _duration(given)):
        if given != "never" and not (isinstance(given, str) and re.fullmatch(_CRON, given)):
            raise ValueError('must be `never`, a cron expression such as "0 3 * * *", or a time such as 6h or 1d')
        return None if given == "never" else given
    crons = {timedelta(minutes=step): f"*/{step} * * * *" for step in range(1, 60) if not 60 % step}
    crons |= {timedelta(hours=step): f"0 */{step} * * *" for step in range(1, 24) if not 24 % step}
    crons |= {timedelta(days=1): "0 0 * * *", timedelta(days=7): "0 0 * * 0"}
    if every not in crons:
        raise ValueError("must divide an hour or a day, or be 7d. For any other rhythm give a cron expression")
    return crons[every]


Cron = Annotated[str | None, PlainValidator(_cron), takes({"enum": ["never"]}, _TIME, matching(_CRON))]
Lookback = Annotated[timedelta | int | None, PlainValidator(_lookback), takes({"type": "integer", "minimum": 1}, _TIME)]
Interval = Annotated[timedelta | None, PlainValidator(_interval), takes({"enum": ["never"]}, _TIME)]
Window = Annotated[timedelta | None, PlainValidator(_window), takes({"enum": ["none"]}, _TIME)]
