"""The description of a JSON Schema."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias
from urllib.parse import unquote

from tapgate.schema import types as t
from tapgate.schema.description import (
    NO_DEFAULT,
    Array,
    FieldShape,
    Leaf,
    Map,
    Numbers,
    RecordShape,
    Shape,
    integer_leaf,
    whole_digits,
)
from tapgate.schema.jsonschema.nodes import KINDS, Node, SchemaError
from tapgate.schema.jsonschema.to_row import DECIMAL_FORMATS, sized_decimal
from tapgate.schema.jsonschema.vocabulary import BOUNDS, allows
from tapgate.schema.scalars import fraction_digits
from tapgate.schema.values import is_unicode, printable

_JSON = Leaf(t.Json())
_NUMBER = frozenset({"integer", "number"})
_TIMES: dict[str, t.Type] = {"date": t.Date(), "time": t.Time(), "date-time": t.Timestamp()}
_FLOAT_LIMIT = 2**60
_DOUBLE_DIGITS = 15
_MOST_RECORDS = 20_000


# A JSON Schema as a formula over the schemas' own keywords, so that choices can be merged into one shape.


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


# The description of a JSON Schema.


def describe_json_schema(root: Node, name: str, numbers: Numbers = "double") -> Shape:
    """Describe a JSON Schema. `name` is for a root without a title."""
    describer = _JsonSchemaDescriber(numbers)
    try:
        formula = describer.expanded(root)
        if (kinds := allowed_kinds(formula)) is not None and kinds <= {"null"}:
            raise SchemaError("it allows no value but null")
        shape, _ = describer.shape(formula, name)
        describer.finish()
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    return shape


def _hinted(node: Node) -> frozenset[str]:
    """Guess the kinds that a schema without a `type` was written for."""
    if (stated := own_kinds(node)) is not None:
        return stated
    hints = {
        "object": node.properties or node.other_properties,
        "array": node.items or node.prefix_items,
        "string": node.format in _TIMES or "contentEncoding" in node.raw,
        "number": any(bound in node.limits for bound in BOUNDS),
    }
    return frozenset(kind for kind, hint in hints.items() if hint)


def _first(formula: Formula, keyword: str) -> str | None:
    found = (node.raw.get(keyword) for node in nodes(formula))
    return next((printable(text) for text in found if text and isinstance(text, str)), None)


def _name(formula: Formula, otherwise: str) -> str:
    defined = unquote((_first(formula, "$ref") or "").rpartition("/")[2]).lstrip("#")
    return _first(formula, "title") or defined or otherwise


def _default(formula: Formula) -> Any:
    return next((node.raw["default"] for node in nodes(formula) if "default" in node.raw), NO_DEFAULT)


def _agreed(formula: Formula, own: Callable[[Node], Any]) -> Any:
    """Return what every branch says."""
    return fold(formula, own, lambda said: said[0], lambda said: said[0] if len(set(said)) == 1 else "")


def _required(formula: Formula) -> set[str]:
    found: set[str] | None = fold(
        formula, lambda node: set(node.required), lambda all_: set.union(*all_), lambda any_: set.intersection(*any_)
    )
    return found or set()


class _JsonSchemaDescriber:
    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._expanded: dict[Node, Formula] = {}
        self._records: dict[Formula, RecordShape] = {}
        self._waiting: list[tuple[RecordShape, Formula]] = []
        self._open: set[Formula] = set()

    def expanded(self, node: Node) -> Formula:
        return expanded(node, self._expanded)

    def finish(self) -> None:
        for record, formula in self._waiting:
            if len(self._waiting) > _MOST_RECORDS:
                raise SchemaError(f"it describes more than {_MOST_RECORDS:,} kinds of object")
            required = _required(formula)
            names = dict.fromkeys(name for node in nodes(formula) for name in node.properties)
            record.members = [self._member(formula, name, name in required) for name in names]

    def _member(self, parent: Formula, name: str, required: bool) -> FieldShape:
        formula = self._inside(parent, lambda node: [node.properties.get(name)]) or ANYTHING
        shape, nullable = self.shape(formula, name)
        # A description behind a reference is the type's.
        own = next(nodes(formula), None)
        doc = own and own.description if isinstance(shape, RecordShape) else _first(formula, "description")
        return FieldShape(name, shape, required, nullable, _default(formula), doc or None)

    def _inside(self, formula: Formula, pick: Callable[[Node], list[Node | None]]) -> Formula | None:
        def picked(node: Node) -> Formula | None:
            found = [self.expanded(child) for child in pick(node) if child]
            if not found:
                return None
            return found[0] if len(found) == 1 else group(True, found)

        return inside(formula, picked)[0]

    def shape(self, formula: Formula, name: str) -> tuple[Shape, bool]:
        """Return a schema's shape, and whether it may be null."""
        for node in nodes(formula):
            if (stated := node.raw.get("type")) is not None and node.own_kinds == KINDS:
                named = stated if isinstance(stated, list) else [stated]
                if unknown := [
                    type_name for type_name in named if not isinstance(type_name, str) or type_name not in KINDS
                ]:
                    raise SchemaError(f"`{name}` has the type {unknown[0]!r}, which JSON Schema does not have")
        if (stated_kinds := allowed_kinds(formula)) is None:
            stated_kinds = frozenset().union(*map(_hinted, nodes(formula)))
        if not (kinds := stated_kinds - {"null"}):
            return _JSON, True
        return self._of_kinds(only(formula, kinds), kinds, name), "null" in stated_kinds

    def _of_kinds(self, formula: Formula, kinds: frozenset[str], name: str) -> Shape:
        if kinds <= _NUMBER | {"string"}:
            format_ = _agreed(formula, lambda node: node.format)
            if exact := sized_decimal(format_):
                return Leaf(t.Numeric(exact.precision, exact.scale, takes_text="string" in kinds))
            if format_ in DECIMAL_FORMATS:
                return Leaf(t.Numeric(t.MAX_PRECISION, _step_scale(formula) or t.DEFAULT_SCALE, takes_text=True))
            if kinds == {"string"}:
                return _string(formula, format_, name)
            if "string" in kinds:
                return Leaf(t.Text(takes_numbers=True))
            return _number(formula, self._numbers) if "number" in kinds else _integer(formula)
        if kinds == {"object"} and any(node.properties for node in nodes(formula)):
            return self._record(formula, name)
        if kinds == {"object"} and not any(node.pattern_properties for node in nodes(formula)):
            return self._container(Map, self._inside(formula, lambda node: [node.other_properties]), name)
        if kinds == {"array"}:
            return self._container(Array, self._inside(formula, lambda node: [*node.prefix_items, node.items]), name)
        return Leaf(t.Boolean()) if kinds == {"boolean"} else _JSON

    def _container(self, kind: type[Array | Map], items: Formula | None, name: str) -> Shape:
        if items is None or items in self._open:  # Avro can recur only through a record
            return _JSON
        self._open.add(items)
        item, nullable = self.shape(items, name)
        self._open.remove(items)
        return _JSON if item == _JSON else kind(item, nullable)

    def _record(self, formula: Formula, name: str) -> RecordShape:
        key = keeping(formula, lambda node: node.properties or node.required)
        if key not in self._records:
            closed = isinstance(key, Node) and key.closed and not key.pattern_properties
            doc = _first(key, "description") or _first(formula, "description")
            self._records[key] = RecordShape(_name(formula, name), doc, closed=closed)
            self._waiting.append((self._records[key], key))
        return self._records[key]


def _string(formula: Formula, format_: str | None, name: str) -> Leaf:
    if format_ in _TIMES:
        return Leaf(_TIMES[format_])
    if (encoding := _agreed(formula, lambda node: _first(node, "contentEncoding"))) in ("base16", "base64"):
        return Leaf(t.Text(), encoding=encoding)
    values = fold(
        formula,
        listed_values,
        lambda lists: [value for value in lists[0] if all(value in choices for choices in lists)],
        lambda lists: [value for choices in lists for value in choices],
    )
    symbols = tuple(dict.fromkeys(value for value in values or () if isinstance(value, str)))
    if not symbols or not all(symbol and is_unicode(symbol) for symbol in symbols):
        return Leaf(t.Text())
    default = _default(formula)
    return Leaf(t.Text(), symbols=symbols, fallback=default if default in symbols else None, name=_name(formula, name))


def _bounds(formula: Formula, whole: bool) -> tuple[Any, Any]:
    def side(keyword: str, tightest: Any, loosest: Any, step: int) -> Any:
        def own(node: Node) -> Any:
            inclusive, exclusive = node.limits.get(keyword), node.limits.get(f"exclusive{keyword.title()}")
            whole_digits(inclusive, exclusive)
            if whole:
                inward, outward = (math.ceil, math.floor)[::step]
                inclusive = None if inclusive is None else inward(inclusive)
                exclusive = None if exclusive is None else outward(exclusive) + step
            return tightest((bound for bound in (inclusive, exclusive) if bound is not None), default=None)

        return fold(formula, own, tightest, loosest) if any(it.limits for it in nodes(formula)) else None

    return side("minimum", max, min, 1), side("maximum", min, max, -1)


def _integer(formula: Formula) -> Leaf:
    return integer_leaf(*_bounds(formula, whole=True))


def _step_scale(formula: Formula) -> int | None:
    def own(node: Node) -> int | None:
        return fraction_digits(node.limits["multipleOf"]) if "multipleOf" in node.limits else None

    scale: int | None = fold(formula, own, min, max)
    return scale


def _number(formula: Formula, numbers: Numbers) -> Leaf:
    bounds: tuple[Decimal, ...] = _bounds(formula, whole=False)
    if None in bounds:
        return Leaf(t.Double())
    whole, written = whole_digits(*bounds), max(map(fraction_digits, bounds))
    scale = _step_scale(formula)
    # Bounds say little about the fraction, unless they are spelt with more digits than a double has.
    if scale is None and written and whole + written > _DOUBLE_DIGITS and whole:
        scale = written
    stated = None if scale is None else t.Numeric(max(1, whole + scale), scale)
    if numbers == "decimal":
        scale = max(written, t.DEFAULT_SCALE)
        return Leaf(stated or t.Numeric(whole + scale, scale))
    is_moderate = all(not bound or 1 / _FLOAT_LIMIT <= abs(bound) <= _FLOAT_LIMIT for bound in bounds)
    return Leaf(t.Double(), narrow=numbers == "float" and is_moderate, digits=stated)
