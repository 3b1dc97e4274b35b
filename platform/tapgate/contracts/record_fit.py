"""Fitting a record into a row type, noting whatever does not simply go in."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from tapgate.core.bad_records import ValuePath
from tapgate.schema import types as t
from tapgate.schema.scalars import MISFIT, is_cut, is_printed_double, is_rounded, nearest, reader_for, variant_for
from tapgate.schema.values import dump_json
from tapgate.schema.widening import EXACT_IN_A_DOUBLE


class Found(Enum):
    UNKNOWN = auto()  # a value in a field that has no column
    UNKNOWN_NULL = auto()
    MISFIT = auto()  # and no variant took it
    IN_VARIANT = auto()
    ROUNDED = auto()  # its column has the nearest number, and no variant has the exact one
    EXACT_IN_VARIANT = auto()  # likewise, but a variant has
    CUT = auto()  # a time, to microseconds
    TOO_WIDE = auto()
    BIG_INTEGER = auto()  # its column can no longer become double


APPROXIMATE = (Found.ROUNDED, Found.EXACT_IN_VARIANT, Found.CUT)


class Finding(NamedTuple):
    what: Found
    path: ValuePath
    value: Any
    column: t.Type | None = None

    @property
    def field_path(self) -> t.FieldPath:
        return tuple(step for step in self.path if isinstance(step, str))


# Gives what Arrow stores for a value that is not null, or MISFIT.
Fitter = Callable[[Any, ValuePath, list[Finding]], Any]


def fitter_for(type_: t.Type, cast: bool, use_variants: bool, null_items: bool = True) -> Fitter:
    """Without `null_items`, a list that holds a null is a misfit."""
    fit = _fitter(type_, cast, use_variants, null_items)
    if not cast or isinstance(type_, t.Text | t.Json):
        return fit
    return lambda value, path, found: None if value == "" else fit(value, path, found)


def _fitter(type_: t.Type, cast: bool, use_variants: bool, null_items: bool) -> Fitter:
    if isinstance(type_, t.Struct):
        return _struct_fitter(type_, cast, lambda _: use_variants, null_items)
    if isinstance(type_, t.List):
        return _list_fitter(fitter_for(type_.item, cast, use_variants, null_items), null_items)
    if isinstance(type_, t.Json):
        return lambda value, path, found: dump_json(value)

    read = reader_for(type_, cast)
    match type_:
        case t.Integer():
            return _noting(read, Found.BIG_INTEGER, lambda _, stored: abs(stored) > EXACT_IN_A_DOUBLE, type_)
        case t.Double() | t.Numeric():
            return _number_fitter(type_, cast, use_variants)
        case t.Timestamp() | t.Time():
            return _noting(read, Found.CUT, lambda value, _: is_cut(value), type_)
        case t.Text(width=int(width)):
            return _noting(read, Found.TOO_WIDE, lambda _, stored: len(stored) > width, type_)
    return lambda value, path, found: read(value)


def _noting(read: Callable[[Any], Any], what: Found, applies: Callable[[Any, Any], bool], column: t.Type) -> Fitter:
    def fit(value: Any, path: ValuePath, found: list[Finding]) -> Any:
        stored = read(value)
        if stored is not MISFIT and applies(value, stored):
            found.append(Finding(what, path, stored, column))
        return stored

    return fit


def _number_fitter(column: t.Double | t.Numeric, cast: bool, use_variants: bool) -> Fitter:
    read = reader_for(column, cast)

    def loses_digits(value: Any, double: float) -> bool:
        if use_variants and column == t.Double(was_integer=True) and not double.is_integer():
            return True
        # Without variants it would cost the record, which a double printed to 17 digits should not.
        return is_rounded(value, double) and (use_variants or not is_printed_double(value, double))

    def fit(value: Any, path: ValuePath, found: list[Finding]) -> Any:
        stored = read(value)
        if stored is not MISFIT and not (type(stored) is float and loses_digits(value, stored)):
            return stored
        found.append(Finding(Found.ROUNDED, path, value, column))
        return nearest(column, cast, value) if stored is MISFIT else stored

    return fit


def _list_fitter(fit_item: Fitter, null_items: bool) -> Fitter:
    def fit(value: Any, path: ValuePath, found: list[Finding]) -> Any:
        if type(value) is not list:
            return MISFIT
        items = [None if item is None else fit_item(item, (*path, index), found) for index, item in enumerate(value)]
        return MISFIT if any(item is MISFIT or (item is None and not null_items) for item in items) else items

    return fit


def row_fitter(row: t.Struct, cast: bool, use_variants: bool, null_items: bool = True) -> Fitter:
    """No contract applies to the `_sdc_` fields that taps add."""
    return _struct_fitter(row, cast, lambda source: use_variants or source.startswith("_sdc_"), null_items)


def _struct_fitter(struct: t.Struct, cast: bool, uses_variants: Callable[[str], bool], null_items: bool) -> Fitter:
    slots = {
        source: (field.name, fitter_for(field.type, cast, uses_variants(source), null_items), field.type)
        for source, field in struct.base_fields().items()
    }
    variants = {
        (field.source, field.variant): (field.name, _fitter(field.type, True, False, null_items))
        for field in struct.fields
        if field.variant and uses_variants(field.source)
    }

    def fit(value: Any, path: ValuePath, found: list[Finding]) -> Any:
        if type(value) is not dict:
            return MISFIT
        row: dict[str, Any] = {}
        for source, item in value.items():
            slot = slots.get(source)
            if slot is None:
                found.append(Finding(Found.UNKNOWN_NULL if item is None else Found.UNKNOWN, (*path, source), item))
                continue
            name, fit_field, column = slot
            before = len(found)
            row[name] = stored = None if item is None else fit_field(item, (*path, source), found)
            if stored is MISFIT:
                row[name] = None
                del found[before:]  # a misfit goes whole, so what was found inside it is moot
                with_variant, without = Found.IN_VARIANT, Found.MISFIT
            elif len(found) > before and _drop_own_roundings(found, before, len(path) + 1):
                with_variant, without = Found.EXACT_IN_VARIANT, Found.ROUNDED
            else:
                continue
            if variant := variants.get((source, variant_for(item))):
                row[variant[0]] = variant[1](item, (), [])
            found.append(Finding(with_variant if variant else without, (*path, source), item, column))
        return row

    return fit


def _drop_own_roundings(found: list[Finding], start: int, depth: int) -> bool:
    """Take out those of a field's value or its items, as a list goes to its variant whole. Tell if there were any."""
    count = len(found)
    found[start:] = [
        finding
        for finding in found[start:]
        if finding.what is not Found.ROUNDED or any(isinstance(step, str) for step in finding.path[depth:])
    ]
    return len(found) < count
