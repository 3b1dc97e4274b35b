"""Structs and lists on the fast path, and the choice of a column for each field."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from tapgate.contracts.expectations import Expectations, UndecidableError
from tapgate.contracts.fast_columns import (
    Column,
    Finished,
    Finisher,
    Judge,
    JudgedColumn,
    Leaf,
    NativeColumn,
    NullColumn,
    NumberColumn,
    Packed,
    TemporalColumn,
    integer_annotation,
    text_annotation,
)
from tapgate.contracts.fitting import EXACT_IN_A_DOUBLE, fitter_for
from tapgate.contracts.gate import Gate
from tapgate.core.load import DELETED_AT
from tapgate.schema import types as t
from tapgate.schema.values import is_unicode

_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')


def can_match(name: str) -> bool:
    """msgspec cannot match a name that JSON spells with an escape."""
    return is_unicode(name) and not _NEEDS_ESCAPE.search(name)


class StructColumn(Column):
    def __init__(
        self,
        columns: dict[str, tuple[str, Column]],
        others: dict[str, Any],
        required: Collection[str],
        nullable: bool,
        is_nested: bool,
    ) -> None:
        """`columns` gives each source field its name and column; `others` the annotation of those not stored."""
        fields = [(source, column.annotation, column.missing) for source, (_, column) in columns.items()]
        fields += [(source, annotation, None) for source, annotation in others.items()]
        parsed = msgspec.defstruct(
            "Fields",
            [
                (f"f{index}", annotation) if source in required else (f"f{index}", annotation, missing)
                for index, (source, annotation, missing) in enumerate(fields)
            ],
            rename={f"f{index}": source for index, (source, _, _) in enumerate(fields)},
            kw_only=True,
            forbid_unknown_fields=True,
            gc=False,
        )
        self.annotation = parsed | None if nullable else parsed
        self.names = [name for name, _ in columns.values()]
        self._columns = [column for _, column in columns.values()]
        self._blank = tuple(missing for _, _, missing in fields)
        self._has_gaps = is_nested  # even where null is not allowed: it may be missing, or inside a null
        self.leaves = [leaf for column in self._columns for leaf in column.leaves] + [Leaf(pa.bool_())] * is_nested

    def pack(self, values: Sequence[Any], packed: Packed) -> None:
        blank = self._blank
        rows = [blank if each is None else astuple(each) for each in values] if self._has_gaps else map(astuple, values)
        by_field = zip(*rows, strict=True) if values else [()] * len(self._columns)
        for column, field in zip(self._columns, by_field, strict=False):
            column.pack(field, packed)
        if self._has_gaps:
            packed.append([each is None for each in values])

    def finisher(self) -> Finisher:
        return partial(self._finish_fields, [column.finisher() for column in self._columns])

    def _finish_fields(self, finishers: list[Finisher], leaves: Iterator[pa.Array]) -> Finished:
        finished = [finish(leaves) for finish in finishers]
        mask = _if_any(next(leaves)) if self._has_gaps else None
        struct = pa.StructArray.from_arrays([array for array, _ in finished], self.names, mask=mask)
        return struct, set().union(*(doubtful for _, doubtful in finished))


class ListColumn(Column):
    def __init__(self, item: Column, limits: list[tuple[str, int]], nullable: bool) -> None:
        shortest = max((limit for keyword, limit in limits if keyword == "minItems"), default=None)
        longest = min((limit for keyword, limit in limits if keyword == "maxItems"), default=None)
        items: Any = list[item.annotation]  # type: ignore[name-defined]
        annotation: Any = Annotated[items, msgspec.Meta(min_length=shortest, max_length=longest)]
        self.annotation = annotation | None if nullable else annotation
        self.leaves = [Leaf(pa.int32()), *item.leaves]
        self._item = item

    def pack(self, values: Sequence[Any], packed: Packed) -> None:
        packed.append([None if each is None else len(each) for each in values])
        self._item.pack(list(chain.from_iterable(filter(None, values))), packed)

    def finisher(self) -> Finisher:
        return partial(self._finish_items, self._item.finisher())

    def _finish_items(self, finish: Finisher, leaves: Iterator[pa.Array]) -> Finished:
        lengths = next(leaves)
        items, doubtful = finish(leaves)
        offsets = pc.cumulative_sum(pa.concat_arrays([pa.array([0], pa.int32()), lengths.fill_null(0)]))
        lists = pa.ListArray.from_arrays(offsets, items, mask=_if_any(lengths.is_null()))
        return lists, set(pc.list_parent_indices(lists).take(list(doubtful)).to_pylist()) if doubtful else set()


def _if_any(mask: pa.Array) -> pa.Array | None:
    return mask if mask.true_count else None


class ColumnChooser:
    """Picks the fastest column that can prove a field clean under the gate's present table and rules."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._shape = gate.shape
        self._null_fields = gate.null_fields
        self._cast = gate.shape.plan.settings.cast
        self._null_items = gate.shape.ground.capabilities.null_items

    def record(self, complete: bool) -> StructColumn:
        """`complete` leaves records that lack a field of their SCHEMA to the plain path."""
        shape = self._shape
        row, required = shape.writable(shape.table.row), set(shape.keys)
        if any(isinstance(field.type, t.Double) for source, field in row.base_fields().items() if source in required):
            raise UndecidableError  # a double key must be exact
        if complete:
            sent = (shape.declared or row).base_fields()
            row = t.Struct(tuple(field for field in row.fields if field.source in sent or field.source in required))
            required |= row.base_fields().keys()
        expected = Expectations.of_record(shape.rules).for_column(row)
        if complete:  # a null must be set, should an earlier record turn out to give its field a column
            self._null_fields = frozenset(path for path in self._null_fields if len(path) > 1)
        return self._struct(row, expected, required, nullable=False, level=1)

    def _struct(
        self, struct: t.Struct, expected: Expectations, required: set[str], nullable: bool, level: int
    ) -> StructColumn:
        expected.limits()
        path = expected.path
        required = required | expected.required()
        excluded = {each[-1] for each in self._shape.plan.deselected if each[:-1] == path}
        columns = {}
        for source, field in struct.base_fields().items():
            if source not in excluded and can_match(source):
                of_field = expected.of_field(source)
                takes_null = of_field.accept(None) and (bool(path) or source not in self._shape.keys)
                columns[source] = (field.name, self._column(field.type, of_field, takes_null, level + 1))

        unstored = expected.declared_names() | {each[-1] for each in self._null_fields if each[:-1] == path}
        unstored -= struct.base_fields().keys() | (set() if path else self._shape.table.row.base_fields().keys())
        nulls = {name for name in unstored | (set() if path else {DELETED_AT}) if expected.of_field(name).accept(None)}
        nulls -= set() if path else set(self._shape.keys)
        others = dict.fromkeys(sorted(nulls)) | dict.fromkeys(sorted(excluded), msgspec.Raw)
        others = {name: annotation for name, annotation in others.items() if can_match(name)}
        if not columns or not required <= columns.keys() | others.keys():
            raise UndecidableError
        return StructColumn(columns, others, required, nullable, is_nested=level > 1)

    def judge(self, type_: t.Type, expected: Expectations, nullable: bool, level: int) -> Judge:
        fit = fitter_for(type_, self._cast, use_variants=False, null_items=self._null_items)
        levels = self._gate.limits.depth - level + 1
        return Judge(fit, expected, nullable, self._is_provisional(expected.path), levels)

    def _is_provisional(self, path: t.FieldPath) -> bool:
        return any(each[: len(path)] == path for each in self._shape.provisional)

    def _column(self, type_: t.Type, expected: Expectations, nullable: bool, level: int) -> Column:
        path = expected.path
        judge = self.judge(type_, expected, nullable, level)
        with suppress(UndecidableError):
            flat = expected.for_column(type_)
            match type_:
                case t.Struct() | t.List() if level > self._gate.limits.depth:
                    pass
                case t.Struct():
                    return self._struct(type_, flat, set(), nullable, level)
                case t.List():
                    item = self._column(type_.item, flat.of_items(), self._null_items, level + 1)
                    return ListColumn(item, flat.limits("minItems", "maxItems"), nullable)
                case t.Integer():
                    magnitude = EXACT_IN_A_DOUBLE if self._is_provisional(path) else -t.INT64_MIN
                    return NativeColumn(type_, integer_annotation(flat, magnitude), judge)
                case t.Text() if not type_.takes_numbers:
                    return NativeColumn(type_, text_annotation(flat, type_.width), judge)
                case t.Boolean() if not flat.limits():
                    return NativeColumn(type_, bool, judge)
                case t.Double() | t.Numeric():
                    return NumberColumn(type_, judge, flat, self._cast)
                case t.Timestamp() | t.Date() | t.Time() if not flat.limits():
                    return TemporalColumn(type_, judge)
        if any(len(each) > len(path) and each[: len(path)] == path for each in self._shape.plan.deselected):
            if not nullable:
                raise UndecidableError
            return NullColumn(type_)  # only the plain path drops fields inside such a value
        return JudgedColumn(type_, judge)
