"""Converters for the leaves of a read schema, to what fastavro writes or to what it would read back."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.avro.scalars import EPOCH_DAY, Converter, Misfit, Note, converter, misfit
from tapgate.schema.description import CONTENT, Leaf, RecordShape, Shape, type_name
from tapgate.schema.promotions import symbol_in
from tapgate.schema.values import excerpt
from tapgate.schema.xsd.scalars import text_reader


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
