"""The writes that make a table's rows equal to its source's."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tapgate.core.load import DELETED_AT, PRESENT, SEQUENCE, SEQUENCE_FIELD, VERSION, Rows, StreamRows, TableLoad
from tapgate.core.stored import STREAM, Member, Table, share_id, with_shape_of
from tapgate.core.table_ops import Append, ColumnScope, DeleteWhere, Evolve, Merge, RowFilter, TableOp
from tapgate.pipeline.history import merge_history
from tapgate.pipeline.verify.comparison import Differences, unmatched
from tapgate.pipeline.verify.rows import Side, key_hashes
from tapgate.pipeline.verify.table import TableComparison
from tapgate.schema.arrow import TIMESTAMP, Mask, conform


@dataclass(frozen=True)
class Repair:
    """What one stream writes to one table."""

    table: TableComparison
    written: Side  # of the expected rows
    deleted: Side  # stored rows whose keys the source lacks
    removed: list[int | None] = field(default_factory=list)  # in a table without keys, by sequence number


def repair_of(table: TableComparison, found: Differences) -> Repair:
    if not found.keys:
        return _repair_without_keys(table, found)
    # A key that is stored twice is written again, also where one of its rows is right.
    keys = key_hashes(table.expected.batches(), found.keys)
    written = table.expected.among(np.isin(keys, np.concatenate([found.expected_keys, found.stored_keys])))
    return Repair(table, written, found.stored.among(~np.isin(found.stored_keys, keys)))


def _repair_without_keys(table: TableComparison, found: Differences) -> Repair:
    numbers = pa.chunked_array((batch[SEQUENCE] for batch in found.stored.batches()), pa.int64()).unique()
    removed = table.stored.only(table.stored.where(lambda rows: pc.is_in(rows[SEQUENCE], numbers)))
    # A row that was copied by hand shares its number with a right one, which goes with it and must come again.
    written: Mask = found.expected.chosen
    if (right := removed.only(~found.stored.chosen)).count:
        others = table.expected.only(~written)
        written = written | (others.chosen & ~unmatched(others, right, table.compared)[0].chosen)
    return Repair(table, table.expected.only(written), found.stored.first(0), numbers.to_pylist())


def table_load(repairs: Sequence[Repair], sequences: Iterator[int], since: int) -> TableLoad:
    """Unite the repairs of one table. `sequences` number its deletes, and `since` is the lowest of any new row."""
    first = repairs[0].table
    part, hard_deletes = first.part, first.settings.deletes == "hard"
    table = _table_after(part)
    merges = bool(first.keys) and not first.appends
    ops: list[TableOp] = [Evolve(partitioning=part.evolve.partitioning), Merge(hard_deletes) if merges else Append()]
    if history := merge_history(table, None, [repair.table.settings for repair in repairs], first.capabilities):
        ops[-1] = dataclasses.replace(history, hard_deletes=hard_deletes)
    streams, batches = [], []
    for repair in repairs:
        stream = repair.table.stream
        rows = Rows.spooled(_staged(repair, table, sequences), part.rows.schema)
        streams.append(StreamRows(share_id(table.name, stream) if part.is_routed else stream, stream, rows.count))
        batches.append(rows.batches)
        if repair.removed:
            known = tuple(number for number in repair.removed if number is not None)
            scope = ColumnScope(SEQUENCE_FIELD, since, known, or_null=len(known) < len(repair.removed))
            ops.append(DeleteWhere(RowFilter(stream if part.is_routed else None, stale_in=scope)))
    count = sum(stream.count for stream in streams)
    rows = Rows(part.rows.schema, count, lambda: (batch for read in batches for batch in read()))
    children = {child.name: _children(part.child_rows[child.name], rows, child.link) for child in part.layout.children}
    return TableLoad(table, part.before, ops, streams, rows, children)


def _table_after(part: TableLoad) -> Table:
    """Give the stored table with the columns that the source has now. Its versions and its history stay."""
    before = part.before or Table(part.table.name, part.table.stream, contract=part.table.contract)
    members = {stream: Member(contract=member.contract) for stream, member in part.table.members.items()}
    return replace(with_shape_of(before, part.table), members=members | before.members)


def _staged(repair: Repair, table: Table, sequences: Iterator[int]) -> Iterator[pa.RecordBatch]:
    schema, keys = repair.table.part.rows.schema, [key.name for key in repair.table.keys]
    own = table.members.get(repair.table.stream, table)
    # With another version, the next activation of the stream's own would retire them.
    version = pa.scalar(own.pending.version if own.pending else own.active_version, pa.int64())
    for batch in repair.written.batches():
        yield conform(batch.drop_columns(VERSION).append_column(VERSION, pa.repeat(version, len(batch))), schema)
    only_keys = "".join("01"[field.name in keys or field.name == STREAM] for field in table.row.fields)
    now = pa.scalar(datetime.now(UTC), TIMESTAMP)
    for batch in repair.deleted.batches():
        same = {DELETED_AT: now, VERSION: version, PRESENT: only_keys}
        columns = {name: batch[name] for name in keys} | {name: pa.repeat(same[name], len(batch)) for name in same}
        yield conform(pa.record_batch(columns | {SEQUENCE: np.fromiter(sequences, np.int64, len(batch))}), schema)


def _children(items: Rows, parents: Rows, link: str) -> Rows:
    numbers = pa.chunked_array((batch[link] for batch in parents.batches()), pa.int64()).drop_null().unique()
    return Rows.spooled((batch.filter(pc.is_in(batch[SEQUENCE], numbers)) for batch in items.batches()), items.schema)
