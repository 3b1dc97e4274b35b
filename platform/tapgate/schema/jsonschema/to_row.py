"""The column types that a JSON Schema declares."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import KINDS, Node, SchemaError
from tapgate.schema.scalars import fraction_digits

DECIMAL_FORMATS = {"singer.decimal", "x-singer.decimal"}
_ROOMY_SCALE = 18  # leaves 20 whole digits
MAX_NESTING = 30  # deeper values are JSON; Arrow's file format stops at 64 levels
_MAX_FIELDS = 100_000  # references can multiply a small schema


@dataclass(frozen=True)
class TypeChoices:
    """What the settings say about a stream's column types."""

    keys: Collection[str] = ()
    decimal_numbers: bool = False
    text_widths: bool = False
    chosen: Mapping[str, t.Type] = field(default_factory=dict)  # by dotted path
    excluded: Container[t.FieldPath] = ()

    def is_key(self, path: t.FieldPath) -> bool:
        return len(path) == 1 and path[0] in self.keys


def declared_row(root: Node, choices: TypeChoices) -> t.Struct:
    """Return the fields in the schema's order, not yet named."""
    return _TypeChooser(choices).struct(root.parts(), (), 0)


def declared_type(node: Node, choices: TypeChoices, path: t.FieldPath) -> t.Type:
    """Return the type of the field at `path`, were it described by `node`."""
    return _TypeChooser(choices).field([node], path, len(path) - 1).type


def sized_decimal(format_: str | None) -> t.Numeric | None:
    """Return the type that a format such as `decimal(12,2)` names."""
    if format_ is None or not format_.startswith("decimal("):
        return None
    try:
        type_ = t.parse_type(format_)
    except ValueError:
        return None
    return type_ if isinstance(type_, t.Numeric) else None


class _TypeChooser:
    def __init__(self, choices: TypeChoices) -> None:
        self._choices = choices
        self._fields = 0

    def struct(self, parts: list[Node], path: t.FieldPath, depth: int) -> t.Struct:
        declarations: dict[str, list[Node]] = {}
        for part in parts:
            for name, node in part.properties.items():
                if (*path, name) not in self._choices.excluded:
                    declarations.setdefault(name, []).append(node)
        self._fields += len(declarations)
        if self._fields > _MAX_FIELDS:
            raise SchemaError(f"it declares more than {_MAX_FIELDS:,} fields")
        return t.Struct(tuple(self.field(nodes, (*path, name), depth) for name, nodes in declarations.items()))

    def field(self, nodes: list[Node], path: t.FieldPath, depth: int) -> t.Field:
        type_ = self._choices.chosen.get(".".join(path)) or self._type(nodes, path, depth + 1)
        if self._choices.is_key(path) and isinstance(type_, t.Struct | t.List):
            type_ = t.Json()
        description = next((part.description for node in nodes for part in node.parts() if part.description), None)
        return t.Field(path[-1], type_, description=description)

    def _type(self, nodes: list[Node], path: t.FieldPath, depth: int) -> t.Type:
        """Choose the one type for a value that any of `nodes` describes."""
        parts = [part for node in nodes for part in node.parts()]
        if depth > MAX_NESTING or any(part.recursive for part in parts):
            return t.Json()
        kinds = frozenset().union(*(node.kinds for node in nodes if node.kinds != KINDS)) - {"null"}
        if not kinds and any(part.properties for part in parts):
            kinds = frozenset({"object"})
        formats = {part.format for part in parts}
        if kinds and kinds <= {"string", "number", "integer"}:
            if sized := next(filter(None, (sized_decimal(part.format) for part in parts)), None):
                return t.Numeric(sized.precision, sized.scale, takes_text="string" in kinds)
            if formats & DECIMAL_FORMATS:
                return t.Numeric(t.MAX_PRECISION, _scale(parts) or t.DEFAULT_SCALE, takes_text=True)
        match sorted(kinds):
            case ["object"]:
                struct = self.struct(parts, path, depth)
                return struct if struct.fields else t.Json()
            case ["array"] if not any(part.prefix_items for part in parts):
                item = self._type([part.items for part in parts if part.items], path, depth + 1)
                return item if isinstance(item, t.Json) else t.List(item)
            case ["boolean"]:
                return t.Boolean()
            case ["integer"]:
                return t.Numeric(t.MAX_PRECISION, 0) if _passes_64_bits(parts) else t.Integer()
            case ["integer", "number"]:
                exact = self._choices.decimal_numbers or self._choices.is_key(path)
                scale = _scale(parts) or (t.DEFAULT_SCALE if exact else 0)
                return t.Numeric(t.MAX_PRECISION, scale) if scale else t.Double()
            case ["string"]:
                return self._string(parts)
            case ["integer", "string"] | ["integer", "number", "string"]:
                return t.Text(takes_numbers=True)
        return t.Json()

    def _string(self, parts: list[Node]) -> t.Type:
        formats = {part.format for part in parts if part.format}
        if "date-time" in formats:
            return t.Timestamp()
        branches = [branch for part in parts for branches in part.choices.values() for branch in branches]
        also_plain = any("string" in b.kinds and not any(part.format for part in b.parts()) for b in branches)
        if formats in ({"date"}, {"time"}) and not also_plain:
            return t.Date() if "date" in formats else t.Time()
        widths = _limits(parts, "maxLength") if self._choices.text_widths else []
        return t.Text(max(1, *map(int, widths)) if widths else None)


def _limits(parts: list[Node], *keywords: str) -> list[Decimal]:
    return [part.limits[keyword] for part in parts for keyword in keywords if keyword in part.limits]


def _passes_64_bits(parts: list[Node]) -> bool:
    inclusive = _limits(parts, "minimum", "maximum")
    exclusive = _limits(parts, "exclusiveMinimum", "exclusiveMaximum")
    return any(not t.INT64_MIN <= bound <= t.INT64_MAX for bound in inclusive) or any(
        not t.INT64_MIN - 1 <= bound <= t.INT64_MAX + 1 for bound in exclusive
    )


def _scale(parts: list[Node]) -> int:
    """Return the scale that `multipleOf` asks for, as far as the whole digits leave room; 0 without one."""
    scale = max(map(fraction_digits, _limits(parts, "multipleOf")), default=0)
    room = 0
    if _limits(parts, "minimum", "exclusiveMinimum") and _limits(parts, "maximum", "exclusiveMaximum"):
        whole = [bound.adjusted() + 1 if bound else 0 for bound in _limits(parts, "minimum", "maximum")]
        for bound in _limits(parts, "exclusiveMinimum", "exclusiveMaximum"):
            never_reached = not any(bound.as_tuple().digits[1:]) and bound.as_tuple().digits[0] == 1
            whole.append(bound.adjusted() + 1 - never_reached if bound else 0)
        room = t.MAX_PRECISION - max(0, *whole)
    return min(scale, max(_ROOMY_SCALE, room))
