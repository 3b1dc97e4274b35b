"""Lengths of time as users write them, such as `90m`."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import PlainValidator

from tapgate.project.config.editor_forms import matching, takes

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_FORM = "a whole number with s, m, h or d, such as 90m"
_TIME = matching("[0-9]{1,6} ?[smhd]")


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


Lookback = Annotated[timedelta | int | None, PlainValidator(_lookback), takes({"type": "integer", "minimum": 1}, _TIME)]
Interval = Annotated[timedelta | None, PlainValidator(_interval), takes({"enum": ["never"]}, _TIME)]
Window = Annotated[timedelta | None, PlainValidator(_window), takes({"enum": ["none"]}, _TIME)]
