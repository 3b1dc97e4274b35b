"""From what was staged for a table to the operations that a commit carries out. It reads and writes nothing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tapgate.core.layout import layout_of
from tapgate.core.load import VERSION, Rows, StreamRows, TableLoad
from tapgate.core.scopes import WholeStream
from tapgate.core.stored import Activation, SyncedRange, Table
from tapgate.core.table_ops import (
    Append,
    DeleteWhere,
    Evolve,
    KeptKeys,
    Merge,
    Partitioning,
    RowFilter,
    Swap,
    TableOp,
    UpdateKept,
    UpdateWhere,
)
from tapgate.pipeline.unnesting import child_rows, parent_rows

# A scope of `core/scopes.py` that a stream has read in full, with the sequence number at which that read began.
CompletedScope = WholeStream | Activation | SyncedRange

_SUPERSEDED = {"status": "superseded"}


@dataclass(frozen=True)
class WriteMode:
    """How a table is written, by its settings and the run's options."""

    merges: bool = True  # where the table has keys
    hard_deletes: bool = False
    keeps_missing: bool = False
    rebuild: bool = False  # a swap of all its rows also gives it its columns anew
    partitioning: Partitioning | None = None


@dataclass(frozen=True)
class StagedTable:
    """What one commit has for one table."""

    rows: Rows  # nested, in the `staged_schema` of the table's row
    streams: Sequence[StreamRows]
    completed: Sequence[tuple[str, CompletedScope]] = ()  # each with its stream
    keyed_from: int | None = None  # the sequence number at which an inferred table got its keys


def table_load(table: Table, before: Table | None, staged: StagedTable, mode: WriteMode) -> TableLoad:
    """Plan a table's writes, and lay its rows out in the columns and child tables that they are stored in."""
    layout = layout_of(table)
    rows = parent_rows(staged.rows, layout) if table.unnesting else staged.rows
    children = {child.name: child_rows(staged.rows, child) for child in layout.children}
    return TableLoad(table, before, plan_writes(table, staged, mode), staged.streams, rows, children)


def plan_writes(table: Table, staged: StagedTable, mode: WriteMode) -> list[TableOp]:
    """Store the staged rows, and remove the stored rows of each completed scope that did not come again."""
    replaced = [stream for stream, scope in staged.completed if isinstance(scope, WholeStream)]
    is_swapped = bool(replaced) and _are_all_streams(table, replaced)
    swaps = [Swap()] if is_swapped else [Swap(stream) for stream in replaced]
    merges = mode.merges and bool(table.key_columns)

    ops: list[TableOp] = [Evolve(mode.rebuild and is_swapped, mode.partitioning), *swaps]
    ops.append(Merge(mode.hard_deletes, mode.keeps_missing, staged.keyed_from) if merges else Append())
    ops += [UpdateKept(_SUPERSEDED, RowFilter(swap.stream, of_earlier_runs=True)) for swap in swaps]
    for stream, scope in staged.completed:
        own_rows = RowFilter() if _are_all_streams(table, [stream]) else RowFilter(stream)
        match scope:
            case Activation():
                ops += _activate(scope, own_rows, bool(table.key_columns), mode.hard_deletes)
            case SyncedRange():
                stale = replace(own_rows, stale_in=scope, except_keys=KeptKeys(scope.since) if merges else None)
                ops.append(DeleteWhere(stale, soft=merges and not mode.hard_deletes))
    return ops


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
