"""From what was staged for a table to the operations that a commit carries out. It reads and writes nothing."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.layout import ChildLayout, ColumnPath, TableLayout, layout_of
from tapgate.core.load import (
    EXTRACTED_AT,
    LOG_COLUMNS,
    PRESENT,
    SEQUENCE,
    SEQUENCE_FIELD,
    STAGED_COLUMNS,
    VERSION,
    Rows,
    StreamRows,
    TableLoad,
    staged_schema,
)
from tapgate.core.scopes import WholeStream
from tapgate.core.stored import Activation, Table
from tapgate.core.table_ops import (
    Append,
    Appended,
    CloseWhere,
    ColumnScope,
    DeleteWhere,
    Evolve,
    KeptKeys,
    Merge,
    MergeHistory,
    Partitioning,
    Promote,
    RowFilter,
    Swap,
    TableOp,
    UpdateKept,
    UpdateWhere,
)
from tapgate.schema import types as t

# A scope of `core/scopes.py` that a stream has read in full, with the sequence number at which that read began.
CompletedScope = WholeStream | Activation | ColumnScope

_SUPERSEDED = {"status": "superseded"}


_OURS = [field.name for field in STAGED_COLUMNS]


@dataclass(frozen=True)
class WriteMode:
    """How a table is written, by its settings and the run's options."""

    merges: bool = True  # where the table has keys
    hard_deletes: bool = False
    keeps_missing: bool = False
    appended: Appended | None = None  # set where the stored rows may repeat a key
    rebuild: bool = False  # a swap of all its rows also gives it its columns anew
    partitioning: Partitioning | None = None
    history: MergeHistory | None = None  # as far as the settings give it


@dataclass(frozen=True)
class StagedTable:
    """What one commit has for one table."""

    rows: Rows  # nested, in the `staged_schema` of the table's row
    streams: Sequence[StreamRows]
    completed: Sequence[tuple[str, CompletedScope]] = ()  # each with its stream
    keyed_from: int | None = None  # the sequence number at which an inferred table got its keys
    outdated_records: Sequence[str] = ()  # the ids of earlier runs' bad records that lie in a completed scope
    dropped: list[tuple[str, str]] = field(default_factory=list)  # each a stream, and a field that it no longer has
    promote: Promote | None = None  # the rows that come before these
    run_sequence: int = 0  # the run's first sequence number


def table_load(table: Table, before: Table | None, staged: StagedTable, mode: WriteMode) -> TableLoad:
    """Plan a table's writes, and lay its rows out in the columns and child tables that they are stored in."""
    layout = layout_of(table)
    rows = parent_rows(staged.rows, layout) if table.unnesting else staged.rows
    children = {child.name: child_rows(staged.rows, child) for child in layout.children}
    return TableLoad(table, before, plan_writes(table, staged, mode), staged.streams, rows, children)


def plan_writes(table: Table, staged: StagedTable, mode: WriteMode) -> list[TableOp]:
    """Store the staged rows, and remove the stored rows of each completed scope that did not come again."""
    if mode.history:
        return _plan_versions(table, staged, mode, mode.history)
    replaced = [stream for stream, scope in staged.completed if isinstance(scope, WholeStream)]
    is_swapped = bool(replaced) and _are_all_streams(table, replaced)
    swaps = [Swap()] if is_swapped else [Swap(stream) for stream in replaced]
    merges = mode.merges and bool(table.key_columns)

    ops: list[TableOp] = [Evolve(mode.rebuild and is_swapped, mode.partitioning), *swaps]
    if staged.promote:
        ops.append(staged.promote)
    appended = None if staged.keyed_from else mode.appended  # new keys merge all stored rows
    ops.append(Merge(mode.hard_deletes, mode.keeps_missing, staged.keyed_from, appended) if merges else Append())
    ops += [UpdateKept(_SUPERSEDED, RowFilter(swap.stream, of_earlier_runs=True)) for swap in swaps]
    for stream, scope in staged.completed:
        own_rows = RowFilter() if _are_all_streams(table, [stream]) else RowFilter(stream)
        match scope:
            case Activation():
                ops += _activate(scope, own_rows, bool(table.key_columns), mode.hard_deletes)
            case ColumnScope():
                stale = replace(own_rows, stale_in=scope, except_keys=KeptKeys(scope.since) if merges else None)
                ops.append(DeleteWhere(stale, soft=merges and not mode.hard_deletes))
    for stream, name in staged.dropped:
        if nulls := dict.fromkeys(column.name for column in table.row.fields if column.source == name):
            ops.append(UpdateWhere(nulls, RowFilter(stream if table.members else None, from_sequence=0)))
    if staged.outdated_records:
        ops.append(UpdateKept(_SUPERSEDED, RowFilter(ids=tuple(staged.outdated_records))))
    return ops


def _plan_versions(table: Table, staged: StagedTable, mode: WriteMode, history: MergeHistory) -> list[TableOp]:
    """Plan as for a merge, but swap and overwrite nothing: what would go is closed."""
    layout = layout_of(table)
    sources = {column.name: column.source for column in table.row.fields}
    places = (*layout.places, *layout.links)
    cleared = [(id, at.column.name) for id, name in staged.dropped for at in places if sources[at.path[0]] == name]
    rereads = history.rereads or bool(staged.completed or table.pending)
    time = _last_extraction(staged.rows) if staged.completed else None
    completed, superseding = [], []
    for stream, scope in staged.completed:
        if isinstance(scope, WholeStream):
            scope = ColumnScope(SEQUENCE_FIELD, staged.run_sequence, or_null=True)
            superseding.append(UpdateKept(_SUPERSEDED, RowFilter(stream, of_earlier_runs=True)))
        completed.append((stream, scope))

    ops: list[TableOp] = []
    for op in plan_writes(table, replace(staged, completed=completed, dropped=[]), replace(mode, history=None)):
        match op:
            case Merge():
                ops.append(replace(history, **vars(op), cleared=tuple(dict.fromkeys(cleared)), rereads=rereads))
            case DeleteWhere(where, soft):
                ops += [*_truncations(where, soft), CloseWhere(where, soft, time)]
            case _:
                ops.append(op)
    for stream, name in history.hidden:
        stored = RowFilter(stream if table.members else None, of_earlier_runs=True, all_versions=True)
        ops.append(UpdateWhere({name: None}, stored))
    return [*ops, *superseding]


def _last_extraction(rows: Rows) -> datetime | None:
    return max(filter(None, (pc.max(batch[EXTRACTED_AT]).as_py() for batch in rows.batches())), default=None)


def _truncations(outdated: RowFilter, soft: bool) -> Iterator[CloseWhere]:
    """Close the rows that a TRUNCATE removed as of its commit."""
    for version, time in outdated.outdated_by.truncations if outdated.outdated_by else ():
        at = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time)
        yield CloseWhere(replace(outdated, outdated_by=Activation(version, 0)), soft, at)


def plan_version_reset(table: Table, streams: Collection[str]) -> list[TableOp]:
    """Take the versions off those streams' rows, so that any later activation retires them."""
    ops: list[TableOp] = [Evolve()]
    for stream in [None] if _are_all_streams(table, streams) else streams:
        versioned = RowFilter(stream, has_version=True)
        ops += [UpdateWhere({VERSION: None}, versioned), UpdateKept({VERSION: None}, versioned)]
    return ops


def _are_all_streams(table: Table, streams: Collection[str]) -> bool:
    """What all streams of a table do is done to the table as a whole, which every destination can."""
    return table.members.keys() <= set(streams)


def _activate(activation: Activation, own_rows: RowFilter, has_keys: bool, hard_deletes: bool) -> Iterator[TableOp]:
    """Retire earlier versions. The rows that stay get this version, so that they survive its next activation too."""
    version = {VERSION: activation.version}
    unversioned = replace(own_rows, has_version=False, from_sequence=activation.since)
    outdated = replace(own_rows, outdated_by=activation)
    yield UpdateWhere(version, unversioned)
    yield UpdateKept(version, unversioned)
    if has_keys:
        yield UpdateWhere(version, replace(outdated, only_keys=KeptKeys(activation.since, activation.version)))
    yield DeleteWhere(outdated, soft=has_keys and not hard_deletes)
    yield UpdateKept(_SUPERSEDED, replace(outdated, of_earlier_runs=True))


# Staged rows, which are nested, as the rows of flattened tables and child tables.


def parent_rows(rows: Rows, layout: TableLayout) -> Rows:
    of_log = [field.name for field in LOG_COLUMNS if field.name in rows.schema.names]
    schema = staged_schema(t.Struct(layout.staged_columns), history=bool(of_log))
    return _converted(rows, schema, partial(_parent_columns, layout, of_log), rows.count)


def child_rows(rows: Rows, child: ChildLayout) -> Rows:
    count = sum(len(_items(batch.to_struct_array(), child)[0]) for batch in rows.batches())
    return _converted(rows, staged_schema(t.Struct(child.columns)), partial(_child_columns, child), count)


def _converted(rows: Rows, schema: pa.Schema, convert: Callable[[pa.StructArray], list[pa.Array]], count: int) -> Rows:
    return Rows(
        schema,
        count,
        lambda: (
            pa.RecordBatch.from_arrays(convert(batch.to_struct_array()), schema=schema) for batch in rows.batches()
        ),
    )


def _at(structs: pa.StructArray, path: ColumnPath) -> pa.Array:
    return pc.struct_field(structs, list(path))


def _parent_columns(layout: TableLayout, of_log: list[str], rows: pa.StructArray) -> list[pa.Array]:
    links = (pc.if_else(_at(rows, link.path).is_valid(), rows.field(SEQUENCE), None) for link in layout.links)
    return [*(_at(rows, place.path) for place in layout.places), *links, *map(rows.field, (*_OURS, *of_log, PRESENT))]


def _child_columns(child: ChildLayout, rows: pa.StructArray) -> list[pa.Array]:
    items, parents, positions = _items(rows, child)
    return [
        *(_at(rows, key.path).take(parents) for key in child.keys),
        *positions,
        *(_at(items, place.path) for place in child.places),
        *(rows.field(name).take(parents) for name in _OURS),
        pa.nulls(len(items), pa.string()),
    ]


def _items(rows: pa.StructArray, child: ChildLayout) -> tuple[pa.StructArray, pa.Array, list[pa.Array]]:
    """Give the items of the innermost list, the row of each, and its position in each list on the way."""
    items, carried = rows, [pa.arange(0, len(rows))]
    for path in child.lists:
        lists = _at(items, path)
        given = lists.is_valid()
        lists = lists.filter(given)
        items, owners = pc.list_flatten(lists), pc.list_parent_indices(lists)
        position = pc.subtract(pa.arange(0, len(items)), lists.offsets.take(owners))
        carried = [*(column.filter(given).take(owners) for column in carried), position]
    return items, carried[0], carried[1:]
