"""The description of a JSON Schema."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from tapgate.schema import types as t
from tapgate.schema.description import NO_DEFAULT, Array, FieldShape, Leaf, Map, Numbers, RecordShape, Shape
from tapgate.schema.jsonschema import logic
from tapgate.schema.jsonschema.logic import Formula
from tapgate.schema.jsonschema.nodes import KINDS, Node, SchemaError
from tapgate.schema.jsonschema.to_row import DECIMAL_FORMATS, sized_decimal
from tapgate.schema.jsonschema.vocabulary import BOUNDS
from tapgate.schema.scalars import fraction_digits
from tapgate.schema.sizing import integer_leaf, whole_digits
from tapgate.schema.values import is_unicode, printable

_JSON = Leaf(t.Json())
_NUMBER = frozenset({"integer", "number"})
_TIMES: dict[str, t.Type] = {"date": t.Date(), "time": t.Time(), "date-time": t.Timestamp()}
_FLOAT_LIMIT = 2**60
_DOUBLE_DIGITS = 15
_MOST_RECORDS = 20_000


def describe_json_schema(root: Node, name: str, numbers: Numbers = "float") -> Shape:
    """Describe a JSON Schema. `name` is for a root without a title."""
    describer = _JsonSchemaDescriber(numbers)
    try:
        formula = describer.expanded(root)
        if (kinds := logic.allowed_kinds(formula)) is not None and kinds <= {"null"}:
            raise SchemaError("it allows no value but null")
        shape, _ = describer.shape(formula, name)
        describer.finish()
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    return shape


def _hinted(node: Node) -> frozenset[str]:
    """Guess the kinds that a schema without a `type` was written for."""
    if (stated := logic.own_kinds(node)) is not None:
        return stated
    hints = {
        "object": node.properties or node.other_properties,
        "array": node.items or node.prefix_items,
        "string": node.format in _TIMES or "contentEncoding" in node.raw,
        "number": any(bound in node.limits for bound in BOUNDS),
    }
    return frozenset(kind for kind, hint in hints.items() if hint)


def _first(formula: Formula, keyword: str) -> str | None:
    found = (node.raw.get(keyword) for node in logic.nodes(formula))
    return next((printable(text) for text in found if text and isinstance(text, str)), None)


def _name(formula: Formula, otherwise: str) -> str:
    defined = unquote((_first(formula, "$ref") or "").rpartition("/")[2]).lstrip("#")
    return _first(formula, "title") or defined or otherwise


def _default(formula: Formula) -> Any:
    return next((node.raw["default"] for node in logic.nodes(formula) if "default" in node.raw), NO_DEFAULT)


def _agreed(formula: Formula, own: Callable[[Node], Any]) -> Any:
    """Return what every branch says."""
    return logic.fold(formula, own, lambda said: said[0], lambda said: said[0] if len(set(said)) == 1 else "")


def _required(formula: Formula) -> set[str]:
    found: set[str] | None = logic.fold(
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
        return logic.expanded(node, self._expanded)

    def finish(self) -> None:
        for record, formula in self._waiting:
            if len(self._waiting) > _MOST_RECORDS:
                raise SchemaError(f"it describes more than {_MOST_RECORDS:,} kinds of object")
            required = _required(formula)
            names = dict.fromkeys(name for node in logic.nodes(formula) for name in node.properties)
            record.members = [self._member(formula, name, name in required) for name in names]

    def _member(self, parent: Formula, name: str, required: bool) -> FieldShape:
        formula = self._inside(parent, lambda node: [node.properties.get(name)]) or logic.ANYTHING
        shape, nullable = self.shape(formula, name)
        # A description behind a reference is the type's.
        own = next(logic.nodes(formula), None)
        doc = own and own.description if isinstance(shape, RecordShape) else _first(formula, "description")
        return FieldShape(name, shape, required, nullable, _default(formula), doc or None)

    def _inside(self, formula: Formula, pick: Callable[[Node], list[Node | None]]) -> Formula | None:
        def picked(node: Node) -> Formula | None:
            found = [self.expanded(child) for child in pick(node) if child]
            if not found:
                return None
            return found[0] if len(found) == 1 else logic.group(True, found)

        return logic.inside(formula, picked)[0]

    def shape(self, formula: Formula, name: str) -> tuple[Shape, bool]:
        """Return a schema's shape, and whether it may be null."""
        for node in logic.nodes(formula):
            if (stated := node.raw.get("type")) is not None and node.own_kinds == KINDS:
                named = stated if isinstance(stated, list) else [stated]
                if unknown := [
                    type_name for type_name in named if not isinstance(type_name, str) or type_name not in KINDS
                ]:
                    raise SchemaError(f"`{name}` has the type {unknown[0]!r}, which JSON Schema does not have")
        if (stated_kinds := logic.allowed_kinds(formula)) is None:
            stated_kinds = frozenset().union(*map(_hinted, logic.nodes(formula)))
        if not (kinds := stated_kinds - {"null"}):
            return _JSON, True
        return self._of_kinds(logic.only(formula, kinds), kinds, name), "null" in stated_kinds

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
        if kinds == {"object"} and any(node.properties for node in logic.nodes(formula)):
            return self._record(formula, name)
        if kinds == {"object"} and not any(node.pattern_properties for node in logic.nodes(formula)):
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
        key = logic.keeping(formula, lambda node: node.properties or node.required)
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
    values = logic.fold(
        formula,
        logic.listed_values,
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

        return logic.fold(formula, own, tightest, loosest) if any(it.limits for it in logic.nodes(formula)) else None

    return side("minimum", max, min, 1), side("maximum", min, max, -1)


def _integer(formula: Formula) -> Leaf:
    return integer_leaf(*_bounds(formula, whole=True))


def _step_scale(formula: Formula) -> int | None:
    def own(node: Node) -> int | None:
        return fraction_digits(node.limits["multipleOf"]) if "multipleOf" in node.limits else None

    scale: int | None = logic.fold(formula, own, min, max)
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
