"""Checking a record against the rules of a JSON Schema.

Outside JSON columns the kind of a value is the column's business (`types`), so only null can break `type` there.
"""

from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from tapgate.contracts.keywords import Test, kind_of, test_for
from tapgate.core.bad_records import ValuePath
from tapgate.schema import types as t
from tapgate.schema.field_names import FieldSet
from tapgate.schema.jsonschema.nodes import Node
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.scalars import NUMBER_TEXT, fraction_digits, shortest_form
from tapgate.schema.values import Number, excerpt, parse_json

_UNDECLARED = t.Struct()  # a column's value for which the schema declares no type


class Broken(NamedTuple):
    path: ValuePath
    keyword: str
    message: str


def is_ours(path: ValuePath) -> bool:
    """No contract applies to the `_sdc_` fields that taps add."""
    return bool(path) and str(path[0]).startswith("_sdc_")


def property_schemas(node: Node, name: str) -> list[Node]:
    nodes = [child for pattern, child in node.pattern_properties if pattern.search(name)]
    if name in node.properties:
        nodes.append(node.properties[name])
    return nodes if nodes or not node.other_properties else [node.other_properties]


class Rules:
    """`declared` is the type that this schema gives a value. It is None inside a JSON column, where nothing is cast."""

    def __init__(self, root: Node, cast: bool, exempt: FieldSet | None = None, as_text: Collection[str] = ()) -> None:
        """`as_text` are the dotted paths that `columns` makes text; nothing is cast there."""
        self.root = root
        self.row = declared_row(root, TypeChoices(chosen=dict.fromkeys(as_text, t.Text(takes_numbers=True))))
        self._cast = cast
        self._exempt = exempt or FieldSet()
        self._tests: dict[Node, list[Test]] = {}
        self._field_types: dict[int, dict[str, t.Type]] = {}
        # Most fields have no rule but their type. Unless a keyword looks at several at once, those need no visit.
        self._bare = (
            {} if _looks_across_fields(root) else {n: c.kinds for n, c in root.properties.items() if is_bare(c)}
        )
        self._required = set(root.required)

    def broken(self, record: dict[str, Any]) -> list[Broken]:
        bare = self._bare
        to_visit = {
            name: value
            for name, value in record.items()
            if name not in bare or (value in (None, "") and "null" not in bare[name]) or name in self._required
        }
        found = self._apply(self.root, self._as_read(to_visit, self.row), self.row, ())
        return [broken for broken in found if not self.is_exempt(broken.path)]

    def broken_at(self, node: Node, value: Any, declared: t.Type, path: ValuePath) -> list[Broken]:
        """Check one field's value against one of its schemas."""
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
        """The value after the casts to its declared type."""
        if value is None or declared is _UNDECLARED or isinstance(declared, t.Json):
            return value
        if type(value) is dict:
            return {name: self._as_read(item, self.field_type(declared, name)) for name, item in value.items()}
        if type(value) is list:
            return [self._as_read(item, self.item_type(declared)) for item in value]
        if isinstance(declared, t.Text):
            as_spelt = type(value) is str or declared.takes_numbers or not self._cast
            return value if as_spelt else str(value).lower() if type(value) is bool else str(value)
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
        """`matching` asks which alternative a value is, so `additionalProperties: false` counts."""
        kind = kind_of(value)
        if kind not in node.kinds and (declared is None or value is None):
            allowed = " or ".join(sorted(node.kinds - ({"integer"} if "number" in node.kinds else set())))
            yield Broken(path, "type", f"{excerpt(value)} breaks type {allowed}")
            return
        if node.limits:
            if node not in self._tests:
                self._tests[node] = [test_for(keyword, limit) for keyword, limit in node.limits.items()]
            for test in self._tests[node]:
                if (test.kinds is None or kind in test.kinds) and not test.holds(value):
                    yield Broken(path, test.keyword, f"{excerpt(value)} breaks {test.wording}")
        if kind == "object":
            yield from self._object(node, value, declared, path, matching)
        elif kind == "array":
            yield from self._array(node, value, declared, path, matching)
        for part in node.all_of:
            yield from self._apply(part, value, declared, path, matching)
        for keyword, branches in node.choices.items():
            yield from self._choice(keyword, branches, value, declared, path)
        if node.negated and self._matches(node.negated, value, path):
            yield Broken(path, "not", f"{excerpt(value)} matches the schema under not")
        if node.condition:
            test_node, then, otherwise = node.condition
            applied = then if self._matches(test_node, value, path) else otherwise
            yield from self._apply(applied, value, declared, path, matching)

    def _matches(self, node: Node, value: Any, path: ValuePath) -> bool:
        return not any(self._apply(node, value, None, path, matching=True))

    def _choice(
        self, keyword: str, branches: list[Node], value: Any, declared: t.Type | None, path: ValuePath
    ) -> Iterator[Broken]:
        kind = kind_of(value)
        possible = [branch for branch in branches if kind in branch.kinds]
        if len(possible) <= 1:
            for branch in possible:
                yield from self._apply(branch, value, declared, path)
            return
        matched = sum(self._matches(branch, value, path) for branch in possible)
        # Formats are not checked, so alternatives that they tell apart would all match.
        if matched > 1 and keyword == "oneOf" and len({branch.format for branch in possible}) == 1:
            yield Broken(path, keyword, f"{excerpt(value)} matches {matched} alternatives of oneOf")
        # An unknown field or a misfit alone is left to `columns` and `types`.
        elif not matched and all(any(self._apply(branch, value, declared, path)) for branch in possible):
            yield Broken(path, keyword, f"{excerpt(value)} matches no alternative of {keyword}")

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
