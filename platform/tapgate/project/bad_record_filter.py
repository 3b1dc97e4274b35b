"""Filters on bad records, as the command line and a run's config give them."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import ConfigError
from tapgate.destinations.base import Destination
from tapgate.project.source import Source

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_since(given: str | None, origin: str) -> datetime | None:
    if not given:
        return None
    try:
        if ago := re.fullmatch(r"([0-9]+) ?([smhd])", given):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        time = datetime.fromisoformat(given)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{origin}: `{given}` is not a time. Give one such as 2025-03-01, 2025-03-01T14:00+01:00, or 12h for that "
            "long ago."
        ) from None


def with_stream_ids(which: BadRecordFilter, source: Source, destination: Destination) -> BadRecordFilter:
    """Turn asset names into stream ids. Refuse a misspelt stream, which would otherwise seem to have no bad records."""
    catalog = source.known_catalog(allow_stale=True) if which.streams else None
    if catalog is None or not catalog.streams:
        return which
    # A stream may have left the catalog, or never have been in it.
    stored = {count.stream for count in destination.count_bad_records(source.name, BadRecordFilter())}
    return replace(
        which, streams=[name if name in stored else source.stream_id(name, catalog) for name in which.streams]
    )
