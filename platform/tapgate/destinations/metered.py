"""A warehouse that bills each query, and can tell without one whether Tapgate's tables have changed."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from tapgate.destinations.sql.own_tables import LOADS, NOTES, STATE

MARKED_TABLES = (STATE, LOADS, NOTES)


class Marks(NamedTuple):
    """Texts that differ after any change to the dataset's states, and to its notes."""

    state: str
    notes: str

    @classmethod
    def of(cls, metadata: Mapping[str, object]) -> "Marks":
        """Take the metadata of those tables that exist. A commit adds a row to `LOADS`, and a note one to `NOTES`."""
        return cls(f"{metadata.get(STATE)} {metadata.get(LOADS)}", f"{metadata.get(NOTES)}")


@runtime_checkable
class Metered(Protocol):
    marks_seconds: float  # how long a sensor goes without asking for them, unless a run is going or has ended

    def marks(self) -> Marks:
        """Ask the warehouse's metadata, which runs no query."""
        ...
