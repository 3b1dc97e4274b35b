"""The check of a batch against its table and its contract. Every record of every source comes through here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.casts import has_cut_time, read_metadata
from tapgate.contracts.columns import REFERRED, Approximated, ColumnFitter, Flags, presence_masks
from tapgate.contracts.expectations import Expectations, UndecidableError
from tapgate.contracts.records import RecordCheck, Verdict
from tapgate.core.bad_records import Violation
from tapgate.core.events import ChangeBatch
from tapgate.core.load import DELETED_AT, PRESENT
from tapgate.core.report import SAMPLES, Breach
from tapgate.formats.arrow_records import json_values
from tapgate.formats.batches import values_of
from tapgate.formats.tokens import Fields
from tapgate.schema import types as t
from tapgate.schema.arrow import TIMESTAMP, Mask, as_mask, has_value, only_where

_FEWEST_VERDICTS = 16
_MOST_VERDICTS = 8192  # held at once
_ROWS_FOR_A_VERDICT = 100  # so many are fitted by column in the time that one verdict takes


@dataclass(frozen=True)
class Checked:
    """What became of some consecutive records. Rows are numbered by their place in the batch."""

    columns: dict[str, pa.Array]  # of the rows that load as they are
    rows: np.ndarray
    breaches: Counter[Breach]  # the rules that those break, and that the contract only counts
    verdicts: list[tuple[int, Verdict]]  # of the other rows
    doubtful_cells: int
    approximated: Counter[str] = field(default_factory=Counter)  # of the rows that load as they are, by field


def check(batch: ChangeBatch, records: RecordCheck) -> Iterator[Checked]:
    """Fit the batch by column, and give a verdict on each record that is bad or that grows the table, in order.

    Growth never makes a clean cell doubtful. But it may clear many doubts, and then the rest is fitted again.
    """
    if records.merges and not records.shape.table.loaded:
        records.shape.keep_digits_of_keys(lambda key: key in batch.columns and has_cut_time(batch.columns[key]))
    try:
        expected, has_record_rules = Expectations.of_record(records.shape.rules), False
    except UndecidableError:
        expected, has_record_rules = Expectations(), True
    # Users' validators and rules across fields need whole records. What they find is one more mask.
    screened: dict[int, list[Violation]] = {}
    is_screened = np.zeros(batch.count, bool)
    if records.validators or has_record_rules:
        for row, values in enumerate(values_of(batch)):
            if (found := records.screen(values, has_record_rules)) is not None:
                screened[row], is_screened[row] = found, True

    start, patience = 0, _FEWEST_VERDICTS
    while start < batch.count:
        rest, fitter, before = batch.slice(start, batch.count), ColumnFitter(records), records.knowledge
        columns, flags = _fit(rest, records, fitter, expected)
        is_referred = flags.pop(REFERRED, np.zeros(rest.count, bool)) | is_screened[start:]
        for rows in flags.values():  # a sample of a breach has its record's key
            is_referred[np.flatnonzero(rows)[:SAMPLES]] = True
        referred = np.flatnonzero(is_referred)

        verdicts, done = [], rest.count
        for row, values in zip(referred.tolist(), values_of(rest.take(referred[:_MOST_VERDICTS])), strict=False):
            verdicts.append((start + row, records.judge(values, validated=screened.get(start + row, []))))
            if verdicts[-1][1].action == "raised":
                yield Checked({}, referred[:0], Counter(), verdicts, 0)
                return
            is_worth_fitting = (len(referred) - len(verdicts) - patience) * _ROWS_FOR_A_VERDICT > rest.count - row
            has_learnt = len(verdicts) >= patience and is_worth_fitting and records.knowledge != before
            if has_learnt or len(verdicts) == _MOST_VERDICTS:
                done = row + 1
                break

        is_loaded = ~is_referred & (np.arange(rest.count) < done)
        if is_loaded.any():
            records.shape.note_rows()
            columns |= _presence(rest, columns, records)
        if not is_loaded.all():
            columns = {name: column.filter(is_loaded) for name, column in columns.items()}
        counts = {flag: int((rows & is_loaded).sum()) for flag, rows in flags.items()}
        breaches = Counter({flag: count for flag, count in counts.items() if isinstance(flag, Breach)})
        approximated = Counter({flag.field: count for flag, count in counts.items() if isinstance(flag, Approximated)})
        loaded = start + np.flatnonzero(is_loaded)
        yield Checked(columns, loaded, +breaches, verdicts, fitter.doubtful_cells, +approximated)
        start, patience = start + done, 2 * patience


def _fit(
    batch: ChangeBatch, records: RecordCheck, fitter: ColumnFitter, expected: Expectations
) -> tuple[dict[str, pa.Array], Flags]:
    shape, everywhere = records.shape, np.ones(batch.count, bool)
    row_limit = records.row_limit(shape.table.row)
    if not records.table_allowed or (row_limit and shape.table.unnesting):
        return {}, Flags({REFERRED: everywhere})

    deleted_at = _delete_times(batch, records)
    is_delete = has_value(deleted_at)
    row, given = shape.writable(shape.table.row), _fields_to_store(batch, is_delete, records)
    columns, flags = fitter.fit_fields(row, given, batch.count, expected, 1, is_delete)
    fields = row.base_fields()
    for key in shape.keys:
        has_column = key in fields and fields[key].name in columns
        flags.add(REFERRED, ~has_value(columns[fields[key].name]) if has_column else everywhere)
    if row_limit and columns:
        flags.add(REFERRED, row_limit.may_be_passed(columns, batch.count))
    if is_delete.any():
        columns[DELETED_AT] = deleted_at
    return columns, flags


def deletes_in(batch: ChangeBatch) -> Mask:
    if DELETED_AT not in batch.columns:
        return np.zeros(batch.count, bool)
    times, misfits = read_metadata(batch.columns[DELETED_AT], t.Timestamp())
    return has_value(times) | misfits


def _delete_times(batch: ChangeBatch, records: RecordCheck) -> pa.Array:
    column = batch.columns.get(DELETED_AT)
    if column is None or (DELETED_AT,) in records.shape.plan.deselected:
        return pa.nulls(batch.count, TIMESTAMP)
    times, misfits = read_metadata(column, t.Timestamp())
    if not misfits.any():
        return times
    now = records.delete_time(json_values(column.take([int(misfits.argmax())]))[0])
    return pc.if_else(pa.array(misfits), pa.scalar(now, TIMESTAMP), times)


def _fields_to_store(batch: ChangeBatch, is_delete: Mask, records: RecordCheck) -> Fields:
    """Leave out the mark of a delete, and all but the key of a hard one."""
    columns = {name: column for name, column in batch.columns.items() if name != DELETED_AT}
    present = {name: mask for name, mask in batch.present.items() if name != DELETED_AT}
    if records.removes_deleted_rows and is_delete.any():
        others = pa.array(np.arange(batch.count), mask=is_delete)
        for name in columns.keys() - set(records.shape.keys):
            columns[name] = columns[name].take(others)
            present[name] = pa.array(~is_delete & (as_mask(present[name]) if name in present else True))
    return Fields(columns, present)


def _presence(batch: ChangeBatch, columns: dict[str, pa.Array], records: RecordCheck) -> dict[str, pa.Array]:
    """Give `PRESENT` for the partial rows, by the table as it has grown: a null sets a new column too."""
    shape = records.shape
    is_delete = has_value(columns[DELETED_AT]) if DELETED_AT in columns else np.zeros(batch.count, bool)
    is_partial = is_delete | shape.plan.keeps_missing
    if not (records.merges and is_partial.any()):
        return {}
    given = _fields_to_store(batch, is_delete, records)
    names = given.columns.keys() & shape.writable(shape.table.row).base_fields().keys()
    settable = {
        name: as_mask(given.present[name]) if name in given.present else True
        for name in names
        if (name,) not in shape.plan.deselected
    }
    return {PRESENT: only_where(is_partial, presence_masks(shape.table.row, settable, batch.count))}
