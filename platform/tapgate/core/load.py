"""A load: all that one commit stores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal
from uuid import uuid4

import msgspec
import pyarrow as pa

from tapgate.core.layout import Layout, layout_of
from tapgate.core.stored import Activation, SourceFacts, SyncedRange, Table
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema

LOAD_ID = "_tapgate_load_id"
SEQUENCE = "_tapgate_sequence"  # orders all of a source's records, across runs
VERSION = "_tapgate_version"
EXTRACTED_AT = "_sdc_extracted_at"
DELETED_AT = "_sdc_deleted_at"
# Staging only. Null for a whole row, else a 1 or 0 for each field of `Table.row` by position: whether the row sets it.
# A shorter mask leaves the later fields unset. A variant is set with its base, whatever its own position holds.
PRESENT = "_tapgate_present"

STAGED_COLUMNS = (
    t.Field(EXTRACTED_AT, t.Timestamp(), EXTRACTED_AT),
    t.Field(DELETED_AT, t.Timestamp(), DELETED_AT),
    t.Field(VERSION, t.Integer(), VERSION),
    t.Field(SEQUENCE, t.Integer(), SEQUENCE),
)
OUR_COLUMNS = (*STAGED_COLUMNS, t.Field(LOAD_ID, t.Text(), LOAD_ID))


def staged_schema(row: t.Struct) -> pa.Schema:
    return arrow_schema((*row.fields, *STAGED_COLUMNS)).append(pa.field(PRESENT, pa.string()))


def new_load_id() -> str:
    """Sorts by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid4().hex[:8]}"


@dataclass(frozen=True)
class Rows:
    """Staged Arrow batches that can be read any number of times, one batch in memory at once."""

    schema: pa.Schema
    count: int
    batches: Callable[[], Iterator[pa.RecordBatch]]

    @staticmethod
    def of(table: pa.Table) -> "Rows":
        return Rows(table.schema, len(table), lambda: iter(table.to_batches()))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches()).__arrow_c_stream__(requested_schema)


@dataclass(frozen=True)
class Arrangement:
    """The columns by which a table is partitioned and clustered when it is made."""

    partition: str | None = None
    unit: str | None = None
    clusters: tuple[str, ...] = ()


@dataclass(frozen=True)
class Share:
    """One stream's part in a table's load."""

    id: str  # its counts go by this
    stream: str
    rows: int
    swap: bool = False
    activation: Activation | None = None
    range: SyncedRange | None = None
    forget_versions: bool = False

    @property
    def removes(self) -> bool:
        return bool(self.swap or self.activation or self.range)


@dataclass(frozen=True)
class TableLoad:
    table: Table  # as it will be
    before: Table | None  # as it is stored
    rows: Rows  # in the columns of `layout`
    child_rows: Mapping[str, Rows] = field(default_factory=dict)  # by table
    merge: bool = False
    hard_deletes: bool = False
    keeps_missing: bool = False
    has_deletes: bool = False
    has_partial_rows: bool = False
    swap: Literal["rows", "table"] | None = None
    keyed_from: int | None = None  # the sequence number at which an inferred table got its keys
    activation: Activation | None = None
    range: SyncedRange | None = None  # the rows in it that this run did not write are deleted
    forget_versions: bool = False  # so that any later activation retires the rows
    arrangement: Arrangement | None = None
    # Of a routed table. What a share removes is only of its stream; the fields above are of all.
    routed: Sequence[Share] = ()

    @property
    def shares(self) -> Sequence[Share]:
        return self.routed or [Share(self.table.stream, self.table.stream, self.rows.count)]

    @property
    def removes(self) -> bool:
        return bool(self.swap or self.activation or self.range) or any(share.removes for share in self.routed)

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.table)

    @cached_property
    def layout_before(self) -> Layout | None:
        return layout_of(self.before) if self.before else None


class Tally(msgspec.Struct, omit_defaults=True):
    """One stream's part of a load, stored with it."""

    read: int = 0
    written: int = 0
    superseded: int = 0
    kept_aside: int = 0
    trimmed: int = 0
    cancelled: int = 0
    breaches: list[tuple[str, str, str, int]] = []
    failure: str | None = None


@dataclass(frozen=True)
class Written:
    """What the destination counted for one table."""

    written: int = 0  # how many more of the run's rows it holds, and keys that are gone after their hard delete
    superseded: int = 0  # the run's records that a later one of this load replaced
    table_rows: int | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Load:
    source: str
    revision: int  # the commit lands only on the revision that the run read
    state: str | None
    facts: SourceFacts
    next_sequence: int
    run_id: str = field(default_factory=new_load_id)
    run_sequence: int = 0  # the run's first sequence number
    tables: Sequence[TableLoad] = ()
    bad_records: Rows | None = None
    tallies: dict[str, Tally] = field(default_factory=dict)  # by stream
    revised: Rows | None = None  # whole bad records that take the place of those with their ids; marks a replay
    id: str = field(default_factory=new_load_id)
    time: datetime = field(default_factory=lambda: datetime.now(UTC))

    def tallies_with(self, counts: Mapping[str, Written]) -> dict[str, Tally]:
        tallies = {stream: msgspec.structs.replace(tally) for stream, tally in self.tallies.items()}
        for share in (share for part in self.tables for share in part.shares if share.stream in tallies):
            tallies[share.stream].written += counts[share.id].written
            tallies[share.stream].superseded += counts[share.id].superseded
        return tallies

    def counts_in(self, tallies: Mapping[str, Tally]) -> dict[str, Written]:
        """For a load that landed earlier. A tally does not tell in which of its tables a record was superseded."""
        left, counts = {stream: tally.superseded for stream, tally in tallies.items()}, {}
        for share in (share for part in self.tables for share in part.shares):
            superseded = min(share.rows, left.get(share.stream, 0))
            left[share.stream] = left.get(share.stream, 0) - superseded
            counts[share.id] = Written(share.rows - superseded, superseded)
        return counts
