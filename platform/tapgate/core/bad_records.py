"""Bad records, as the check makes them and as they are staged."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

import pyarrow as pa

from tapgate.core.settings import Mode
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema
from tapgate.schema.values import dump_json, printable

Reason = Literal["tables", "columns", "types", "rules", "key", "malformed", "unloadable", "limit"]
Action = Literal["trimmed", "discarded", "raised"]
Status = Literal["kept", "replayed", "superseded", "dismissed"]
UNREAD = ("malformed", "limit")  # without a `field`, such a record is the text as it came
# In the bad record of a Kafka message that a router gave no table: all else that the router saw, or null under masks.
ROUTING = "_tapgate_routing"
KEPT_MESSAGE = "_tapgate_message"  # in the text of one past a limit: its topic, offset, key and headers

# Names and list positions, from the top of a record to one value.
ValuePath = tuple[str | int, ...]


def dotted(path: ValuePath) -> str:
    return printable(".".join(step for step in path if isinstance(step, str)))


class Violation(NamedTuple):
    reason: Reason
    path: ValuePath
    message: str
    mode: Mode = Mode.DISCARD
    keyword: str = ""
    trace: str | None = None  # of a validator

    @property
    def field(self) -> str:
        return dotted(self.path)

    def __str__(self) -> str:
        return printable(f"{self.field}: {self.message}" if self.path else self.message)


@dataclass(frozen=True)
class BadRecord:
    sequence: int
    action: Action
    violations: Sequence[Violation]  # the deciding one first
    record: str
    stream: str | None = None
    table_name: str | None = None
    key: str | None = None  # a JSON object, by column name
    version: int | None = None
    extracted_at: int | None = None
    truncated: bool = False


@dataclass(frozen=True)
class BadRecordFilter:
    """Every condition must hold. An empty one takes all."""

    ids: Sequence[str] = ()
    streams: Sequence[str] = ()
    fields: Sequence[str] = ()
    reasons: Sequence[str] = ()
    actions: Sequence[str] = ()
    statuses: Sequence[str] = ()
    load_ids: Sequence[str] = ()
    since: datetime | None = None
    sequences: range | None = None

    def by_column(self) -> dict[str, Sequence[str]]:
        """The values that each column may have, `since` and `sequences` apart."""
        columns = ("id", "stream", "field", "reason", "action", "status", "load_id")
        given = (self.ids, self.streams, self.fields, self.reasons, self.actions, self.statuses, self.load_ids)
        return {column: values for column, values in zip(columns, given, strict=True) if values}


class BadRecordCount(NamedTuple):
    stream: str | None
    field: str | None
    reason: str
    action: str
    status: str
    records: int

    def order(self) -> list[tuple[bool, object]]:
        """A sort key that puts null last."""
        return [(part is None, part) for part in self]


_TEXT = t.Text()
_FIELDS = t.named_fields(
    id=_TEXT,
    load_id=_TEXT,
    rejected_at=t.Timestamp(),
    source=_TEXT,
    stream=_TEXT,
    table_name=_TEXT,
    key=_TEXT,
    field=_TEXT,
    reason=_TEXT,
    action=_TEXT,
    message=_TEXT,
    violations=_TEXT,
    trace=_TEXT,
    record=_TEXT,
    truncated=t.Boolean(),
    status=_TEXT,
    _sdc_extracted_at=t.Timestamp(),
    _tapgate_version=t.Integer(),
    _tapgate_sequence=t.Integer(),
    _tapgate_undone=t.Boolean(),
)
BAD_RECORD_ROW = t.Struct(_FIELDS)
BAD_RECORDS_SCHEMA = arrow_schema(_FIELDS)
UNDONE = "_tapgate_undone"  # its run stored no rows of its stream, so the source sends it again
_SET_AT_COMMIT = ("id", "load_id", "rejected_at", "source", "status")
STAGED_BAD_RECORDS = pa.schema(field for field in BAD_RECORDS_SCHEMA if field.name not in _SET_AT_COMMIT)


def bad_record_batch(records: Sequence[BadRecord]) -> pa.RecordBatch:
    rows = [
        {
            "stream": record.stream,
            "table_name": record.table_name,
            "key": record.key,
            "action": record.action,
            **violation_columns(record.violations),
            "record": record.record,
            "truncated": record.truncated,
            "_sdc_extracted_at": record.extracted_at,
            "_tapgate_version": record.version,
            "_tapgate_sequence": record.sequence,
            UNDONE: record.action == "raised",
        }
        for record in records
    ]
    return pa.RecordBatch.from_pylist(rows, schema=STAGED_BAD_RECORDS)


def violation_columns(violations: Sequence[Violation]) -> dict[str, str | None]:
    return {
        "field": violations[0].field or None,
        "reason": violations[0].reason,
        "message": str(violations[0]),
        "violations": dump_json([_as_json(violation) for violation in violations]),
        "trace": next((violation.trace for violation in violations if violation.trace), None),
    }


def _as_json(violation: Violation) -> dict[str, str | None]:
    return {
        "field": violation.field or None,
        "reason": violation.reason,
        "keyword": violation.keyword or None,
        "message": violation.message,
    }
