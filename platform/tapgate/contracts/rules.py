"""The rules of a JSON Schema, checked on values as their columns read them.

This module follows a record's fields and items, where column types, casts and exemptions apply. At each value,
`jsonschema` judges the keywords and combinators.

Outside JSON columns the kind of a value is the column's business (`types`), so only null can break `type` there.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, InvalidOperation
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tapgate.core.bad_records import ValuePath
from tapgate.schema import types as t
from tapgate.schema.field_names import FieldSet
from tapgate.schema.jsonschema.nodes import Node
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.jsonschema.vocabulary import APPLIES_TO, kind_of
from tapgate.schema.scalars import NUMBER_TEXT, exact, fraction_digits, shortest_form
from tapgate.schema.values import Number, excerpt, parse_json

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


_UNDECLARED = t.Struct()  # a column's value for which the schema declares no type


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


class Broken(NamedTuple):
    path: ValuePath
    keyword: str
    message: str


def is_ours(path: ValuePath) -> bool:
    """Say whether a path is under one of the `_sdc_` fields that taps add, to which no contract applies."""
    return bool(path) and str(path[0]).startswith("_sdc_")


def property_schemas(node: Node, name: str) -> list[Node]:
    nodes = [child for pattern, child in node.pattern_properties if pattern.search(name)]
    if name in node.properties:
        nodes.append(node.properties[name])
    return nodes if nodes or not node.other_properties else [node.other_properties]


class _Step:
    """One schema that a value must pass, with its failures put in our words."""

    def __init__(self, schema: Schema, declared: t.Type | None) -> None:
        self._schema = schema
        self._declared = declared  # kept alive, as steps are cached by its id

    @cached_property
    def _validator(self) -> "Validator":
        return validator_for(self._schema)

    def broken(self, value: Any, path: ValuePath) -> Iterable[Broken]:
        # These two need no judge, so a stream with only types and `required` never imports the library.
        if CHILDREN in self._schema:
            found: Iterable[Broken] = self._schema[CHILDREN](value, path)
            return found
        if NEVER in self._schema:
            return [_worded(value, path, *self._schema[WORDING][NEVER])]
        return map(partial(self._explain, value, path), self._validator.iter_errors(as_instance(value, path)))

    def _explain(self, value: Any, path: ValuePath, error: Any) -> Broken:
        if isinstance(error.instance, Broken):  # a field's or an item's, under `then` or `else`
            return error.instance
        if error.validator == "oneOf":
            alternatives = (self._validator.evolve(schema=schema) for schema in error.validator_value)
            matched = sum(alternative.is_valid(error.instance) for alternative in alternatives)
            return _worded(value, path, "oneOf", f"matches {matched} alternatives of oneOf")
        return _worded(value, path, *error.schema[WORDING][error.validator])


def _worded(value: Any, path: ValuePath, keyword: str, words: str) -> Broken:
    return Broken(path, keyword, f"{excerpt(value)} {words}")


class Rules:
    """The rules of one schema.

    `declared` is the type that the schema gives a value. It is None inside a JSON column, where nothing is cast.
    """

    def __init__(self, root: Node, cast: bool, exempt: FieldSet | None = None, as_text: Collection[str] = ()) -> None:
        """`as_text` are the dotted paths that `columns` makes text; nothing is cast there."""
        self.root = root
        self.row = declared_row(root, TypeChoices(chosen=dict.fromkeys(as_text, t.Text(takes_numbers=True))))
        self._cast = cast
        self._exempt = exempt or FieldSet()
        self._steps: dict[tuple[Node, str, int, bool], list[_Step]] = {}
        self._field_types: dict[int, dict[str, t.Type]] = {}
        # Most fields have no rule but their type. Unless a keyword looks at several at once, those need no visit.
        self._bare: dict[str, frozenset[str]] = {}
        if not _looks_across_fields(root):
            self._bare = {name: node.kinds for name, node in root.properties.items() if is_bare(node)}
        self._required = set(root.required)

    def broken(self, record: dict[str, Any]) -> list[Broken]:
        """Return the rules that a whole record breaks."""
        bare = self._bare
        to_visit = {
            name: value
            for name, value in record.items()
            if name not in bare or (value in (None, "") and "null" not in bare[name]) or name in self._required
        }
        found = self._apply(self.root, self._as_read(to_visit, self.row), self.row, ())
        return [broken for broken in found if not self.is_exempt(broken.path)]

    def broken_at(self, node: Node, value: Any, declared: t.Type, path: ValuePath) -> list[Broken]:
        """Return the rules that one value breaks, under the schema and the type of its place."""
        found = self._visit(node, self._as_read(value, declared), declared, path)
        return [broken for broken in found if not self.is_exempt(broken.path)]

    def is_exempt(self, path: ValuePath) -> bool:
        return is_ours(path) or self._exempt.covers(tuple(step for step in path if isinstance(step, str)))

    def field_type(self, declared: t.Type, name: str) -> t.Type:
        if not isinstance(declared, t.Struct):
            return _UNDECLARED
        if id(declared) not in self._field_types:
            self._field_types[id(declared)] = {field.source: field.type for field in declared.fields}
        return self._field_types[id(declared)].get(name, _UNDECLARED)

    def item_type(self, declared: t.Type) -> t.Type:
        return declared.item if isinstance(declared, t.List) else _UNDECLARED

    def _as_read(self, value: Any, declared: t.Type) -> Any:
        """Return the value after the casts to its declared type."""
        if value is None or declared is _UNDECLARED or isinstance(declared, t.Json):
            return value
        if type(value) is dict:
            return {name: self._as_read(item, self.field_type(declared, name)) for name, item in value.items()}
        if type(value) is list:
            return [self._as_read(item, self.item_type(declared)) for item in value]
        if isinstance(declared, t.Text):
            if type(value) is str or declared.takes_numbers or not self._cast:
                return value
            return str(value).lower() if type(value) is bool else str(value)
        if type(value) is str and self._cast:
            value = _cast_text(value, declared)
        if type(value) is Number and len(value.text) > 18:
            number = value.decimal()
            if not (isinstance(declared, t.Numeric) and fraction_digits(number) <= declared.scale):
                return _spelt(value, number)
        return value

    def _visit(self, node: Node, value: Any, declared: t.Type | None, path: ValuePath) -> Iterator[Broken]:
        if isinstance(declared, t.Json):
            return self._apply(node, value, None, path) if kind_of(value) in node.kinds else iter(())
        return self._apply(node, value, declared, path)

    def _apply(
        self, node: Node, value: Any, declared: t.Type | None, path: ValuePath, matching: bool = False
    ) -> Iterator[Broken]:
        """Yield what a value breaks. `matching` picks among alternatives, so `additionalProperties: false` counts."""
        kind = kind_of(value)
        key = (node, kind, id(declared), matching)
        if key not in self._steps:
            self._steps[key] = [_Step(schema, declared) for schema in self._schemas(node, kind, declared, matching)]
        for step in self._steps[key]:
            yield from step.broken(value, path)

    def _matches(self, node: Node, value: Any, path: ValuePath) -> bool:
        return not any(self._apply(node, value, None, path, matching=True))

    def _schemas(self, node: Node, kind: str, declared: t.Type | None, matching: bool) -> Iterator[Schema]:
        """Yield the schemas that a value of this kind must pass, in the order in which their failures are reported."""
        if kind not in node.kinds and (declared is None or kind == "null"):
            allowed = node.kinds - {"integer"} if "number" in node.kinds else node.kinds
            yield never("type", f"breaks type {' or '.join(sorted(allowed))}")
            return
        if limits := limits_schema(node.limits, kind):
            yield limits
        if kind in ("object", "array"):
            check = self._object if kind == "object" else self._array
            yield {CHILDREN: lambda value, path: check(node, value, declared, path, matching)}
        for part in node.all_of:
            yield from self._schemas(part, kind, declared, matching)
        for keyword, branches in node.choices.items():
            yield from self._choice(keyword, [branch for branch in branches if kind in branch.kinds], kind, declared)
        if node.negated:
            wording = {"not": ("not", "matches the schema under not")}
            yield {"not": self._schema(node.negated, kind, None, matching=True), WORDING: wording}
        if node.condition:
            test, then, otherwise = node.condition
            yield {
                "if": self._schema(test, kind, None, matching=True),
                "then": self._schema(then, kind, declared, matching),
                "else": self._schema(otherwise, kind, declared, matching),
            }

    def _schema(self, node: Node, kind: str, declared: t.Type | None, matching: bool) -> Schema:
        schemas = list(self._schemas(node, kind, declared, matching))
        return schemas[0] if len(schemas) == 1 else {"allOf": schemas}

    def _choice(self, keyword: str, branches: list[Node], kind: str, declared: t.Type | None) -> Iterator[Schema]:
        if len(branches) <= 1:  # then its own failures say more than "no alternative"
            for branch in branches:
                yield from self._schemas(branch, kind, declared, matching=False)
            return
        # Formats are not checked, so alternatives that they tell apart would all match.
        if keyword == "oneOf" and len({branch.format for branch in branches}) == 1:
            exact_matches = [self._schema(branch, kind, None, matching=True) for branch in branches]
            yield {"if": {"anyOf": exact_matches}, "then": {"oneOf": exact_matches}}
        # An unknown field or a misfit alone is left to `columns` and `types`.
        alternatives = [self._schema(branch, kind, declared, matching=False) for branch in branches]
        yield {"anyOf": alternatives, WORDING: {"anyOf": (keyword, f"matches no alternative of {keyword}")}}

    def _object(
        self, node: Node, value: dict[str, Any], declared: t.Type | None, path: ValuePath, matching: bool
    ) -> Iterator[Broken]:
        for name in node.required:
            if name not in value and not self.is_exempt((*path, name)):
                yield Broken((*path, name), "required", "a required field is missing")
        for name, item in value.items():
            if not path and name.startswith("_sdc_"):
                continue
            children = property_schemas(node, name)
            if matching and node.closed and not children:
                yield Broken((*path, name), "additionalProperties", "this field is not allowed")
            for child in children:
                if declared is None:
                    yield from self._apply(child, item, None, (*path, name), matching)
                else:
                    yield from self._visit(child, item, self.field_type(declared, name), (*path, name))
            if node.property_names and not self._matches(node.property_names, name, (*path, name)):
                yield Broken((*path, name), "propertyNames", "this name breaks propertyNames")
            if name in node.dependents:
                yield from self._apply(node.dependents[name], value, declared, path, matching)

    def _array(
        self, node: Node, value: list[Any], declared: t.Type | None, path: ValuePath, matching: bool
    ) -> Iterator[Broken]:
        item_type = None if declared is None else self.item_type(declared)
        for index, item in enumerate(value):
            child = node.prefix_items[index] if index < len(node.prefix_items) else node.items
            if child and item is not None:  # real taps send null items whatever they declare
                yield from self._apply(child, item, item_type, (*path, index), matching)
        if node.contains:
            wanted, least, most = node.contains
            found = sum(self._matches(wanted, item, (*path, index)) for index, item in enumerate(value))
            if found < least or (most is not None and found > most):
                yield Broken(path, "contains", f"{excerpt(value)} has {found} items that match contains")


def _looks_across_fields(node: Node) -> bool:
    logic = (node.all_of, node.choices, node.negated, node.condition, node.dependents)
    return any((*logic, node.limits, node.pattern_properties, node.property_names))


def is_bare(node: Node) -> bool:
    """Say whether a schema has no rule but its type."""
    inner = (node.properties, node.required, node.other_properties, node.items, node.prefix_items, node.contains)
    return not (_looks_across_fields(node) or any(inner))


def _cast_text(text: str, declared: t.Type) -> Any:
    if not text:
        return None
    if isinstance(declared, t.Boolean) and text in ("true", "false"):
        return text == "true"
    numeric = isinstance(declared, t.Integer | t.Double) or (
        isinstance(declared, t.Numeric) and not declared.takes_text
    )
    return parse_json(text) if numeric and NUMBER_TEXT.fullmatch(text) else text


def _spelt(value: Number, number: Decimal) -> Number:
    shortest = shortest_form(number)
    return value if shortest is number else Number(str(shortest))


# The `jsonschema` library, set up to judge exact numbers, and the wording of what it refuses.
#
# Importing the library slows a command's start, so it waits until a value needs it.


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
