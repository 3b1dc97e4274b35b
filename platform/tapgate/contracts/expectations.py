"""What the rules ask of one place in a record, and which values of a column are sure to meet it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.rules import Broken, Rules, is_bare, property_schemas
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, as_mask
from tapgate.schema.jsonschema.nodes import Node
from tapgate.schema.scalars import fraction_digits
from tapgate.schema.values import is_unicode

Limit = tuple[str, Any]  # a keyword and its value

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_MARGIN = 1e-12  # far more than turning a number into a double can move it


class UndecidableError(Exception):
    """The rules here can only be checked value by value."""


@dataclass(frozen=True)
class Expectations:
    path: t.FieldPath = ()
    schemas: tuple[tuple[Rules, Node, t.Type], ...] = ()  # each with the type that it declares

    @staticmethod
    def of_record(all_rules: list[Rules]) -> "Expectations":
        """Raise `UndecidableError` where a rule looks at several fields at once."""
        expected = Expectations((), tuple((rules, rules.root, rules.row) for rules in all_rules)).flattened("object")
        expected.limits()
        return expected

    def broken(self, value: Any) -> Iterator[Broken]:
        for rules, node, declared in self.schemas:
            yield from rules.broken_at(node, value, declared, self.path)

    def declares_another_type(self, column: t.Type) -> bool:
        return any(type(declared) is not type(column) for _, _, declared in self.schemas)

    @property
    def is_only_a_type(self) -> bool:
        return all(is_bare(node) for _, node, _ in self.flattened(None).schemas)

    def flattened(self, kind: str | None) -> "Expectations":
        """List the schemas that must all hold for an object or an array. For None, list enough to prove a scalar."""
        parts = ((rules, part, declared) for rules, node, declared in self.schemas for part in _parts(node, kind))
        return Expectations(self.path, tuple(parts))

    def limits(self, *known: str) -> list[Limit]:
        limits = [limit for _, node, _ in self.schemas for limit in node.limits.items()]
        if any(keyword not in known for keyword, _ in limits):
            raise UndecidableError
        return limits

    def required(self) -> list[str]:
        names = ((rules, name) for rules, node, _ in self.schemas for name in node.required)
        return list(dict.fromkeys(name for rules, name in names if not rules.is_exempt((*self.path, name))))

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


def _parts(node: Node, kind: str | None) -> list[Node]:
    if node.negated or node.condition or node.dependents or node.property_names or node.contains or node.prefix_items:
        raise UndecidableError
    parts = [node, *(inner for part in node.all_of for inner in _parts(part, kind))]
    for keyword, branches in node.choices.items():
        possible = [branch for branch in branches if (kind in branch.kinds if kind else branch.kinds != {"null"})]
        # A scalar that meets all the alternatives of anyOf meets one. Inside an object, that would find false faults.
        if len(possible) > 1 and (kind or keyword == "oneOf"):
            raise UndecidableError
        parts += [inner for branch in possible for inner in _parts(branch, kind)]
    return parts


def meets_text_limit(texts: pa.Array, keyword: str, limit: Any) -> Mask:
    match keyword:
        case "minLength":
            return np.greater_equal(_lengths(texts), int(limit))
        case "maxLength":
            return np.less_equal(_lengths(texts), int(limit))
        case "pattern":  # Python's `re`, as Arrow's has another dialect
            distinct = texts.dictionary_encode()
            matches = pa.array([bool(limit.search(text)) for text in distinct.dictionary.to_pylist()], pa.bool_())
            return as_mask(matches.take(distinct.indices))
    allowed = [value for value in _choices(keyword, limit) if type(value) is str and is_unicode(value)]
    return as_mask(pc.is_in(texts, pa.array(allowed, pa.string())))


def _lengths(texts: pa.Array) -> npt.NDArray[np.float64]:
    """Give NaN for a null, which meets no limit."""
    lengths: npt.NDArray[np.float64] = pc.utf8_length(texts).to_numpy(zero_copy_only=False)
    return lengths


def meets_number_limit(numbers: pa.Array, keyword: str, limit: Any) -> Mask:
    is_integer = pa.types.is_integer(numbers.type)
    if keyword in _BOUNDS:
        return _within_integers(numbers, keyword, limit) if is_integer else _well_within(numbers, keyword, limit)
    if keyword == "multipleOf":
        return _are_multiples(numbers, limit)
    if not is_integer:
        raise UndecidableError
    allowed = [value for value in _choices(keyword, limit) if type(value) is int and abs(value) <= t.INT64_MAX]
    return as_mask(pc.is_in(numbers, pa.array(allowed, pa.int64())))


def _choices(keyword: str, limit: Any) -> list[Any]:
    if keyword not in ("enum", "const"):
        raise UndecidableError
    return list(limit) if keyword == "enum" else [limit]


def _within_integers(numbers: pa.Array, keyword: str, limit: Decimal) -> Mask:
    bound = max(Decimal(-(2**64)), min(limit, Decimal(2**64)))
    low, high = t.INT64_MIN, t.INT64_MAX
    if "inimum" in keyword:
        low = max(low, math.ceil(bound) if keyword == "minimum" else math.floor(bound) + 1)
    else:
        high = min(high, math.floor(bound) if keyword == "maximum" else math.ceil(bound) - 1)
    if low > high:
        raise UndecidableError
    return as_mask(pc.and_(pc.greater_equal(numbers, low), pc.less_equal(numbers, high)))


def _well_within(numbers: pa.Array, keyword: str, limit: Decimal) -> Mask:
    """Leave in doubt a number so near the bound that a double cannot tell. Zero is always exact."""
    side = 1 if "inimum" in keyword else -1
    doubles, bound = side * numbers.cast(pa.float64()).to_numpy(zero_copy_only=False), side * float(limit)
    is_within: Mask = doubles > bound + abs(bound) * _MARGIN
    return is_within | (doubles == 0) if limit == 0 and not keyword.startswith("exclusive") else is_within


def _are_multiples(numbers: pa.Array, step: Decimal) -> Mask:
    digits = fraction_digits(step)
    if pa.types.is_floating(numbers.type) or step != Decimal(f"1e-{digits}"):
        raise UndecidableError
    if pa.types.is_integer(numbers.type) or numbers.type.scale <= digits:
        return np.ones(len(numbers), bool)
    return as_mask(pc.equal(pc.round(numbers, digits, "towards_zero"), numbers))
