"""Grow a table's row type. A field is never renamed or dropped; it may be added, or grow wider as `widening` says."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tapgate.schema import types as t
from tapgate.schema.jsonschema.to_row import MAX_NESTING, TypeChoices
from tapgate.schema.names import Naming
from tapgate.schema.scalars import MISFIT, exact, fraction_digits, is_double, read_timestamp, reader_for
from tapgate.schema.values import Number, is_unicode

RESERVED_NAMES = frozenset({"_sdc_extracted_at", "_sdc_deleted_at"})

# The source path of a field and its variant.
FieldId = tuple[t.FieldPath, str | None]


_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?!.*\.\d{6}0*[1-9]).*", re.ASCII)  # a column cuts nanoseconds


@dataclasses.dataclass(frozen=True)
class Growth:
    """How new fields are named, and how many a struct may have."""

    naming: Naming
    max_fields: int
    earlier_names: Mapping[FieldId, str] = dataclasses.field(default_factory=dict)  # of a table that is being rebuilt
    reserved: frozenset[str] = frozenset()  # column names that are not free


class ColumnChange(NamedTuple):
    column: str  # dotted
    before: t.Type | None
    after: t.Type | None

    def __str__(self) -> str:
        if self.after is None:
            return f"dropped {self.column}"
        if self.before is None:
            return f"added {self.column} {t.describe(self.after)}"
        return f"changed {self.column} from {t.describe(self.before)} to {t.describe(self.after)}"


def inner_struct(type_: t.Type) -> t.Struct | None:
    """Return the struct that a type is, or is a list of."""
    while isinstance(type_, t.List):
        type_ = type_.item
    return type_ if isinstance(type_, t.Struct) else None


def union(stored: t.Struct, offered: t.Struct, growth: Growth, path: t.FieldPath = ()) -> t.Struct:
    """Join by source name, through structs and lists. Fields past `max_fields` are left out."""
    offers = {(field.source, field.variant): field for field in offered.fields}
    fields = []
    for kept in stored.fields:
        if offer := offers.pop((kept.source, kept.variant), None):
            wider = _wider(kept.type, offer.type, growth, (*path, kept.source))
            kept = replace(kept, type=wider, description=offer.description or kept.description)
        fields.append(kept)
    added = list(offers.values())[: max(0, growth.max_fields - len(fields))]
    if not added:
        return t.Struct(tuple(fields))

    earlier = {(at[-1], variant): name for (at, variant), name in growth.earlier_names.items() if at[:-1] == path}
    taken = (
        {field.name for field in fields} | set(earlier.values()) | (set() if path else RESERVED_NAMES | growth.reserved)
    )
    unnamed = [field.source for field in added if field.variant is None and (field.source, None) not in earlier]
    names = {(source, None): name for source, name in growth.naming.assign(unnamed, taken).items()} | earlier
    taken.update(names.values())
    for offer in added:
        name = names.get((offer.source, offer.variant))
        if name is None:
            base = next(field for field in fields if field.source == offer.source)
            name = growth.naming.distinct(base.name, taken, f"__v_{offer.variant}")
            taken.add(name)
        fields.append(replace(offer, name=name, type=_named(offer.type, growth, (*path, offer.source))))
    return t.Struct(tuple(fields))


def _named(type_: t.Type, growth: Growth, path: t.FieldPath) -> t.Type:
    if isinstance(type_, t.List):
        return t.List(_named(type_.item, growth, path))
    return union(t.Struct(), type_, growth, path) if isinstance(type_, t.Struct) else type_


def _wider(stored: t.Type, offered: t.Type, growth: Growth, path: t.FieldPath) -> t.Type:
    match stored, offered:
        case t.Struct(), t.Struct():
            return union(stored, offered, growth, path)
        case t.List(), t.List():
            return t.List(_wider(stored.item, offered.item, growth, path))
        case t.Text(), t.Text():
            width = None if stored.width is None or offered.width is None else max(stored.width, offered.width)
            return t.Text(width, stored.takes_numbers or offered.takes_numbers)
        case t.Numeric(), t.Numeric():
            precision = max(stored.precision, offered.precision) if stored.scale == offered.scale else stored.precision
            return t.Numeric(precision, stored.scale, stored.takes_text or offered.takes_text)
    return stored


def with_type(row: t.Struct, path: t.FieldPath, type_: t.Type) -> t.Struct:
    """Return the row with the innermost type at `path` replaced."""

    def rebuilt(old: t.Type, rest: t.FieldPath) -> t.Type:
        if isinstance(old, t.List):
            return t.List(rebuilt(old.item, rest))
        return with_type(old, rest, type_) if rest and isinstance(old, t.Struct) else type_

    return t.Struct(
        tuple(
            replace(field, type=rebuilt(field.type, path[1:]))
            if (field.source, field.variant) == (path[0], None)
            else field
            for field in row.fields
        )
    )


def offer_at(row: t.Struct, path: t.FieldPath, fields: tuple[t.Field, ...]) -> t.Struct:
    """Return what to unite with `row` to add `fields` to its struct at `path`."""

    def shaped(like: t.Type) -> t.Type:
        if isinstance(like, t.List):
            return t.List(shaped(like.item))
        assert isinstance(like, t.Struct)
        return offer_at(like, path[1:], fields)

    return t.Struct((t.Field(path[0], shaped(row.base_fields()[path[0]].type)),) if path else fields)


def known_part(offered: t.Struct, stored: t.Struct) -> t.Struct:
    """Return the offered fields that `stored` has too, at every depth."""

    def cut(type_: t.Type, known: t.Struct) -> t.Type:
        if isinstance(type_, t.List):
            return t.List(cut(type_.item, known))
        if not isinstance(type_, t.Struct):
            return type_
        part = known_part(type_, known)
        return part if part.fields else known

    known = stored.base_fields()
    return t.Struct(
        tuple(
            replace(field, type=cut(field.type, inner)) if (inner := inner_struct(known[field.source].type)) else field
            for field in offered.fields
            if field.source in known
        )
    )


def pruned(row: t.Struct, keeps: Callable[[t.FieldPath, t.Field], bool], path: t.FieldPath = ()) -> t.Struct:
    """Return the row without the fields that `keeps` refuses, nor the structs that are then empty."""

    def inside(type_: t.Type, at: t.FieldPath) -> t.Type | None:
        if isinstance(type_, t.List):
            return t.List(item) if (item := inside(type_.item, at)) else None
        if isinstance(type_, t.Struct):
            return rest if (rest := pruned(type_, keeps, at)).fields else None
        return type_

    kept = (
        (field, inside(field.type, (*path, field.source)))
        for field in row.fields
        if keeps((*path, field.source), field)
    )
    return t.Struct(tuple(replace(field, type=type_) for field, type_ in kept if type_))


def walk(row: t.Struct, path: t.FieldPath = (), column: str = "") -> Iterator[tuple[t.FieldPath, str, t.Field]]:
    """Yield every field at every depth, with its source path and its dotted column name."""
    for field in row.fields:
        yield (*path, field.source), column + field.name, field
        if inner := inner_struct(field.type):
            yield from walk(inner, (*path, field.source), f"{column}{field.name}.")


def changes(before: t.Struct, after: t.Struct, column: str = "") -> Iterator[ColumnChange]:
    old = {field.name: field.type for field in before.fields}
    for field in after.fields:
        was = old.pop(field.name, None)
        if was and (old_inner := inner_struct(was)) and (new_inner := inner_struct(field.type)):
            yield from changes(old_inner, new_inner, f"{column}{field.name}.")
        elif was is None or t.describe(was) != t.describe(field.type):
            yield ColumnChange(column + field.name, was, field.type)
    yield from (ColumnChange(column + name, was, None) for name, was in old.items())


# The row type that holds every record of a sample without loss.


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
