"""The type of a number, from its limits. A bound on one side alone never makes a type smaller."""

from decimal import Decimal

from tapgate.schema import types as t
from tapgate.schema.description import Leaf
from tapgate.schema.jsonschema.nodes import SchemaError

_MOST_DIGITS = 1000


def whole_digits(*bounds: Decimal | int | None) -> int:
    digits = max([0, *(Decimal(bound).adjusted() + 1 for bound in bounds if bound)])
    if digits > _MOST_DIGITS:
        raise SchemaError(f"it bounds a number at more than {_MOST_DIGITS:,} digits. Remove that bound")
    return digits


def integer_leaf(low: int | None, high: int | None) -> Leaf:
    """Choose the type of an integer from its bounds. Both bounds are inclusive."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if len(bounds) == 2 and all(-(2**31) <= bound < 2**31 for bound in bounds):
        return Leaf(t.Integer(), narrow=True)
    if all(t.INT64_MIN <= bound <= t.INT64_MAX for bound in bounds):
        return Leaf(t.Integer())
    digits = whole_digits(*bounds)
    return Leaf(t.Numeric(digits if len(bounds) == 2 else max(digits, t.MAX_PRECISION), 0))
