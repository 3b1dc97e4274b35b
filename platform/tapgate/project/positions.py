"""The parts of a bookmark that should only grow. Taps name them freely, so others are left unjudged."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tapgate.schema.values import Number, dump_json

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_LOG_POSITIONS = ("lsn", "scn")
_MOST_PARTITIONS = 50


def digest(value: Any) -> str:
    return hashlib.sha256(dump_json(_sorted(value)).encode(errors="surrogatepass")).hexdigest()[:16]


def positions(bookmark: Any, replication_key: str | None = None) -> dict[str, str]:
    """Return a bookmark's numbers and times as text, under names that stay the same while they can be compared."""
    if not isinstance(bookmark, dict):
        return {"bookmark": str(bookmark)} if _ordered(bookmark) else {}
    found = {}
    for name, value in bookmark.items():
        if ordered := _ordered(value):
            if name == "replication_key_value":
                found[str(bookmark.get("replication_key") or name)] = str(value)
            elif name in (replication_key, *_LOG_POSITIONS) or ordered[0] == "time":
                found[name] = str(value)
    log_file = re.search(r"[0-9]+$", str(bookmark.get("log_file")))
    if log_file and type(bookmark.get("log_pos")) is int:
        found["log_file.log_pos"] = f"{log_file[0]}.{bookmark['log_pos']:012}"
    with suppress(LookupError, TypeError, AttributeError):  # unless it is a Kafka source's
        for topic, of_topic in bookmark["topics"].items():
            found[f"sum of the offsets of {topic}"] = str(sum(offsets["next"] for offsets in of_topic.values()))
    partitions = bookmark.get("partitions")
    if not isinstance(partitions, list):
        partitions = []
    for partition in partitions[:_MOST_PARTITIONS]:
        if isinstance(partition, dict):
            context = dump_json(_sorted(partition.get("context")))
            found |= {f"{name} of {context}": value for name, value in positions(partition).items()}
    return found


def directions(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, int]:
    """Compare each position that both have: 1 if it grew, -1 if it went back, else 0."""
    found = {}
    for name in after:
        old, new = _ordered(before.get(name)), _ordered(after[name])
        if old and new and old[0] == new[0]:
            found[name] = (new > old) - (new < old)
    return found


def _ordered(value: Any) -> tuple[str, Any] | None:
    """Make a number or a time comparable. Other text has no order here, as the source's collation is unknown."""
    text = str(value) if isinstance(value, str | int | float | Number) else ""
    if _NUMBER.fullmatch(text):
        return "number", Decimal(text)
    if _DATE.match(text):
        with suppress(ValueError):
            time = datetime.fromisoformat(text)
            return "time", time if time.tzinfo else time.replace(tzinfo=UTC)
    return None


def _sorted(value: Any) -> Any:
    return {name: _sorted(value[name]) for name in sorted(value)} if isinstance(value, dict) else value
