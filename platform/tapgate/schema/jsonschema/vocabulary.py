"""The JSON Schema keywords and formats that a contract file may use."""

from collections.abc import Collection
from typing import Any

from tapgate.schema.jsonschema.to_row import DECIMAL_FORMATS
from tapgate.schema.values import Number

_NUMBERS = frozenset({"integer", "number"})
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

# The keywords that judge only one kind of value.
APPLIES_TO: dict[str, frozenset[str]] = {
    **dict.fromkeys(("pattern", "minLength", "maxLength"), frozenset({"string"})),
    **dict.fromkeys((*BOUNDS, "multipleOf"), _NUMBERS),
    **dict.fromkeys(("minItems", "maxItems", "uniqueItems", "items", "prefixItems", "contains"), frozenset({"array"})),
    **dict.fromkeys(("minProperties", "maxProperties", "required", "properties"), frozenset({"object"})),
}

TIME_FORMATS = ("date-time", "date", "time")
TYPING_FORMATS = (*TIME_FORMATS, *sorted(DECIMAL_FORMATS))

# These describe a value and change nothing.
OTHER_FORMATS = (
    *("duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6", "uri", "uri-reference", "iri"),
    *("iri-reference", "uri-template", "uuid", "json-pointer", "relative-json-pointer", "regex"),
    *("int32", "int64", "float", "double", "byte", "binary", "password"),
)

_KINDS = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


def kind_of(value: Any) -> str:
    """Return the JSON Schema type of a value. A number without a fraction is an integer, however it is spelt."""
    if type(value) is Number:
        number = value.decimal()
        return "integer" if number.is_finite() and number == number.to_integral_value() else "number"
    return _KINDS[type(value)]


def allows(kinds: Collection[str], value: Any) -> bool:
    """Say whether a value is of one of these types, given that `number` has brought `integer` with it."""
    return kind_of(value) in kinds and (type(value) is not Number or value.decimal().is_finite())
