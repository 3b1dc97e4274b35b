"""What the rules ask of one place in a record, worked out before any record is seen."""

from dataclasses import dataclass
from typing import Any

from tapgate.contracts.rules import Rules, property_schemas
from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import Node


class UndecidableError(Exception):
    """The rules here can only be checked value by value."""


@dataclass(frozen=True)
class Expectations:
    path: t.FieldPath
    schemas: tuple[tuple[Rules, Node, t.Type], ...]  # each with the type that it declares

    @staticmethod
    def of_record(all_rules: list[Rules]) -> "Expectations":
        return Expectations((), tuple((rules, rules.root, rules.row) for rules in all_rules))

    def accept(self, value: Any) -> bool:
        return not any(rules.broken_at(node, value, declared, self.path) for rules, node, declared in self.schemas)

    def for_column(self, column: t.Type) -> "Expectations":
        """The same rules, for values that are not null, as a flat list of schemas that must all hold."""
        if self.path and any(type(declared) is not type(column) for _, _, declared in self.schemas):
            raise UndecidableError
        parts = ((rules, part, declared) for rules, node, declared in self.schemas for part in _conjuncts(node))
        return Expectations(self.path, tuple(parts))

    def limits(self, *known: str) -> list[tuple[str, Any]]:
        limits = [limit for _, node, _ in self.schemas for limit in node.limits.items()]
        if any(keyword not in known for keyword, _ in limits):
            raise UndecidableError
        return limits

    def required(self) -> set[str]:
        names = ((rules, name) for rules, node, _ in self.schemas for name in node.required)
        return {name for rules, name in names if not rules.is_exempt((*self.path, name))}

    def declared_names(self) -> set[str]:
        return {name for _, node, _ in self.schemas for name in node.properties}

    def of_field(self, name: str) -> "Expectations":
        path = (*self.path, name)
        children = (
            (rules, child, rules.field_type(declared, name))
            for rules, node, declared in self.schemas
            for child in property_schemas(node, name)
            if not rules.is_exempt(path)
        )
        return Expectations(path, tuple(children))

    def of_items(self) -> "Expectations":
        items = ((rules, node.items, rules.item_type(declared)) for rules, node, declared in self.schemas if node.items)
        return Expectations(self.path, tuple(items))


def _conjuncts(node: Node) -> list[Node]:
    if node.negated or node.condition or node.dependents or node.property_names or node.contains or node.prefix_items:
        raise UndecidableError
    parts = [node, *(each for part in node.all_of for each in _conjuncts(part))]
    for keyword, branches in node.choices.items():
        possible = [branch for branch in branches if branch.kinds != {"null"}]
        if keyword == "oneOf" and len(possible) > 1:
            raise UndecidableError
        # Holding all alternatives at once is more than anyOf asks, which is safe.
        parts += [each for branch in possible for each in _conjuncts(branch)]
    return parts
