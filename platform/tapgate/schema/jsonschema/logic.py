"""A JSON Schema as a formula over the schemas' own keywords, so that choices can be merged into one shape."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from tapgate.schema.jsonschema.nodes import KINDS, Node
from tapgate.schema.jsonschema.vocabulary import allows


@dataclass(frozen=True)
class Combination:
    is_choice: bool  # one of the parts holds, else all
    parts: tuple["Formula", ...]


Formula: TypeAlias = Node | Combination
ANYTHING = Combination(False, ())


def group(is_choice: bool, parts: Iterable[Formula]) -> Formula:
    flat: dict[Formula, None] = {}
    for part in parts:
        flat |= dict.fromkeys(part.parts if isinstance(part, Combination) and part.is_choice == is_choice else [part])
    return next(iter(flat)) if len(flat) == 1 else Combination(is_choice, tuple(flat))


def expanded(node: Node, known: dict[Node, Formula]) -> Formula:
    """Turn a node and its combinators into a formula. In the result, a node stands for its own keywords alone."""
    if not (node.all_of or node.choices or node.condition or node.dependents):
        return node
    if node not in known:
        choices = list(node.choices.values())
        if node.condition:
            choices.append(list(node.condition[1:]))
        parts = [expanded(part, known) for part in node.all_of]
        parts += [group(True, [expanded(branch, known) for branch in branches]) for branches in choices]
        parts += [group(True, [expanded(part, known), ANYTHING]) for part in node.dependents.values()]
        known[node] = group(False, [node, *parts])
    return known[node]


def nodes(formula: Formula) -> Iterator[Node]:
    if isinstance(formula, Node):
        yield formula
    else:
        for part in formula.parts:
            yield from nodes(part)


def fold(
    formula: Formula,
    own: Callable[[Node], Any],
    all_hold: Callable[[list[Any]], Any],
    one_holds: Callable[[list[Any]], Any],
) -> Any:
    """Reduce a formula to one constraint. None is no constraint, and one unconstrained branch frees a choice."""
    if isinstance(formula, Node):
        return own(formula)
    found = [fold(part, own, all_hold, one_holds) for part in formula.parts]
    facts = [fact for fact in found if fact is not None]
    if not facts or (formula.is_choice and len(facts) < len(found)):
        return None
    return one_holds(facts) if formula.is_choice else all_hold(facts)


def listed_values(node: Node) -> list[Any] | None:
    return [node.limits["const"]] if "const" in node.limits else node.limits.get("enum")


def own_kinds(node: Node) -> frozenset[str] | None:
    if "false" in node.limits:
        return frozenset()
    if (values := listed_values(node)) is not None:
        found = {kind for kind in node.own_kinds if any(allows([kind], value) for value in values)}
        return frozenset(found | ({"integer"} if "number" in found else set()))
    return None if node.own_kinds == KINDS else node.own_kinds


def allowed_kinds(formula: Formula) -> frozenset[str] | None:
    found: frozenset[str] | None = fold(
        formula, own_kinds, lambda all_: frozenset.intersection(*all_), lambda any_: frozenset.union(*any_)
    )
    return found


def only(formula: Formula, wanted: frozenset[str]) -> Formula:
    """Return the formula without the branches for other kinds of value."""
    if isinstance(formula, Node):
        return formula
    parts = [
        part for part in formula.parts if not formula.is_choice or (of := allowed_kinds(part)) is None or of & wanted
    ]
    return group(formula.is_choice, [only(part, wanted) for part in parts])


def keeping(formula: Formula, matters: Callable[[Node], Any]) -> Formula:
    """Return the formula without the nodes that add nothing, so that two references to one definition are equal."""
    if isinstance(formula, Node):
        return formula if matters(formula) else ANYTHING
    return group(formula.is_choice, [keeping(part, matters) for part in formula.parts])


def inside(formula: Formula, pick: Callable[[Node], Formula | None]) -> tuple[Formula | None, bool]:
    """Return what is declared for a property or item, and whether every branch declares it."""
    if isinstance(formula, Node):
        picked = pick(formula)
        return picked, picked is not None
    found = [inside(part, pick) for part in formula.parts]
    some = [branch for branch, _ in found if branch is not None]
    always = [branch for branch, is_sure in found if branch is not None and is_sure]
    if not some:
        return None, False
    if always and not formula.is_choice:
        return group(False, always), True
    return group(True, some), len(always) == len(found)
