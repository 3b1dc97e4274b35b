"""The `route` setting, resolved, and what a user's router sees."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol


@dataclass(frozen=True)
class Rule:
    match: re.Pattern[str] | None = None  # on the stream's whole name
    table: tuple[str, ...] = ()  # text, then a dotted field and text in turns
    python: str | None = None  # module:object

    @property
    def fields(self) -> tuple[str, ...]:
        return self.table[1::2]


@dataclass(frozen=True, kw_only=True)
class RoutedRecord:
    """A record after its transforms. Only Kafka's have a topic, a partition, an offset and headers."""

    stream: str
    value: dict[str, Any]
    key: Any = None  # the message's, else the key fields
    value_schema: Any = None
    key_schema: Any = None
    headers: Mapping[str, Any] = field(default_factory=dict)
    topic: str | None = None
    partition: int | None = None
    offset: int | None = None
    timestamp: datetime | None = None


class TableRouter(Protocol):
    """Picks each record's table. Name it as `route: {python: "module:object"}`."""

    def table_for(self, record: RoutedRecord) -> str | None:
        """None leaves the record to the next rule."""
        ...
