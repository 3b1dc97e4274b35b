"""The row type that holds every record of a sample without loss."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.jsonschema.to_row import MAX_NESTING, TypeChoices
from tapgate.schema.scalars import MISFIT, exact, fraction_digits, is_double, read_timestamp, reader_for
from tapgate.schema.values import Number, is_unicode

_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?!.*\.\d{6}0*[1-9]).*", re.ASCII)  # a column cuts nanoseconds


def sampled_row(
    records: Sequence[dict[str, Any]], declared: t.Struct, choices: TypeChoices, warn: Callable[[str], None]
) -> t.Struct:
    """Return `declared`, and at any depth the fields that only the records have."""
    return _Sampler(choices, warn).struct(records, declared, (), 0)


class _Sampler:
    def __init__(self, choices: TypeChoices, warn: Callable[[str], None]) -> None:
        self._choices = choices
        self._warn = warn

    def struct(self, objects: Sequence[dict[str, Any]], known: t.Struct, path: t.FieldPath, depth: int) -> t.Struct:
        seen: dict[str, list[Any]] = {}
        for sampled in objects:
            for name, value in sampled.items():
                if (*path, name) not in self._choices.excluded and is_unicode(name):
                    seen.setdefault(name, []).extend([] if value is None else [value])
        fields = known.base_fields()
        for name, values in seen.items():
            at = (*path, name)
            if field := fields.get(name):
                type_ = self._extended(field.type, values, at, depth + 1)
                fields[name] = t.Field(name, type_, description=field.description)
            elif chosen := self._choices.chosen.get(".".join(at)):
                fields[name] = t.Field(name, chosen)
            elif values:
                fields[name] = t.Field(name, self._type(values, at, depth + 1))
            else:
                self._warn(f"{'.'.join(at)} is left out, as it is null throughout the sample. Add it with its type")
        return t.Struct(tuple(fields.values()))

    def _extended(self, type_: t.Type, values: list[Any], path: t.FieldPath, depth: int) -> t.Type:
        if isinstance(type_, t.List):
            return t.List(self._extended(type_.item, _items(values), path, depth + 1))
        if isinstance(type_, t.Struct):
            return self.struct([value for value in values if type(value) is dict], type_, path, depth)
        return type_

    def _type(self, values: list[Any], path: t.FieldPath, depth: int) -> t.Type:
        kinds = set(map(type, values))
        nests = depth <= MAX_NESTING and not self._choices.is_key(path)
        if not kinds or depth > MAX_NESTING:
            return t.Json()
        if kinds == {dict} and nests and any(item is not None for value in values for item in value.values()):
            struct = self.struct(values, t.Struct(), path, depth)
            return struct if struct.fields else t.Json()
        if kinds == {list} and nests:
            item = self._type(_items(values), path, depth + 1)
            return item if isinstance(item, t.Json) else t.List(item)
        if kinds == {bool}:
            return t.Boolean()
        if kinds == {str}:
            return _text(values)
        if kinds <= {int, Number}:
            return _number(values, self._choices.decimal_numbers or self._choices.is_key(path))
        type_ = t.Text(takes_numbers=True) if kinds <= {str, int, Number} else t.Json()
        if len(kinds) > 1:
            self._warn(f"{'.'.join(path)} is {t.describe(type_)}, as the sample has values of several types in it")
        return type_


def _items(values: list[Any]) -> list[Any]:
    return [item for value in values if type(value) is list for item in value if item is not None]


def _text(values: list[str]) -> t.Type:
    for spelling, type_ in ((_DATE, t.Date()), (_TIMESTAMP, t.Timestamp())):
        if all(spelling.fullmatch(value) and read_timestamp(value) is not MISFIT for value in values):
            return type_
    return t.Text()


def _number(values: list[int | Number], as_decimal: bool) -> t.Type:
    candidates: list[t.Type] = []
    if all(type(value) is int for value in values):
        candidates = [t.Integer(), t.Numeric(t.MAX_PRECISION, 0)]
    elif not as_decimal and all(is_double(n) and not (type(n) is int and n != float(n)) for n in values):
        return t.Double()
    elif all(exact(value).is_finite() for value in values):
        scale = max(t.DEFAULT_SCALE, *(fraction_digits(exact(value)) for value in values))
        candidates = [t.Numeric(t.MAX_PRECISION, min(scale, t.MAX_PRECISION))]
    fitting = (
        type_ for type_ in candidates if all(read is not MISFIT for read in map(reader_for(type_, False), values))
    )
    return next(fitting, t.Text(takes_numbers=True))
