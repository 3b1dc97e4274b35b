"""The tables in which an unfinished snapshot waits: one for its rows, and one for its bad records if it has any."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import msgspec
import pyarrow as pa

from tapgate.core.bad_records import STAGED_BAD_RECORDS
from tapgate.core.load import EXTRACTED_AT, PRESENT, SEQUENCE, VERSION, Load, Rows, StreamRows, TableLoad, staged_schema
from tapgate.core.settings import LoadSettings
from tapgate.core.stored import SHADOW_PREFIX, StoredPart, StoredSource, Table, UnfinishedSnapshot, shadow_id, tables_of
from tapgate.core.table_ops import Append, DeleteWhere, Evolve, RowFilter, TableOp
from tapgate.destinations.base import Destination
from tapgate.pipeline.plan import SelectedStreams
from tapgate.schema import types as t
from tapgate.schema.arrow import conform
from tapgate.transforms.lineage import rules_of

# Keeps `PRESENT`, for rows that are yet to merge with stored ones.
MASK = t.Field("_tapgate_mask (shadow)", t.Text(), "_tapgate_mask")
# A bad record is kept as JSON, which has no character that a destination refuses.
BAD_ROW = t.Struct(t.named_fields(record=t.Text()))
_STAMPS = (EXTRACTED_AT, VERSION, SEQUENCE)


def fingerprint(stream: str, stored: StoredSource, settings: LoadSettings, selected: SelectedStreams) -> str:
    """Sum up all that decides which rows a stream's records become."""
    own, chosen = settings.of(stream), selected.selection and selected.selection.streams.get(stream)
    parts = (
        own,
        [rule.fingerprint for rule in rules_of(own).values()],  # a hash's key is in no repr
        chosen and (chosen.keys, sorted(chosen.deselected), chosen.replication, chosen.replication_key),
        (settings.agreed or {}).get(stream),
        settings.limits,
        [(table.name, table.row, table.keys) for table in tables_of(stored, stream)],
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def take_up_snapshots(
    destination: Destination, source: str, stored: StoredSource, settings: LoadSettings, selected: SelectedStreams
) -> tuple[StoredSource, SelectedStreams]:
    """Go on with the refreshes that were interrupted, and drop the shadows that no run can use.

    They go before anything else can fail, as they may hold values that are now hidden.
    """
    snapshots = [shadow.snapshot for shadow in stored.shadows.values() if shadow.snapshot]
    interrupted = {snapshot.stream: snapshot.refresh for snapshot in snapshots if not snapshot.has_failed}
    read = [id for id, plan in selected.plans.items() if plan.range is None]
    if "source" in interrupted.values() and read and not selected.is_partial:
        selected = replace(selected, full_refresh=True)
    selected = replace(selected, refreshed={*selected.refreshed, *filter(interrupted.get, read)})

    def is_usable(snapshot: UnfinishedSnapshot) -> bool:
        id, has_bad_records = snapshot.stream, any(part.kept_aside or part.trimmed for part in snapshot.parts)
        if id not in selected.selected or (has_bad_records and shadow_id(id, "bad") not in stored.shadows):
            return False
        is_alike = id not in read or selected.refreshes(id) == bool(snapshot.refresh)
        return is_alike and snapshot.fingerprint == fingerprint(id, stored, settings, selected)

    usable = [snapshot.stream for snapshot in snapshots if is_usable(snapshot)]
    shadows = {shadow.stream: shadow for shadow in shadows_of(stored, usable)}
    if dropped := [shadow for id, shadow in stored.shadows.items() if id not in shadows]:
        load = Load(source, stored.revision, stored.state, stored.facts, stored.next_sequence, dropped=dropped)
        destination.commit(load)
        stored = replace(stored, revision=stored.revision + 1, shadows=shadows)
    return stored, selected


def refresh_of(stream: str, selected: SelectedStreams) -> Literal["stream", "source"] | None:
    if selected.full_refresh and not selected.is_partial:
        return "source"
    return "stream" if selected.refreshes(stream) else None


def shadows_of(stored: StoredSource, streams: Collection[str] | None) -> list[Table]:
    """List the shadows of those streams, or of all."""
    ids = {id for stream in streams or () for id in (shadow_id(stream, "rows"), shadow_id(stream, "bad"))}
    return [shadow for id, shadow in stored.shadows.items() if streams is None or id in ids]


def notes_by_stream(stored: StoredSource) -> dict[str, list[str]]:
    snapshots = (shadow.snapshot for shadow in stored.shadows.values() if shadow.snapshot)
    return {snapshot.stream: [part.note for part in snapshot.parts] for snapshot in snapshots}


def new_shadow(id: str, source: str, sequence: int) -> Table:
    """Name a shadow by its first sequence number too, so that it can be made while an earlier one is dropped."""
    digest = hashlib.sha256(repr((id, source, sequence)).encode()).hexdigest()[:20]
    return Table(f"{SHADOW_PREFIX}{digest}", id, keys=(), loaded=True)


def shadow_load(shadow: Table, before: Table | None, rows: Rows, outdated: Sequence[StoredPart] = ()) -> TableLoad:
    ops: list[TableOp] = [Evolve(), Append()]
    if outdated and before:
        ops.append(DeleteWhere(RowFilter(sequences=tuple(range(part.since, part.until) for part in outdated))))
    return TableLoad(shadow, before, ops, [StreamRows(shadow.stream, shadow.stream, rows.count)], rows)


def as_shadow_rows(rows: Rows, row: t.Struct) -> Rows:
    """Give staged rows the columns of their shadow."""
    schema = staged_schema(row)
    names = {PRESENT: MASK.name}
    return Rows(schema, rows.count, lambda: (conform(batch.rename_columns(names), schema) for batch in rows.batches()))


def as_staged_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.rename_columns({MASK.name: PRESENT}) if MASK.name in batch.schema.names else batch


def as_shadow_records(records: Rows) -> Rows:
    """Give staged bad records as rows of `BAD_ROW`."""
    schema = staged_schema(BAD_ROW)

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in records.batches():
            texts = [msgspec.json.encode(record) for record in batch.drop_columns(_STAMPS).to_pylist()]
            yield conform(batch.select(_STAMPS).append_column("record", pa.array(texts, pa.string())), schema)

    return Rows(schema, records.count, batches)


def as_staged_records(batch: pa.RecordBatch) -> pa.RecordBatch:
    records = pa.RecordBatch.from_pylist(
        list(map(msgspec.json.decode, batch["record"].to_pylist())), STAGED_BAD_RECORDS
    )
    for name in _STAMPS:
        records = records.set_column(records.schema.names.index(name), name, batch[name])
    return records
