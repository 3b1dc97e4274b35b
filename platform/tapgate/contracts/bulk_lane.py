"""The fast path for records that come as columns: it proves whole columns clean, and else value by value."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tapgate.contracts.expectations import Expectations, UndecidableError
from tapgate.contracts.fast_columns import Finished, Judge, NumberColumn, TemporalColumn
from tapgate.contracts.fast_nesting import ColumnChooser
from tapgate.contracts.gate import Gate
from tapgate.contracts.keywords import BOUNDS
from tapgate.core.load import PRESENT
from tapgate.formats.arrow_records import json_values
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_type
from tapgate.schema.scalars import MISFIT, fraction_digits
from tapgate.schema.values import dump_json

Column: TypeAlias = pa.Array | Sequence[Any]  # the second holds JSON values

_ARROW_KINDS = {
    t.Integer: (types.is_integer,),
    t.Double: (types.is_float64, types.is_float32),
    t.Numeric: (types.is_decimal, types.is_integer),
    t.Boolean: (types.is_boolean,),
    t.Text: (types.is_string, types.is_large_string),
    t.Date: (types.is_date32,),
    t.Time: (types.is_time,),
    t.Timestamp: (types.is_timestamp,),
}


class ProvedColumns(NamedTuple):
    columns: dict[str, pa.Array]  # by column name, with a value for every row
    doubtful: set[int]  # the rows that must take the plain path instead


def prove(gate: Gate, given: Mapping[str, Column], count: int) -> ProvedColumns:
    try:
        return _prove(gate, given, count)
    except UndecidableError:
        return ProvedColumns({}, set(range(count)))


def _prove(gate: Gate, given: Mapping[str, Column], count: int) -> ProvedColumns:
    shape = gate.shape
    row = shape.writable(shape.table.row)
    fields, keys = row.base_fields(), set(shape.keys)
    given = {name: values for name, values in given.items() if (name,) not in shape.plan.deselected}
    expected = Expectations.of_record(shape.rules).for_column(row)
    expected.limits()
    is_partial = gate.merges and shape.plan.keeps_missing and not shape.table.row.base_fields().keys() <= given.keys()
    if (
        gate.validators
        or gate.cast_keys
        or not (gate.table_allowed and fields.keys() & given.keys())
        or not (keys <= fields.keys() and keys | expected.required() <= given.keys())
        or any(isinstance(fields[key].type, t.Double) for key in keys)  # a double key must be exact
        or (shape.table.unnesting and gate.row_limit(shape.table.row))
        or (is_partial and not given.keys() <= fields.keys())  # its null must be set, should the field get a column
    ):
        raise UndecidableError
    chooser, proved = ColumnChooser(gate), ProvedColumns({}, set())
    for name, values in given.items():
        of_field = expected.of_field(name)
        takes_null = of_field.accept(None) and name not in keys
        field = fields.get(name)
        if field and not any(path[0] == name for path in shape.plan.deselected):
            judge = chooser.judge(field.type, of_field, takes_null, level=2)
            proved.columns[field.name] = _column(values, field.type, of_field, judge, gate, proved.doubtful)
        elif not takes_null:
            raise UndecidableError
        else:
            proved.doubtful.update(_rows_with_a_value(values))
    if limit := gate.row_limit(shape.table.row):
        proved.doubtful.update(limit.doubtful(pa.record_batch(proved.columns)))
    if is_partial:
        proved.columns[PRESENT] = pa.repeat("".join("01"[f.source in given] for f in shape.table.row.fields), count)
    return proved


def _rows_with_a_value(values: Column) -> list[int]:
    if isinstance(values, pa.Array):
        return list(pc.indices_nonzero(values.is_valid()).to_pylist())
    return [row for row, value in enumerate(values) if value is not None]


def _column(
    values: Column, type_: t.Type, expected: Expectations, judge: Judge, gate: Gate, doubtful: set[int]
) -> pa.Array:
    takes_nul = gate.shape.ground.capabilities.nul
    if isinstance(values, pa.Array):
        with suppress(UndecidableError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            whole = _whole(values, type_, expected.for_column(type_), judge, takes_nul)
            if whole.null_count and not judge.nullable:
                doubtful.update(pc.indices_nonzero(whole.is_null()).to_pylist())
            return whole
        with suppress(UndecidableError):
            read, misfits = _from_text(values, type_, expected.for_column(type_), judge, gate.shape.plan.settings.cast)
            doubtful.update(misfits, () if judge.nullable else pc.indices_nonzero(values.is_null()).to_pylist())
            return read
    verdicts: dict[str, Any] = {}
    stored = []
    for row, text in enumerate(map(dump_json, json_values(values) if isinstance(values, pa.Array) else values)):
        if text not in verdicts:
            verdicts[text] = judge.raw(text) if takes_nul or "\\u0000" not in text else MISFIT
        if (verdict := verdicts[text]) is MISFIT:
            doubtful.add(row)
        stored.append(None if verdict is MISFIT else verdict)
    return pa.array(stored, arrow_type(type_))


def _from_text(values: pa.Array, type_: t.Type, expected: Expectations, judge: Judge, cast: bool) -> Finished:
    """Numbers and times that come as they were spelt, as from CSV, are read as the fast lane reads them."""
    is_text = types.is_string(values.type)
    if isinstance(type_, t.Timestamp | t.Date) and is_text and not expected.limits():
        return TemporalColumn(type_, judge).finish(values)
    if not isinstance(type_, t.Double | t.Numeric):
        raise UndecidableError
    if isinstance(values.type, pa.JsonType):
        spelt = values.storage.cast(pa.string())
    elif types.is_integer(values.type):
        spelt = values.cast(pa.string())
    elif is_text and not pc.match_substring_regex(values, "[^-.0-9]").true_count:
        spelt = pc.binary_join_element_wise('"', values, '"', "")
    else:
        raise UndecidableError
    if pc.match_substring_regex(spelt, "^(?:~|-0)$").true_count:  # to that lane, a missing field; to a line, 0
        raise UndecidableError
    return NumberColumn(type_, judge, expected, cast).finish(spelt.fill_null("null"))


def _whole(values: pa.Array, type_: t.Type, expected: Expectations, judge: Judge, takes_nul: bool) -> pa.Array:
    """Where the rules only bound a value or its length, a column is clean if its two extremes are."""
    if values.null_count == len(values):
        return pa.nulls(len(values), arrow_type(type_))
    if not any(is_kind(values.type) for is_kind in _ARROW_KINDS.get(type(type_), ())):
        raise UndecidableError
    measure = values
    if isinstance(type_, t.Text):
        is_bounded = expected.limits("minLength", "maxLength") or type_.width
        measure = pc.utf8_length(values) if is_bounded else pc.binary_length(values)
        if not takes_nul and pc.any(pc.match_substring(values, "\0")).as_py():
            raise UndecidableError
    elif isinstance(type_, t.Integer | t.Double | t.Numeric):
        limits = expected.limits(*BOUNDS, *["multipleOf"] * types.is_decimal(values.type))
        steps = [step for keyword, step in limits if keyword == "multipleOf"]
        if any(step != Decimal(f"1e-{max(fraction_digits(step), values.type.scale)}") for step in steps):
            raise UndecidableError
        if limits and isinstance(type_, t.Double) and pc.any(pc.is_nan(values)).as_py():
            raise UndecidableError
    else:
        expected.limits()
    ends = pc.min_max(measure).values()
    extremes = pa.array(ends, values.type) if measure is values else values.take([measure.index(end) for end in ends])
    if any(judge(value) is MISFIT for value in json_values(extremes)):
        raise UndecidableError
    return values.cast(arrow_type(type_))
