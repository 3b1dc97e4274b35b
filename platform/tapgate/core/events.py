"""What a source sends. Every source, from a Singer tap to an asset's DataFrame, sends these and nothing else."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa

from tapgate.core.errors import TapgateError
from tapgate.core.scopes import Scope
from tapgate.schema.values import dump_json

# The columns of `ChangeBatch.meta`. Each is optional.
ARRIVAL = "arrival"  # int64, from 0 in each run. Without it, the rows follow all that came before
VERSION = "version"  # of the table, for `Complete`
TIME_EXTRACTED = "time_extracted"
# Timestamp, of a database's change. The changes of one transaction share it, and those of no other.
COMMITTED_AT = "committed_at"
SEEN_AT = "seen_at"  # timestamp: rows that were extracted from then on already had this change, which is replayed
INHERITS = "inherits"  # bool: the record before it deletes its old key, whose values it has for the fields it lacks
SCHEMA_ID = "schema_id"  # int64: the `StreamSchema` that the row was read under
WHOLE = "whole"  # bool, true throughout: a field that these records lack is null, whatever `missing_fields` says
MESSAGE = "message"  # JSON: a Kafka message's topic, partition, offset, timestamp, key and headers


@dataclass(frozen=True)
class StreamSchema:
    """A stream's JSON Schema and keys. Schemas with an `id` hold side by side; one without replaces the last."""

    stream: str
    schema: dict[str, Any]
    keys: tuple[str, ...]
    id: int | None = None
    origin: dict[str, Any] | None = None  # a topic's `key` and `value` schemas as they were retrieved, and a `rank`
    dropped: tuple[str, ...] = ()  # fields that no row has any more. Their columns are null from the next checkpoint

    @cached_property
    def text(self) -> str:
        return dump_json(self.schema)

    @property
    def rank(self) -> int:
        """Of schemas that meet in a table, the highest gives the columns their types."""
        rank = (self.origin or {}).get("rank")
        return rank if type(rank) is int else 0


@dataclass(frozen=True)
class ChangeBatch:
    """Records of one stream as columns. A record with a value in `_sdc_deleted_at` deletes its key.

    A column has an Arrow type as `plain_columns` leaves it, and may have another in each batch. One of type
    `pa.json_()` holds valid JSON as it was spelt, since only the contract may decide whether "12" is a number.
    A missing field is null in its column.
    """

    stream: str
    count: int
    columns: Mapping[str, pa.Array]
    present: Mapping[str, pa.BooleanArray] = field(default_factory=dict)  # only for columns that some records lack
    meta: Mapping[str, pa.Array] = field(default_factory=dict)

    @staticmethod
    def of(
        stream: str, data: pa.RecordBatch, version: int | None = None, extracted_at: int | None = None
    ) -> "ChangeBatch":
        """Wrap whole rows. `extracted_at` is in microseconds since 1970."""
        meta = {}
        if version is not None:
            meta[VERSION] = pa.repeat(pa.scalar(version, pa.int64()), len(data))
        if extracted_at is not None:
            meta[TIME_EXTRACTED] = pa.repeat(pa.scalar(extracted_at, pa.timestamp("us", "UTC")), len(data))
        return ChangeBatch(stream, len(data), dict(zip(data.schema.names, data.columns, strict=True)), meta=meta)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (*self.columns.values(), *self.meta.values()))

    def slice(self, start: int, stop: int) -> "ChangeBatch":
        stop = min(stop, self.count)
        return self._with_rows(stop - start, lambda column: column[start:stop])

    def take(self, rows: Any) -> "ChangeBatch":
        """Pick rows by a list or an array of their places."""
        places = pa.array(rows, pa.int64())
        return self._with_rows(len(places), lambda column: column.take(places))

    def _with_rows(self, count: int, pick: Callable[[pa.Array], pa.Array]) -> "ChangeBatch":
        columns, present, meta = (
            {name: pick(column) for name, column in part.items()} for part in (self.columns, self.present, self.meta)
        )
        return ChangeBatch(self.stream, count, columns, present, meta)


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a batch as JSON values, for the steps that need all of it at once."""

    stream: str
    record: dict[str, Any]
    version: Any = None
    time_extracted: Any = None
    schema_id: int | None = None
    message: dict[str, Any] | None = None


@dataclass(frozen=True)
class Unreadable:
    """A line, row or message that is no record, or that passes a limit. It is kept as a bad record."""

    cause: str
    text: str
    stream: str | None = None
    reason: Literal["malformed", "limit"] = "malformed"
    is_whole: bool = False  # a whole Singer message, though not a usable one
    truncated: bool = False
    arrival: int | None = None  # as in `ChangeBatch.meta`

    def without_values(self) -> "Unreadable":
        """Blank it for a source that hides fields, which cannot be found in such text."""
        cause = "a RECORD that holds no object" if self.cause.startswith("a RECORD that holds") else self.cause
        return replace(
            self, cause=f"{cause}; its text is not kept, as the source hides fields", text="", truncated=True
        )


@dataclass(frozen=True)
class Complete:
    """These were all the rows of that scope, so the rows that earlier runs stored there and that did not come go.

    A `Range` or `Values` takes effect with the next checkpoint, and any other scope when the stream ends well.
    """

    stream: str
    scope: Scope
    is_ahead: bool = False  # the rows of this `Range` or `Values` follow, so those that this run has sent go too


@dataclass(frozen=True)
class SnapshotStart:
    """All the stream's rows follow, in parts, after its schema. Readers see none of them before `SnapshotEnd`.

    The stream's bookmark must stay as it is until then.
    """

    stream: str
    kept: tuple[str, ...] = ()  # the notes in `Request.snapshots` whose rows count as sent. The other parts are dropped
    unique: tuple[str, ...] = ()  # fields in which the source lets no two rows agree


@dataclass(frozen=True)
class SnapshotPart:
    """The rows since the start or the last part are one part, which outlasts the run from its next commit on."""

    stream: str
    note: str  # all that the source needs to go on from here


@dataclass(frozen=True)
class SnapshotEnd:
    """The snapshot is whole. It follows the last part, and the stream's changes may follow it."""

    stream: str


@dataclass(frozen=True)
class Checkpoint:
    """The source can go on from this state once all that came before it is committed."""

    state: str  # JSON
    is_caught_up: bool = False  # a followed source has no more for now, so a commit should not wait for more


@dataclass(frozen=True)
class StreamFailed:
    """This stream cannot be read further. What it sent before the last checkpoint still commits, and others go on."""

    stream: str
    error: TapgateError


SnapshotEvent = SnapshotStart | SnapshotPart | SnapshotEnd
Event = StreamSchema | ChangeBatch | Unreadable | Complete | SnapshotEvent | Checkpoint | StreamFailed
