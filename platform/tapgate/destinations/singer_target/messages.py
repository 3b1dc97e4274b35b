"""One table's part of a load as Singer messages."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.load import DELETED_AT, EXTRACTED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, VERSION, Load, TableLoad
from tapgate.destinations.base import Destination
from tapgate.destinations.changes import CHANGE, TableChanges
from tapgate.schema import types as t
from tapgate.schema.values import encode_json

_IN_RECORDS = tuple(field for field in OUR_COLUMNS if field.name in (DELETED_AT, SEQUENCE, LOAD_ID))
_ROWS_A_BLOCK = 2048


Convert = Callable[[Any], Any]

_PLAIN: dict[type, dict[str, Any]] = {
    t.Integer: {"type": ["integer"]},
    t.Double: {"type": ["number"]},
    t.Boolean: {"type": ["boolean"]},
    t.Text: {"type": ["string"]},
    # Most targets read a JSON number through a float.
    t.Numeric: {"type": ["string"], "format": "singer.decimal"},
    t.Date: {"type": ["string"], "format": "date"},
    t.Time: {"type": ["string"], "format": "time"},
    t.Timestamp: {"type": ["string"], "format": "date-time"},
    t.Json: {"type": ["object", "array", "string", "number", "boolean"]},
}


# What a target is told of swaps and activations. One that would retire the wrong rows is held back.


@dataclass(frozen=True)
class VersionPlan:
    of_all: int | None = None  # in place of every record's version
    of_unversioned: int | None = None  # for those from `since` on
    since: int = 0
    activate: int | None = None

    def version(self, own: int | None, sequence: int) -> int | None:
        if self.of_all is not None:
            return self.of_all
        return self.of_unversioned if own is None and sequence >= self.since else own


class Versions:
    """What must outlast a run is a note in the companion, made before the target hears of it."""

    def __init__(self, companion: Destination) -> None:
        self._companion = companion
        self._unversioned: dict[tuple[str, str], int] = {}  # by source and stream, the last run that sent such rows

    def sent_unversioned(self, load: Load, part: TableLoad) -> None:
        self._unversioned[load.source, part.table.stream] = load.run_sequence

    def plan(self, load: Load, part: TableLoad, spares_rows: bool, warn: Callable[[str], None]) -> VersionPlan:
        # A swap at a checkpoint only clears the bad records of a table that starts anew.
        if part.is_swapped and not load.facts.unfinished:
            version = self._for_swap(load, part)
            return VersionPlan(of_all=version, activate=version)
        wanted = part.activation or part.table.pending
        if wanted is None:
            return VersionPlan()
        came_early = self._unversioned.get((load.source, part.table.stream), 0) >= wanted.since
        if came_early:
            self._note(load, part, "unversioned", wanted.since)
        if not part.activation:
            return VersionPlan(of_unversioned=wanted.version, since=wanted.since)
        obstacle = None
        if came_early or self._noted(load, part, "unversioned") == wanted.since:
            obstacle = "current rows went to the target with no version, at a checkpoint before it. Raise `checkpoint`"
        elif spares_rows:
            obstacle = "it would retire rows whose new record was kept aside. Mend those records or the contract"
        elif wanted.version < (swapped := self._noted(load, part, "swap")):
            obstacle = f"the target has the later version {swapped}, from a replace. Use `write: replace`"
        if obstacle:
            warn(f"the target keeps rows that the source no longer has. ACTIVATE_VERSION is not sent, as {obstacle}")
        return VersionPlan(None, wanted.version, wanted.since, None if obstacle else wanted.version)

    def _for_swap(self, load: Load, part: TableLoad) -> int:
        """Choose a swap's version: the tap's own if that is new, so that its later ones pass it."""
        last = max(self._noted(load, part, "swap"), (part.before and part.before.active_version) or 0)
        own = part.activation.version if part.activation else 0
        version = own if own > last else max(int(load.time.timestamp() * 1000), last + 1)
        self._note(load, part, "swap", version)
        return version

    def _noted(self, load: Load, part: TableLoad, what: str) -> int:
        return int(next(iter(self._companion.notes(load.source, f"target {what} {part.table.name}")), 0))

    def _note(self, load: Load, part: TableLoad, what: str, number: int) -> None:
        if self._noted(load, part, what) != number:
            self._companion.add_note(load.source, f"target {what} {part.table.name}", str(number))


# One table's part of a load as Singer messages.


class TableMessages:
    """Of a merged stream only the last change of each key is sent, so the target's order of work does not matter."""

    def __init__(self, load_id: str, part: TableLoad, changes: TableChanges, plan: VersionPlan) -> None:
        self.has_unversioned = False  # known once the blocks are read
        self._load_id = load_id
        self._part = part
        self._changes = changes
        self._plan = plan

    def blocks(self, warn: Callable[[str], None]) -> Iterator[bytes]:
        part, layout = self._part, self._part.layout
        links: dict[str, list[pa.Array]] = {place.column.name: [] for place in layout.links}

        def parents() -> Iterator[pa.RecordBatch]:
            for batch in self._changes.rows().batches():
                for name, found in links.items():
                    found.append(batch[name])
                for message in self._doubts(batch):
                    warn(message)
                yield batch

        keys = part.table.key_columns if part.merge else []
        if part.rekeys and any(batch[key].null_count for batch in part.rows.batches() for key in keys):
            keys = []  # a target would refuse the rows from before the keys that lack one, or take them for one row
        yield from self._stream(part.table.name, layout.columns, keys, parents())
        for child in layout.children:
            rows, live = part.child_rows.get(child.name), pa.chunked_array(links[child.link], pa.int64())
            batches = rows.batches() if rows else iter(())
            if self._changes.count < part.rows.count:
                batches = _brought_by(live, batches)
            child_keys = [*(key.column.name for key in child.keys), *child.positions] if keys else []
            yield from self._stream(child.name, child.columns, child_keys, batches)

    def _doubts(self, batch: pa.RecordBatch) -> Iterator[str]:
        """Yield a warning for each thing that Singer has no way to ask of a target."""
        part = self._part
        if batch[DELETED_AT].null_count < len(batch):
            yield f"deletes are sent as records with {DELETED_AT}, and the target decides what becomes of the row"
        if self._changes.patches and part.merge and part.merge.keeps_missing:
            yield (
                "records are sent without their missing fields, and most targets then store null, "
                "whatever `missing_fields: keep` says"
            )
        if part.merge and part.layout.children and not part.is_swapped:
            yield (
                "a target cannot be told to remove child rows. The current ones are those whose "
                f"{SEQUENCE} is in their parent's _tapgate_list column"
            )
        if part.rekeys:
            yield "it now has keys, but the target's table was made without any and may hold a key several times"

    def _stream(
        self, name: str, columns: Sequence[t.Field], keys: Sequence[str], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[bytes]:
        fields = (*columns, *_IN_RECORDS)
        yield schema_message(name, fields, keys)
        for batch in batches:
            batch = batch.append_column(LOAD_ID, pa.repeat(self._load_id, len(batch)))
            for start in range(0, len(batch), _ROWS_A_BLOCK):
                messages = self._records(name, fields, batch.slice(start, _ROWS_A_BLOCK))
                yield b"\n".join(map(encode_json, messages)) + b"\n"
        if self._plan.activate is not None:
            yield encode_json({"type": "ACTIVATE_VERSION", "stream": name, "version": self._plan.activate}) + b"\n"

    def _records(self, stream: str, fields: Sequence[t.Field], batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
        names = [field.name for field in fields]
        rows = zip(*(json_values(batch[field.name], field.type) for field in fields), strict=True)
        marks = batch[CHANGE].to_pylist() if CHANGE in batch.schema.names else repeat(None, len(batch))
        times = json_values(batch[EXTRACTED_AT], t.Timestamp())
        for row, mark, time, own in zip(rows, marks, times, batch[VERSION].to_pylist(), strict=True):
            record = dict(zip(names, row, strict=True))
            for name in self._changes.unset(mark or ""):
                del record[name]
            message: dict[str, Any] = {"type": "RECORD", "stream": stream, "record": record}
            if (version := self._plan.version(own, record[SEQUENCE])) is not None:
                message["version"] = version
            self.has_unversioned |= version is None
            yield message | {"time_extracted": time} if time else message


def _brought_by(records: pa.ChunkedArray, children: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.filter(pc.is_in(batch[SEQUENCE], records)) for batch in children)


# A table's columns as a JSON Schema, and its rows as RECORD messages that keep every digit.


def schema_message(stream: str, fields: Sequence[t.Field], keys: Sequence[str]) -> bytes:
    properties = {field.name: _declared(field.type, field.name not in keys) for field in fields}
    schema = {"type": "object", "properties": properties}
    return encode_json({"type": "SCHEMA", "stream": stream, "schema": schema, "key_properties": keys}) + b"\n"


def _declared(type_: t.Type, nullable: bool = True) -> dict[str, Any]:
    schema: dict[str, Any]
    match type_:
        case t.Struct():
            schema = {"type": ["object"], "properties": {field.name: _declared(field.type) for field in type_.fields}}
        case t.List():
            schema = {"type": ["array"], "items": _declared(type_.item)}
        case _:
            schema = _PLAIN[type(type_)]
    return schema | {"type": [*schema["type"], "null"]} if nullable else schema


def json_values(column: pa.Array, type_: t.Type) -> list[Any]:
    """Convert a column to values that `encode_json` takes."""
    if isinstance(type_, t.Timestamp):
        column = column.cast(pa.timestamp("us"))  # a zone for each value costs more than all the rest
    values, convert = column.to_pylist(), _converter(type_)
    return values if convert is None else [None if value is None else convert(value) for value in values]


def _converter(type_: t.Type) -> Convert | None:
    """Give the function for values of that type that are not null, or None where they need no change."""
    match type_:
        case t.Struct():
            inner = [(field.name, convert) for field in type_.fields if (convert := _converter(field.type))]
            return lambda value: (
                value | {name: convert(value[name]) for name, convert in inner if value[name] is not None}
            )
        case t.List() if convert_item := _converter(type_.item):
            return lambda items: [None if item is None else convert_item(item) for item in items]
        case t.Json():
            return lambda text: msgspec.Raw(text.encode())
        case t.Numeric():
            return lambda value: f"{value:f}"
        case t.Timestamp():
            return lambda value: value.isoformat() if value.tzinfo else f"{value.isoformat()}+00:00"
        case t.Double():
            # As Python's taps spell them. The encoder would write null.
            return lambda value: value if math.isfinite(value) else msgspec.Raw(str(Decimal(value)).encode())
    return None
