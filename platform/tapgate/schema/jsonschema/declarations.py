"""What a JSON Schema says for sure of one place in a record, however its references and branches spell it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from tapgate.schema.jsonschema.nodes import Node


class Declaration:
    def __init__(self, nodes: Iterable[Node], mentions: Iterable[Node] = ()) -> None:
        """All `nodes` hold. `mentions` describe the place in some alternative, so they may not."""
        self.nodes = list(nodes)
        self._mentions = list(mentions)

    @cached_property
    def parts(self) -> list[Node]:
        """Return the schemas that every value but null must meet."""
        found = dict.fromkeys(self.nodes)
        for node in (waiting := list(found)):
            only_choices = (branches[0] for branches in map(not_null, node.choices.values()) if len(branches) == 1)
            for part in (*node.all_of, *only_choices):
                if part not in found:
                    found[part] = None
                    waiting.append(part)
        return list(found)

    @cached_property
    def every_part(self) -> list[Node]:
        return list(dict.fromkeys(part for node in (*self.nodes, *self._mentions) for part in node.parts()))

    @property
    def nullable(self) -> bool:
        return all("null" in node.kinds for node in self.nodes)

    def judges_null(self, part: Node) -> bool:
        """Say whether null must meet this part. It need not where another alternative lets it past."""
        reached = list(self.nodes)
        for node in reached:
            reached += [part for part in node.all_of if part not in reached]
        return part in reached

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.required))

    def limits(self) -> Iterator[tuple[str, Any]]:
        """Yield the limits as JSON Schema spells them, with numbers as `Decimal`."""
        for part in self.parts:
            for keyword, limit in part.limits.items():
                yield keyword, limit.pattern if keyword == "pattern" else limit

    def field(self, name: str) -> "Declaration":
        return Declaration(
            (part.properties[name] for part in self.parts if name in part.properties),
            (part.properties[name] for part in self.every_part if name in part.properties),
        )

    def items(self) -> "Declaration":
        return Declaration(
            (part.items for part in self.parts if part.items and not part.prefix_items),
            (part.items for part in self.every_part if part.items),
        )


def not_null(branches: list[Node]) -> list[Node]:
    return [branch for branch in branches if branch.kinds != {"null"}]
