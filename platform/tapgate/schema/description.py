"""What documents need beyond the type model: every schema language converts to this, and every output comes from it.

Nothing here is stored. The leaves are the model's types, and a value under a description is a JSON value.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, TypeAlias

from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import SchemaError

Numbers: TypeAlias = Literal["float", "double", "decimal"]
NUMBERS: tuple[Numbers, ...] = ("float", "double", "decimal")
NO_DEFAULT: Any = object()
CONTENT = "value"  # the field for the content of an element that also has attributes


_MOST_DIGITS = 1000


@dataclass(frozen=True)
class Leaf:
    type: t.Type
    narrow: bool = False  # an integer or double of 32 bits
    binary_float: bool = False  # the source is itself floating point, so it has no digits to lose
    digits: t.Numeric | None = None  # of a number that is stored as floating point, where its schema states them
    encoding: Literal["base16", "base64", "unstated"] | None = None  # text that stands for bytes
    size: int | None = None  # of fixed bytes
    symbols: tuple[str, ...] = ()
    fallback: str | None = None  # the symbol that stands in for unknown ones
    millis: bool = False
    local: bool = False  # a timestamp without a zone
    spelling: str = ""  # in XML: `hex`, or the rule for white space
    name: str = ""
    doc: str | None = None


@dataclass(frozen=True)
class Array:
    item: "Shape"
    null_items: bool = False


@dataclass(frozen=True)
class Map:
    item: "Shape"
    null_items: bool = False


@dataclass(frozen=True)
class Either:
    """An Avro union. The choices of other languages become one record."""

    options: tuple["Shape", ...]


@dataclass(frozen=True)
class FieldShape:
    name: str  # distinct in its record
    shape: "Shape"
    required: bool = True  # documents always have it
    nullable: bool = False  # it may be there and null
    default: Any = NO_DEFAULT
    doc: str | None = None
    aliases: tuple[str, ...] = ()
    place: Literal["element", "attribute", "other attributes", "text", "markup"] = "element"
    tag: str = ""  # in XML, with its namespace
    if_empty: Any = NO_DEFAULT  # what an empty element stands for
    original: str | None = None  # where `name` had to differ

    @property
    def optional(self) -> bool:
        """Say whether a converted record may hold null here."""
        return self.nullable or not (self.required or (self.default == [] and isinstance(self.shape, Array)))


@dataclass(eq=False)
class RecordShape:
    """Recursion makes the graph cyclic, so records compare by identity."""

    name: str
    doc: str | None = None
    members: list[FieldShape] = field(default_factory=list, repr=False)
    namespace: str = ""
    closed: bool = False  # a field that it does not declare makes a document invalid


Shape: TypeAlias = Leaf | Array | Map | Either | RecordShape


def innermost(shape: Shape) -> Shape:
    while isinstance(shape, Array | Map):
        shape = shape.item
    return shape


def type_name(shape: Shape) -> str:
    """Name a shape as Avro would call it."""
    match shape:
        case Either():
            return " or ".join(map(type_name, shape.options)) or "null"
        case RecordShape():
            return "record"
        case Array() | Map():
            return type(shape).__name__.lower()
        case Leaf(type=t.Integer()):
            return "int" if shape.narrow else "long"
        case Leaf(type=t.Double()):
            return "float" if shape.narrow else "double"
        case Leaf(type=t.Time() | t.Timestamp()):
            name = f"{t.describe(shape.type)}-{'millis' if shape.millis else 'micros'}"
            return f"local-{name}" if shape.local else name
        case Leaf(type=t.Text()) if shape.symbols:
            return "enum"
        case Leaf(type=t.Text()) if shape.size:
            return "fixed"
        case Leaf(type=t.Text()):
            return "bytes" if shape.encoding else "string"
    return t.describe(shape.type)


# The type of a number, from its limits. A bound on one side alone never makes a type smaller.


def whole_digits(*bounds: Decimal | int | None) -> int:
    digits = max([0, *(Decimal(bound).adjusted() + 1 for bound in bounds if bound)])
    if digits > _MOST_DIGITS:
        raise SchemaError(f"it bounds a number at more than {_MOST_DIGITS:,} digits. Remove that bound")
    return digits


def integer_leaf(low: int | None, high: int | None) -> Leaf:
    """Choose the type of an integer from its bounds. Both bounds are inclusive."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if len(bounds) == 2 and all(-(2**31) <= bound < 2**31 for bound in bounds):
        return Leaf(t.Integer(), narrow=True)
    if all(t.INT64_MIN <= bound <= t.INT64_MAX for bound in bounds):
        return Leaf(t.Integer())
    digits = whole_digits(*bounds)
    return Leaf(t.Numeric(digits if len(bounds) == 2 else max(digits, t.MAX_PRECISION), 0))
