"""The fields that a schema says every record has a value for."""

from collections.abc import Iterator, Sequence

from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import Node


def required_paths(nodes: Sequence[Node], struct: t.Struct, path: t.FieldPath = ()) -> Iterator[t.FieldPath]:
    """Required and not nullable wherever their object is present. `struct` is what the nodes declare."""
    parts = [part for node in nodes for part in _certain(node)]
    required = {name for part in parts for name in part.required}
    for source, field in struct.base_fields().items():
        inner, type_ = [part.properties[source] for part in parts if source in part.properties], field.type
        if source in required and any("null" not in node.kinds for node in inner):
            yield (*path, source)
        while isinstance(type_, t.List):
            inner, type_ = [part.items for node in inner for part in _certain(node) if part.items], type_.item
        if isinstance(type_, t.Struct):
            yield from required_paths(inner, type_, (*path, source))


def _certain(node: Node) -> Iterator[Node]:
    """The schemas that hold for any value but null. One of several alternatives need not."""
    yield node
    for part in node.all_of:
        yield from _certain(part)
    for branches in node.choices.values():
        possible = [branch for branch in branches if branch.kinds != {"null"}]
        if len(possible) == 1:
            yield from _certain(possible[0])
