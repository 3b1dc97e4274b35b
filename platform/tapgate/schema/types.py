"""The type model. It is stored as JSON at the destination, so tags and field names never change."""

import re
from typing import TypeAlias

import msgspec

MAX_PRECISION = 38
DEFAULT_SCALE = 9
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


class _Stored(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="kind", tag=str.lower):
    pass


class Integer(_Stored, frozen=True):
    pass


class Double(_Stored, frozen=True):
    # A Singer target made its column for integers and may not have widened it, so fractions go to a variant too.
    was_integer: bool = False


class Boolean(_Stored, frozen=True):
    pass


class Numeric(_Stored, frozen=True):
    precision: int
    scale: int
    takes_text: bool = False  # declared as a string of digits, so reading one is no cast


class Text(_Stored, frozen=True):
    width: int | None = None
    takes_numbers: bool = False  # declared as string or number, so reading a number is no cast


class Date(_Stored, frozen=True):
    pass


class Time(_Stored, frozen=True):
    pass


class Timestamp(_Stored, frozen=True):
    pass


class Json(_Stored, frozen=True):
    pass


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str  # the name in records
    type: "Type"
    name: str = ""  # the name in the destination, given when the field joins a table
    variant: str | None = None  # set where the field takes the misfits of the one with the same source
    description: str | None = None


class Struct(_Stored, frozen=True):
    fields: tuple[Field, ...] = ()

    def base_fields(self) -> dict[str, Field]:
        """Return the fields that are not variants, by source name."""
        return {field.source: field for field in self.fields if field.variant is None}


class List(_Stored, frozen=True):
    item: "Type"


Type: TypeAlias = Integer | Double | Boolean | Numeric | Text | Date | Time | Timestamp | Json | Struct | List

# The source names that lead to a field. Lists are passed through.
FieldPath: TypeAlias = tuple[str, ...]

VARIANT_TYPES: dict[str, Type] = {
    "string": Text(),
    "integer": Integer(),
    "double": Double(),
    "boolean": Boolean(),
    "decimal": Numeric(MAX_PRECISION, 0),
    "json": Json(),
}

NAMED_TYPES: dict[str, Type] = {
    "integer": Integer(),
    "double": Double(),
    "decimal": Numeric(MAX_PRECISION, DEFAULT_SCALE),
    "boolean": Boolean(),
    "text": Text(),
    "date": Date(),
    "time": Time(),
    "timestamp": Timestamp(),
    "json": Json(),
}
OTHER_SPELLINGS = {"bigint": "integer", "string": "text", "varchar": "text", "numeric": "decimal"}


def named_fields(**types: Type) -> tuple[Field, ...]:
    """Make fields for Tapgate's own tables, whose columns are named as their fields are."""
    return tuple(Field(name, type_, name) for name, type_ in types.items())


def parse_type(text: str) -> Type:
    """Read a type as the `columns` setting spells it. Raises ValueError with the choices."""
    spelt = text.strip().lower()
    if sized := re.fullmatch(r"(?:decimal|numeric)\s*\(\s*(\d{1,3})\s*(?:,\s*(\d{1,3})\s*)?\)", spelt):
        precision, scale = int(sized[1]), int(sized[2] or 0)
        if not 1 <= precision <= MAX_PRECISION or scale > precision:
            raise ValueError(f"{text!r} needs a precision from 1 to {MAX_PRECISION} and a scale no larger than that")
        return Numeric(precision, scale)
    if named := NAMED_TYPES.get(OTHER_SPELLINGS.get(spelt, spelt)):
        return named
    raise ValueError(f"{text!r} is not a type; use {', '.join(NAMED_TYPES)} or decimal(PRECISION,SCALE)")


def describe(type_: Type) -> str:
    match type_:
        case Numeric():
            return f"decimal({type_.precision},{type_.scale})"
        case Text(width=int(width)):
            return f"text({width})"
        case Struct():
            return f"struct({', '.join(f'{field.name} {describe(field.type)}' for field in type_.fields)})"
        case List():
            return f"list({describe(type_.item)})"
    return type(type_).__name__.lower()
