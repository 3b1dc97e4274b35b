"""The `transforms` setting, resolved."""

import re
from dataclasses import dataclass
from dataclasses import field as attribute
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    SET_NULL = "SET-NULL"
    MASK_HIDDEN = "MASK-HIDDEN"
    MASK_NUMBER = "MASK-NUMBER"
    MASK_DATE = "MASK-DATE"
    MASK_STRING = "MASK-STRING-SKIP-ENDS"
    HASH = "HASH"
    RENAME = "RENAME"
    DROP = "DROP"
    PARSE_JSON = "PARSE-JSON"
    SET = "SET"


@dataclass(frozen=True)
class Condition:
    field: str
    equals: Any = None
    matches: re.Pattern[str] | None = None


@dataclass(frozen=True)
class Transform:
    field: str  # dotted
    kind: Kind
    when: tuple[Condition, ...] = ()
    clear: int = 0  # the characters that HASH leaves at the start, or MASK_STRING at each end
    key: str | None = attribute(default=None, repr=False)  # of HASH
    to: str = ""  # of RENAME
    value: Any = None  # of SET
    origin: str | None = None  # of SET: `from`
    is_alias: bool = False  # a copy of a mask, for another name of its field that need not occur

    @property
    def new_field(self) -> str:
        """The dotted field that it writes."""
        return ".".join([*self.field.split(".")[:-1], self.to]) if self.to else self.field

    @property
    def is_mask(self) -> bool:
        return self.kind not in (Kind.RENAME, Kind.DROP, Kind.PARSE_JSON, Kind.SET)

    @property
    def hides(self) -> bool:
        return self.is_mask or self.kind is Kind.DROP


HEADER = "header."
# What SET can take `from` a message, with its JSON Schema. None: the type is inferred.
_OF_KAFKA: dict[str, dict[str, Any] | None] = {
    "topic": {"type": ["string", "null"]},
    "partition": {"type": ["integer", "null"]},
    "offset": {"type": ["integer", "null"]},
    "timestamp": {"type": ["string", "null"], "format": "date-time"},
    "key": None,
    f"{HEADER}NAME": {"type": ["string", "null"]},
}
METADATA = _OF_KAFKA | {
    "stream": {"type": ["string", "null"]},
    "time_extracted": {"type": ["string", "null"], "format": "date-time"},
    "version": {"type": ["integer", "null"]},
}


def metadata_name(origin: str) -> str:
    """As `METADATA` lists it."""
    return f"{HEADER}NAME" if origin.startswith(HEADER) and origin != HEADER else origin


def is_of_message(origin: str) -> bool:
    return metadata_name(origin) in _OF_KAFKA
