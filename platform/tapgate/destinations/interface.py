from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa

from tapgate.model.load import Load, Tally, Written
from tapgate.model.stored import StoredSource
from tapgate.schema.names import Naming


class Destination(Protocol):
    """One dataset of a warehouse. Every method raises `DestinationError` when it cannot be reached or refuses."""

    label: str  # safe to print
    dataset: str
    naming: Naming

    def read_source(self, source: str) -> StoredSource: ...

    def commit(self, load: Load) -> dict[str, Written]:
        """Store all of the load or none of it, once however often it is given. Returns the counts by stream."""
        ...

    def keep_aside(self, load: Load) -> None:
        """Store only the load's bad records."""
        ...

    def last_run(self, source: str, stream: str) -> list[Tally]:
        """The stream's part in each load of the last run that committed any."""
        ...

    def read_table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table: ...

    def count_rows(self, name: str) -> int: ...
