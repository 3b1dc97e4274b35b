"""Which leaves may be read as which."""

from tapgate.schema import types as t
from tapgate.schema.avro.to_avro import avro_name
from tapgate.schema.description import Leaf, type_name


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
