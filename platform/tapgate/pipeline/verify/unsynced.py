"""Telling the rows that the source has changed since the last sync from those that are wrong."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.context import StreamPlan
from tapgate.core.errors import ConfigError
from tapgate.core.load import TableLoad
from tapgate.core.scopes import FieldScope, Range
from tapgate.core.stored import STREAM
from tapgate.core.table_ops import ColumnScope, DeleteWhere, Swap
from tapgate.pipeline.scopes import as_transformed, column_scopes
from tapgate.pipeline.verify.comparison import Differences
from tapgate.pipeline.verify.rows import key_hashes
from tapgate.pipeline.verify.table import TableComparison
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, arrow_type, as_mask, has_value


def without_logged(found: Differences, table: TableComparison, next_sync: Iterable[TableLoad]) -> Differences:
    """Leave out the rows that the next sync of a log-based stream would write or delete."""
    keys = [key for key in table.keys if key.name != STREAM]
    for part in next_sync:
        if not any(rows.stream == table.stream for rows in part.streams):
            continue
        for op in part.ops:
            if isinstance(op, Swap) and op.stream in (None, table.stream):
                return _without_any(found)
            if isinstance(op, DeleteWhere) and op.where.stream in (None, table.stream):
                if op.where.outdated_by:  # the table was truncated, or is to be read anew
                    return _without_any(found)
                if op.where.stale_in:
                    found = _without_scope(found, op.where.stale_in)
        found = found.without_keys(key_hashes(_rows_of(part, table.stream), keys), keys)
    return found


def _rows_of(part: TableLoad, stream: str) -> Iterator[pa.RecordBatch]:
    for batch in part.rows.batches():
        yield batch.filter(pc.equal(batch[STREAM], stream)) if part.is_routed else batch


def without_rows_in(found: Differences, table: TableComparison, scope: FieldScope) -> Differences:
    """Leave out the rows of a scope, such as those of the files that have changed."""
    resolved = _resolved(scope, table)
    return _without_scope(found, resolved) if resolved else found


def without_newer(found: Differences, table: TableComparison, key: str, bookmark: Any) -> Differences:
    """Leave out the source's rows that lie past an incremental stream's bookmark."""
    value = bookmark.get("replication_key_value", bookmark.get(key)) if isinstance(bookmark, dict) else bookmark
    scope = None if value is None else _resolved(Range(key, str(value), None), table)
    if scope is None:
        return found
    name, low = scope.column.name, pa.scalar(scope.low, arrow_type(scope.column.type))
    is_newer = found.expected.where(lambda rows: as_mask(pc.greater(rows[name], low)))
    # A source that has moved on may have added rows at the bookmark too, and on one day it always may.
    if is_newer.any() or isinstance(scope.column.type, t.Date):
        is_newer = found.expected.where(lambda rows: _is_within(rows, scope))
    return found.without(is_newer, np.zeros(found.stored.rows.count, bool))


def _resolved(scope: FieldScope, table: TableComparison) -> ColumnScope | None:
    with suppress(ConfigError):  # no column tells those rows, so they count as differences
        return column_scopes([as_transformed(scope, StreamPlan(table.stream, table.settings))], table.part.table, 0)[0]
    return None


def _without_any(found: Differences) -> Differences:
    return found.without(found.expected.chosen, found.stored.chosen)


def _without_scope(found: Differences, scope: ColumnScope) -> Differences:
    return found.without(*(side.where(lambda rows: _is_within(rows, scope)) for side in (found.expected, found.stored)))


def _is_within(rows: pa.RecordBatch, scope: ColumnScope) -> Mask:
    type_, column = arrow_type(scope.column.type), rows[scope.column.name]
    is_within = has_value(column)
    if scope.values is not None:
        is_within &= as_mask(pc.is_in(column, pa.array(scope.values, type_).cast(column.type))) != scope.all_but
    for end, compare in ((scope.low, pc.greater_equal), (scope.high, pc.less if scope.without_high else pc.less_equal)):
        if end is not None:
            is_within &= as_mask(compare(column, pa.scalar(end, type_)))
    if scope.or_null:
        is_within |= ~has_value(column)
    return is_within & _is_within(rows, scope.inside) if scope.inside else is_within
