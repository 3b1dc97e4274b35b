"""Avro's schema resolution for documents: decided once for two descriptions, then applied to each value."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.avro.scalars import EPOCH_DAY, Converter, Misfit, Note, converter, misfit
from tapgate.schema.avro.to_avro import avro_name, field_name, original_name
from tapgate.schema.description import (
    CONTENT,
    NO_DEFAULT,
    Array,
    Either,
    FieldShape,
    Leaf,
    Map,
    RecordShape,
    Shape,
    type_name,
)
from tapgate.schema.values import excerpt, is_unicode
from tapgate.schema.xsd.scalars import text_reader

_Plans = dict[str, list[tuple[str, Converter]]]  # for each name in a document, the fields that it fills


class Unresolvable(Exception):
    def __init__(self, path: t.FieldPath, cause: str) -> None:
        super().__init__(f"at `{'.'.join(path)}`, {cause}" if path else cause)


def _matching(source: RecordShape, wanted: FieldShape) -> FieldShape | None:
    """Find a member by name, or else by alias."""
    names = (wanted.name, *wanted.aliases)
    return next((it for name in names for it in source.members if name in (field_name(it.name), it.name)), None)


def _spellings(wanted: FieldShape) -> list[str]:
    return list(dict.fromkeys(it for name in (wanted.name, *wanted.aliases) for it in (name, original_name(name))))


def _first_spellings(plans: _Plans, rivals: dict[str, list[str]], value: dict[str, Any]) -> _Plans:
    """Keep a field's name where a document has both that and its alias."""
    for name, keys in rivals.items():
        for key in [spelling for spelling in keys if spelling in value][1:]:
            plans = plans | {key: [it for it in plans[key] if it[0] != name]}
            if not plans[key]:
                del plans[key]
    return plans


class Resolver:
    """Under a source of None each value is judged as it comes. Converters raise `Misfit` and add to `notes`."""

    def __init__(self, xml: bool, for_writing: bool, validates: bool = False) -> None:
        self.notes: list[Note] = []
        self._xml, self._for_writing, self._validates = xml, for_writing, validates
        self._records: dict[tuple[RecordShape | None, RecordShape], Converter] = {}

    def resolve(self, source: Shape | None, target: Shape, path: t.FieldPath = ()) -> Converter:
        if isinstance(source, Leaf) and isinstance(source.type, t.Json):
            source = None
        match source, target:
            case _, Either():
                return self._either(source, target, path)
            case _, Leaf(type=t.Json()):
                return leaf_converter(None, target, self.notes, self._for_writing)
            case None | Leaf(), Leaf():
                return self._leaf(source, target, path)
            case None | RecordShape(), RecordShape():
                return self._record(source, target, path)
            case None | Map(), Map():
                return self._map(self._item(source, target, path))
            case None | Array(), Array():
                convert = self._array(self._item(source, target, path))
                return _from_any_xml(target, convert) if self._xml and source is None else convert
            case Leaf() | RecordShape(), Array() if self._xml:
                return self._as_array(source, target, path)
        assert source is not None
        raise Unresolvable(path, f"{type_name(source)} cannot be read as {type_name(target)}")

    def _value(self, source: Shape | None, target: Shape, nullable: bool, path: t.FieldPath) -> Converter:
        """Build the converter of one value. `nullable` is the target's."""
        convert = self.resolve(source, target, path)
        if not nullable:
            return convert
        is_text = isinstance(target, Leaf) and isinstance(target.type, t.Text) and not target.symbols
        blank = "" if self._xml and source is None and isinstance(target, Leaf) and not is_text else None
        if self._for_writing and not isinstance(target, Either):
            branch = branch_name(target)
            return lambda value: None if value is None or value == blank else (branch, convert(value))
        return lambda value: None if value is None or value == blank else convert(value)

    def _leaf(self, source: Leaf | None, target: Leaf, path: t.FieldPath) -> Converter:
        if source is None and target.encoding == "unstated":
            raise Unresolvable(path, 'bytes need the documents\' schema, or "format": "base16" or "base64"')
        if source and (cause := obstacle(source, target)):
            raise Unresolvable(path, cause)
        convert = leaf_converter(source, target, self.notes, self._for_writing)
        return from_xml_text(target, convert, self.notes) if self._xml and source is None else convert

    def _either(self, source: Shape | None, target: Either, path: t.FieldPath) -> Converter:
        options: list[tuple[str, Converter]] = []
        for option in target.options:
            known = dict(self._records)
            try:
                options.append((branch_name(option), self.resolve(None if source == target else source, option, path)))
            except Unresolvable:
                self._records = known  # half-made records go with it
        if source and not options and not isinstance(source, Either):
            raise Unresolvable(path, f"{type_name(source)} cannot be read as {type_name(target)}")

        def convert(value: Any) -> Any:
            """Take the first branch that changes nothing, or else the first that fits."""
            mark, changed = len(self.notes), []
            for branch, convert_branch in options:
                with suppress(Misfit):
                    result = (branch, convert_branch(value)) if self._for_writing else convert_branch(value)
                    if len(self.notes) == mark:
                        return result
                    changed.append((result, self.notes[mark:]))
                del self.notes[mark:]
            if not changed:
                raise Misfit(f"{excerpt(value)} does not fit the type {type_name(target)}")
            result, notes = changed[0]
            self.notes.extend(notes)
            return result

        return convert

    def _item(self, source: Array | Map | None, target: Array | Map, path: t.FieldPath) -> Converter:
        if source and source.null_items and not target.null_items:
            raise Unresolvable(path, "items may be null, which the read schema does not allow")
        return self._value(source.item if source else None, target.item, target.null_items, path)

    def _array(self, item: Converter) -> Converter:
        def convert(value: Any) -> list[Any]:
            if type(value) is not list:
                raise Misfit(f"{excerpt(value)} is not an array")
            items: list[Any] = []
            try:
                items.extend(map(item, value))
            except Misfit as error:
                error.steps.insert(0, len(items))
                raise
            return items

        return convert

    def _map(self, item: Converter) -> Converter:
        def convert(value: Any) -> dict[str, Any]:
            if type(value) is not dict or not all(map(is_unicode, value)):
                raise Misfit(f"{excerpt(value)} is not an object with text for names")
            items = {}
            for key, entry in value.items():
                try:
                    items[key] = item(entry)
                except Misfit as error:
                    error.steps.insert(0, key)
                    raise
            return items

        return convert

    def _as_array(self, source: Leaf | RecordShape, target: Array, path: t.FieldPath) -> Converter:
        """Leave out an element that only wraps others, unless the read schema's items have its field."""
        wanted = target.item.members if isinstance(target.item, RecordShape) else []
        if (
            isinstance(source, RecordShape)
            and len(source.members) == 1
            and not any(_matching(source, it) for it in wanted)
        ):
            inner = source.members[0]
            items = self.resolve(inner.shape, target, (*path, inner.name))

            def unwrapped(value: dict[str, Any]) -> Any:
                try:
                    return [] if value.get(inner.name) is None else items(value[inner.name])
                except Misfit as error:
                    error.steps.insert(0, inner.name)
                    raise

            return unwrapped
        item = self._value(source, target.item, target.null_items, path)
        return lambda value: [] if value is None else [item(value)]

    def _record(self, source: RecordShape | None, target: RecordShape, path: t.FieldPath) -> Converter:
        if (source, target) in self._records:
            return self._records[source, target]
        notes, is_closed = self.notes, self._validates and source is not None and source.closed
        takes_text = self._xml and source is None
        plans: _Plans = {it.name: [] for it in source.members} if source else {}
        defaults: dict[str, Any] = {}
        size = len(target.members)
        rivals = {it.name: keys for it in target.members if not source and len(keys := _spellings(it)) > 1}

        def convert(value: Any) -> dict[str, Any]:
            if type(value) is not dict:
                if not takes_text or type(value) is not str:
                    raise Misfit(f"{excerpt(value)} is not an object")
                value = {CONTENT: value} if value.strip() else {}
            record = defaults.copy() if self._for_writing else deepcopy(defaults)
            mark, chosen = len(notes), _first_spellings(plans, rivals, value) if rivals else plans
            for key, item in value.items():
                if (plan := chosen.get(key)) is None:
                    if is_closed:
                        raise Misfit("the schema allows no such field", key)
                    notes.append(Note("left out", item))
                try:
                    for name, converter in plan or ():
                        record[name] = converter(item)
                except Misfit as error:
                    error.steps.insert(0, key)
                    raise
                if len(notes) > mark:
                    for note in notes[mark:]:
                        note.steps.insert(0, key)
                    mark = len(notes)
            if len(record) < size:
                missing = next(it.name for it in target.members if it.name not in record)
                raise Misfit("it is missing, and has no default", original_name(missing))
            return record

        self._records[source, target] = convert
        for wanted in target.members:
            below = (*path, wanted.name)
            given = _matching(source, wanted) if source else None
            if given or not source:
                converter = self._value(given.shape if given else None, wanted.shape, wanted.nullable, below)
                for key in [given.name] if given else _spellings(wanted):
                    plans.setdefault(key, []).append((wanted.name, converter))
            if source:
                self._check(given, wanted, below)
            if wanted.default is not NO_DEFAULT:
                defaults[wanted.name] = self._default(wanted, below)
            elif given and not given.required:
                defaults[wanted.name] = converter(given.default)
        return convert

    def _check(self, given: FieldShape | None, wanted: FieldShape, path: t.FieldPath) -> None:
        if given and given.nullable and not (wanted.nullable or (self._xml and isinstance(wanted.shape, Array))):
            raise Unresolvable(path, "a value may be null, which the read schema does not allow")
        if wanted.default is not NO_DEFAULT:
            return
        if given is None:
            raise Unresolvable(path, "the documents have no such field, and it has no default")
        if not given.required and given.default is NO_DEFAULT:
            raise Unresolvable(path, "the field may be absent, and has no default")

    def _default(self, wanted: FieldShape, path: t.FieldPath) -> Any:
        shape = wanted.shape
        # These need no converter, and one for a recursive record would ask for this default again.
        if wanted.default is None and wanted.nullable:
            return None
        if (wanted.default, type(shape)) in (([], Array), ({}, Map)):
            return (branch_name(shape), wanted.default) if wanted.nullable and self._for_writing else wanted.default
        try:
            # A default is a typed value, whatever the documents are.
            return Resolver(False, self._for_writing)._value(shape, shape, wanted.nullable, path)(wanted.default)
        except Misfit as error:
            raise Unresolvable(path, f"the default is wrong: {error.cause}") from None


def _from_any_xml(target: Array, convert: Converter) -> Converter:
    """Convert XML without an XSD, where one element may be the only item or a wrapper around the items."""
    known = None
    if isinstance(target.item, RecordShape):
        known = {spelling for member in target.item.members for spelling in _spellings(member)}

    def listed(value: Any) -> Any:
        if type(value) is dict and len(value) == 1 and not value.keys() & (known or {CONTENT}):
            (value,) = value.values()
        elif value is None or (type(value) is str and not value.strip() and (value or target.item != Leaf(t.Text()))):
            return []
        return convert(value if type(value) is list else [value])

    return listed


# Converters for the leaves of a read schema, to what fastavro writes or to what it would read back.


def leaf_converter(source: Leaf | None, target: Leaf, notes: list[Note], for_writing: bool) -> Converter:
    if target.symbols:
        return _symbol(target, notes)
    convert = converter(source, target, notes)
    if for_writing or not (as_object := _as_object(target)):
        return convert
    return lambda value: as_object(convert(value))


def from_xml_text(target: Leaf, convert: Converter, notes: list[Note]) -> Converter:
    """Read XML text that has no XSD as what the read schema says it is."""
    read = str if target.encoding or isinstance(target.type, t.Json) else text_reader(replace(target, spelling=""))

    def typed(value: Any) -> Any:
        if isinstance(target.type, t.Json):
            return convert(value)
        if type(value) is dict and CONTENT in value:
            notes.extend(Note("left out", None, [name]) for name in value if name != CONTENT)
            value = value[CONTENT]
        if type(value) is not str:
            raise misfit(value, target)
        try:
            return convert(read(value.strip() if target.symbols else value))
        except ValueError as error:
            raise Misfit(str(error)) from None

    return typed


def branch_name(shape: Shape) -> str:
    """Name a union's branch as fastavro does, which spares it from trying each."""
    if isinstance(shape, RecordShape):
        return f"{shape.namespace}.{shape.name}" if shape.namespace else shape.name
    if not isinstance(shape, Leaf):
        return type_name(shape)
    stored = {t.Numeric: "bytes", t.Json: "string", t.Date: "int", t.Timestamp: "long"}
    stored[t.Time] = "int" if shape.millis else "long"
    return shape.name or stored.get(type(shape.type)) or type_name(shape)


def _symbol(target: Leaf, notes: list[Note]) -> Converter:
    known: dict[str, str] = {}

    def convert(value: Any) -> str:
        if type(value) is not str:
            raise misfit(value, target)
        if symbol := known.get(value) or symbol_in(target, value):
            known[value] = symbol
            return symbol
        if not target.fallback:
            raise Misfit(f"{excerpt(value)} is not one of {excerpt(target.symbols)}")
        notes.append(Note("symbol", value))
        return target.fallback

    return convert


def _as_object(leaf: Leaf) -> Callable[[Any], Any] | None:
    epoch = datetime(1970, 1, 1, tzinfo=None if leaf.local else UTC)
    unit = timedelta(microseconds=1000 if leaf.millis else 1)
    match leaf.type:
        case t.Numeric(scale=scale):
            return lambda data: Decimal(f"{int.from_bytes(data, 'big', signed=True)}e-{scale}")
        case t.Date():
            return lambda days: date.fromordinal(days + EPOCH_DAY)
        case t.Time():
            return lambda count: (epoch + count * unit).time()
        case t.Timestamp():
            return lambda count: epoch + count * unit
    return None


# Which leaves may be read as which.


def symbol_in(target: Leaf, symbol: str) -> str | None:
    return next((spelling for spelling in (avro_name(symbol), symbol) if spelling in target.symbols), None)


def obstacle(source: Leaf, target: Leaf) -> str | None:
    """Say why the values of `source` cannot be read as `target`."""
    if target.symbols and source.type == t.Text() and not source.encoding:
        lacking = [symbol for symbol in source.symbols if not symbol_in(target, symbol)]
        if target.fallback or (source.symbols and not lacking):
            return None
        what = f"the symbol `{lacking[0]}`" if lacking else "a symbol for every string"
        return f"the enum lacks {what}, and has no default"
    if _promotes(source, target):
        return None
    stated = Leaf(source.digits) if source.digits else source
    return f"{type_name(stated)} cannot be read as {type_name(target)}"


def _promotes(source: Leaf, target: Leaf) -> bool:
    match source.digits or source.type, target.type:
        case _, t.Json():
            return True
        case t.Integer(), t.Integer():
            return source.narrow or not target.narrow
        case t.Numeric(precision=precision, scale=0), t.Integer():
            return precision <= (9 if target.narrow else 18)
        case t.Numeric() as given, t.Numeric() as wanted:
            return wanted.precision >= given.precision and wanted.scale >= given.scale
        case t.Double(), t.Double() if source.binary_float:
            return source.narrow or not target.narrow
        case t.Integer() | t.Numeric() | t.Double(), t.Double() | t.Numeric():
            return not source.binary_float  # each value is then checked on its own
        case t.Text(), t.Text():
            return not target.symbols and bool(target.encoding or not source.encoding)
        case t.Date() | t.Time() | t.Timestamp(), t.Text():
            return not target.symbols and not target.encoding
    return type(source.type) is type(target.type)
