"""What a kind of database must supply: a module `session` with `connect(url, observer)`, which gives a `Session`.

`connect` is a context manager. Every method raises `SourceError` or `ConfigError`, never the driver's own errors.
"""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.events import ChangeBatch, StreamFailed
from tapgate.sources.database.changes import BatchLimits

Position = Mapping[str, Any]  # the log's own entries in a bookmark, as JSON


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class UnreadableTableError(SourceError):
    """A snapshot could not begin because of this table."""

    def __init__(self, message: str, table: TableName | None = None) -> None:
        super().__init__(message)
        self.table = table


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str
    schema: dict[str, Any]  # JSON Schema
    # From values as the server prints them. The log must spell each value alike, as HASH hashes its text.
    to_arrow: Callable[[pa.Array], pa.Array]
    is_filled: bool = False  # adding it may have given the existing rows a value, which no log tells
    stamp: str = ""  # with `sql_type`, changes when its values may have changed unlogged


@dataclass(frozen=True)
class Table:
    name: TableName
    columns: tuple[Column, ...]
    keys: tuple[str, ...] = ()
    is_view: bool = False
    row_count: int | None = None  # an estimate
    stamp: str = ""  # changes when its rows may have changed unlogged
    has_children: bool = False  # other tables inherit from it. It is read with their rows, so `keys` may repeat
    relatives: frozenset[TableName] = frozenset()  # those, and the tables that it inherits from


@dataclass(frozen=True)
class Where:
    """The rows from `low` to `high`. Timestamps are given in UTC."""

    column: Column
    low: str | None = None
    high: str | None = None
    without_low: bool = False
    or_null: bool = False
    or_in_children: bool = False  # and every row of the tables that inherit from this one

    def sql(self, quoted: str, bind: Callable[[str], str]) -> str:
        ends = ((">" if self.without_low else ">=", self.low), ("<=", self.high))
        tests = [f"{quoted} {sign} {bind(end)}" for sign, end in ends if end is not None]
        within = " AND ".join(tests) or f"{quoted} IS NOT NULL"
        return f"({within}) OR {quoted} IS NULL" if self.or_null else within


@dataclass(frozen=True)
class Follow:
    """A log-based stream."""

    stream: str
    table: Table
    columns: tuple[Column, ...]  # the selected ones
    keys: tuple[str, ...]
    position: Position | None  # None where this run takes its snapshot
    whole_rows: bool  # an update may not leave out the values that it did not change


class Truncation(NamedTuple):
    stream: str


class Rewrite(NamedTuple):
    """The table's rows have changed, and the log does not say how. It is read anew."""

    stream: str
    cause: str


class Boundary(NamedTuple):
    """Between two transactions: all before this position has been given."""

    position: Position


LogEvent = ChangeBatch | Truncation | Rewrite | StreamFailed | Boundary


class Log(Protocol):
    """Its methods are called in this order."""

    def protect_server(self) -> None:
        """Repair or warn of what we have left on the server that harms it. Every run does, log-based or not."""
        ...

    def end(self) -> Position:
        """Where the log ends now. Fails where the server is not set up to be followed."""
        ...

    def open(self, is_resumed: bool) -> None:
        """Fail where a stream is to go on, and the server has lost what it kept for all of them."""
        ...

    def admit(self, follow: Follow) -> None:
        """Have the table logged. Fail where it cannot be followed from its position."""
        ...

    def prepare(self, follows: Sequence[Follow]) -> Mapping[str, Position]:
        """Give entries for the admitted streams' bookmarks. A stream whose bookmark has other entries is read anew."""
        ...

    def snapshot(self, tables: Collection[TableName]) -> Position:
        """As `Session.snapshot`. No change may fall between the snapshot and the position."""
        ...

    def changes(self, follows: Sequence[Follow], end: Position, limits: BatchLimits) -> Generator[LogEvent]:
        """Give each stream's changes after its own position, and last a boundary at `end` or later."""
        ...

    def order(self, position: Position) -> tuple[int, ...]: ...

    def warn_of_stalled_stream(self, stream: str) -> None:
        """Say what follows from a failed stream's position staying where it is."""
        ...

    def confirm(self, positions: Sequence[Position], tables: Collection[TableName]) -> None:
        """These positions are committed, and only these tables are still followed."""
        ...

    def release(self) -> str | None:
        """Gives up all that the server keeps for us, and says what that was."""
        ...

    def lag(self) -> int | None:
        """The bytes of log that the server keeps for us, if it keeps any. Fails where they are lost."""
        ...


class Session(Protocol):
    @property
    def database(self) -> str | None: ...

    def tables(self, names: Collection[TableName] | None = None) -> list[Table]:
        """As they are now. Those that do not exist, or that the user may not read, are left out."""
        ...

    def snapshot(self, tables: Collection[TableName]) -> None:
        """Until `end_snapshot`, all that is read is of one moment."""
        ...

    def end_snapshot(self) -> None: ...

    def recover(self) -> bool:
        """Go on after a failed query, in the same snapshot. Return false where that or the connection is lost."""
        ...

    def rows(self, table: Table, columns: Sequence[Column], where: Where | None) -> Generator[pa.RecordBatch]: ...

    def count(self, table: Table, where: Where) -> int: ...

    def has_repeats(self, table: Table, keys: Sequence[str], where: Where | None) -> bool:
        """Tell whether one of those rows shares its keys with any other row."""
        ...

    def highest(self, table: Table, column: Column, where: Where) -> str | None:
        """As text that `Where` takes. Infinities and NaN do not count."""
        ...

    def log(self, owner: str, positions: Sequence[Position]) -> Log:
        """Asks nothing of the server yet. `owner` is a name for this source and destination; `positions` are stored."""
        ...

    def interrupt(self) -> None:
        """From another thread: ends the query that is running."""
        ...
