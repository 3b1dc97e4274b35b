"""Finds the fields that a dotted name from the settings stands for."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from tapgate.schema.field_names import steps_along
from tapgate.schema.types import FieldPath
from tapgate.singer.catalog import Breadcrumb

_MOST_FIELDS = 50_000  # references may repeat an object without end


@dataclass
class FieldSearch:
    possible: bool = False  # it is declared, or lies in an object that takes any field
    alternatives: list[str] = field(default_factory=list)  # the dotted names that stand where it was not found


def find_field(schema: dict[str, Any], dotted: str, *, exact: bool) -> FieldSearch:
    """A dot may part two names or belong to one, so every reading counts."""
    search = FieldSearch()

    def descend(node: Any, wanted: str, path: FieldPath) -> None:
        children, is_open = _children(node, schema)
        found = dict(steps_along(wanted, (steps[-1] for steps, _ in children), exact=exact))
        for (*_, name), child in children:
            if rest := found.get(name):
                descend(child, rest, (*path, name))
            elif name in found:
                search.possible = True
        if not found:
            search.possible |= is_open
            search.alternatives += [".".join((*path, steps[-1])) for steps, _ in children]

    descend(schema, dotted, ())
    return search


def declared_fields(schema: dict[str, Any]) -> dict[Breadcrumb, FieldPath]:
    """List the fields at every depth, outer ones first. An object that holds itself is entered once more."""
    found: dict[Breadcrumb, FieldPath] = {}
    waiting: deque[tuple[Any, Breadcrumb, FieldPath, tuple[int, ...]]] = deque([(schema, (), (), ())])
    while waiting and len(found) < _MOST_FIELDS:
        node, breadcrumb, path, outer = waiting.popleft()
        for steps, child in _children(node, schema)[0]:
            found[breadcrumb + steps] = (*path, steps[-1])
            if id(child) not in outer:
                waiting.append((child, breadcrumb + steps, (*path, steps[-1]), (*outer, id(child))))
    return found


def closed_field_names(schema: dict[str, Any]) -> list[str] | None:
    """The top-level fields, or None where records may have any."""
    children, is_open = _children(schema, schema)
    return None if is_open else list(dict.fromkeys(steps[-1] for steps, _ in children))


def _children(node: Any, root: dict[str, Any]) -> tuple[list[tuple[Breadcrumb, Any]], bool]:
    """A node's properties, and whether it may hold others. Listing properties closes it unless it says otherwise."""
    children: list[tuple[Breadcrumb, Any]] = []
    invites_others = may_be_object = False
    for steps, shape in _shapes(node, root):
        if isinstance(properties := shape.get("properties"), dict):
            children += [((*steps, "properties", name), child) for name, child in properties.items()]
        invites_others |= shape.get("additionalProperties") not in (None, False) or "patternProperties" in shape
        may_be_object |= _may_be_object(shape)
    return children, invites_others or (may_be_object and not children)


def _may_be_object(shape: dict[str, Any]) -> bool:
    types = shape.get("type")
    if not isinstance(types, str | list):
        return not shape.keys() & {"$ref", "anyOf", "oneOf", "allOf", "items"}
    return "object" in types or ("array" in types and "items" not in shape)


def _shapes(node: Any, root: dict[str, Any]) -> Iterator[tuple[Breadcrumb, dict[str, Any]]]:
    """The node, its branches, what it refers to and, for a list, its items. References may chain for any length."""
    seen: set[int] = set()
    stack: list[tuple[Breadcrumb, Any]] = [((), node)]
    while stack:
        steps, node = stack.pop()
        if node is True:
            yield steps, {}
        elif isinstance(node, list):
            stack += ((steps, branch) for branch in reversed(node))
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield steps, node
            referred = _referred(reference, root) if isinstance(reference := node.get("$ref"), str) else None
            stack.append(((*steps, "items"), node.get("items")))
            stack.append((steps, [referred, node.get("anyOf"), node.get("oneOf"), node.get("allOf")]))


def _referred(reference: str, root: dict[str, Any]) -> Any:
    """What cannot be resolved here may be anything."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    node: Any = root
    for step in reference.split("/")[1:]:
        node = node.get(unquote(step).replace("~1", "/").replace("~0", "~"), True) if isinstance(node, dict) else True
    return node
