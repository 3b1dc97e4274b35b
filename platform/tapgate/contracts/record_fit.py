"""Fitting a record into a row type, noting whatever does not simply go in."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from tapgate.core.bad_records import ValuePath
from tapgate.schema import types as t
from tapgate.schema.scalars import MISFIT, is_rounded, reader_for, variant_for
from tapgate.schema.values import dump_json

EXACT_IN_A_DOUBLE = 2**53


class Found(Enum):
    UNKNOWN = auto()  # a value in a field that has no column
    UNKNOWN_NULL = auto()
    MISFIT = auto()  # and no variant took it
    IN_VARIANT = auto()
    ROUNDED = auto()
    TOO_WIDE = auto()
    BIG_INTEGER = auto()  # its column can no longer become double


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
        case t.Double():
            return _noting(read, Found.ROUNDED, is_rounded, type_)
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
                if variant := variants.get((source, variant_for(item))):
                    row[variant[0]] = variant[1](item, (), [])
                found.append(Finding(Found.IN_VARIANT if variant else Found.MISFIT, (*path, source), item, column))
        return row

    return fit
