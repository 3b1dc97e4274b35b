"""The `jsonschema` library, set up to judge exact numbers, and the wording of what it refuses.

Importing the library slows a command's start, so it waits until a value needs it.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, InvalidOperation
from functools import cache
from typing import TYPE_CHECKING, Any

from tapgate.core.bad_records import ValuePath
from tapgate.schema.jsonschema.vocabulary import APPLIES_TO, kind_of
from tapgate.schema.scalars import exact
from tapgate.schema.values import Number, excerpt

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = dict[str, Any]

# Our own keywords. CHILDREN holds a function that checks an object's fields or an array's items. NEVER always fails.
CHILDREN, NEVER = "x-children", "x-never"
# Beside the keywords: for each of them, the rule's name and the words that follow the value in a message.
WORDING = "x-wording"

BOUNDS: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_DIVISION = Context(prec=2000, Emax=MAX_EMAX, Emin=MIN_EMIN)


@dataclass(repr=False, slots=True)
class _Container:
    """An object or an array, with the path that its children's rules need."""

    value: dict[str, Any] | list[Any]
    path: ValuePath

    def __len__(self) -> int:
        return len(self.value)


def as_instance(value: Any, path: ValuePath) -> Any:
    """Return a value in the form that the validators take."""
    if type(value) is dict or type(value) is list:
        return _Container(value, path)
    return exact(value) if type(value) in (int, Number) else value


def limits_schema(limits: dict[str, Any], kind: str) -> Schema:
    """Return a schema with those of a node's limits that a value of this kind can break. It may be empty."""
    schema: Schema = {}
    wording = {}
    for keyword, limit in limits.items():
        if keyword in ("enum", "const"):
            allowed = frozenset(map(_comparable, limit if keyword == "enum" else [limit]))
            if kind != "null" or None not in allowed:
                schema[keyword], wording[keyword] = allowed, (keyword, f"breaks {keyword} {excerpt(limit, 200)}")
        elif keyword == "false":
            return never("false", "breaks a schema that allows no value")
        elif kind in APPLIES_TO[keyword]:
            shown = excerpt(limit.pattern) if keyword == "pattern" else limit
            words = "breaks uniqueItems" if keyword == "uniqueItems" else f"breaks {keyword} {shown}"
            schema[keyword], wording[keyword] = limit, (keyword, words)
    return schema | {WORDING: wording} if schema else {}


def never(rule: str, words: str) -> Schema:
    """Return a schema that every value breaks."""
    return {NEVER: True, WORDING: {NEVER: (rule, words)}}


def validator_for(schema: Schema) -> "Validator":
    return _validator_class()(schema)


@cache
def _validator_class() -> Callable[[Schema], "Validator"]:
    from jsonschema import Draft202012Validator, TypeChecker, ValidationError, validators

    def keyword(holds: Callable[[Any, Any], bool]) -> Callable[..., Iterator[ValidationError]]:
        def judge(_validator: Any, limit: Any, instance: Any, _schema: Schema) -> Iterator[ValidationError]:
            if not holds(instance, limit):
                yield ValidationError("")

        return judge

    def children(_validator: Any, check: Any, instance: _Container, _schema: Schema) -> Iterator[ValidationError]:
        for broken in check(instance.value, instance.path):
            yield ValidationError(broken.message, instance=broken)

    # The library's division rounds to 28 digits, and it compares values pair by pair, where a set needs one look-up.
    own_keywords: dict[str, Any] = {
        "multipleOf": keyword(_is_multiple),
        "enum": keyword(lambda instance, allowed: _comparable(instance) in allowed),
        "const": keyword(lambda instance, allowed: _comparable(instance) in allowed),
        "uniqueItems": keyword(lambda array, _: len(set(map(_comparable, array.value))) == len(array)),
        NEVER: keyword(lambda *_: False),
        CHILDREN: children,
    }
    types = TypeChecker().redefine_many(
        {
            "number": lambda _, instance: type(instance) is Decimal and not instance.is_nan(),  # NaN breaks no bound
            "string": lambda _, instance: type(instance) is str,
            "array": lambda _, instance: type(instance) is _Container and type(instance.value) is list,
            "object": lambda _, instance: type(instance) is _Container and type(instance.value) is dict,
        }
    )
    return validators.create({}, {**Draft202012Validator.VALIDATORS, **own_keywords}, type_checker=types)


def _comparable(value: Any) -> Hashable:
    """Return a key that is equal where JSON values are: for 1 and 1.0, but not for 1 and true."""
    if value is None or isinstance(value, str | Decimal):
        return value
    if type(value) is _Container:
        value = value.value
    match kind_of(value):
        case "boolean":
            return ("boolean", value)
        case "array":
            return ("array", *map(_comparable, value))
        case "object":
            return frozenset((name, _comparable(item)) for name, item in value.items())
    return exact(value)


def _is_multiple(number: Decimal, step: Decimal) -> bool:
    try:
        return number.is_finite() and not _DIVISION.remainder(number, step)
    except InvalidOperation:  # a quotient of thousands of digits
        return False
