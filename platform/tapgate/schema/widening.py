"""Widen a column of numbers, so that it takes those of another type and still holds every one that it has."""

from collections.abc import Callable
from decimal import Decimal

from tapgate.schema import types as t

EXACT_IN_A_DOUBLE = 2**53

_INTEGERS = t.Numeric(19, 0)
_ANY_NUMBER = t.Numeric(t.MAX_PRECISION, 18)  # stands in for a double where that would round what is stored


def widened(column: t.Type, offered: t.Type, largest: Callable[[], Decimal]) -> t.Type:
    """Give the wider type, or `column` where there is none.

    `largest` gives the magnitude of the column's largest value. It is asked only where the types leave a doubt.
    """
    if isinstance(column, t.List) and isinstance(offered, t.List):
        return t.List(widened(column.item, offered.item, largest))
    if column == offered or not isinstance(column, t.Integer | t.Numeric):
        return column
    if isinstance(column, t.Integer) and isinstance(offered, t.Double) and largest() <= EXACT_IN_A_DOUBLE:
        return offered
    old = column if isinstance(column, t.Numeric) else _INTEGERS
    new = _INTEGERS if isinstance(offered, t.Integer) else _ANY_NUMBER if isinstance(offered, t.Double) else offered
    if not isinstance(new, t.Numeric):
        return column
    scale = max(old.scale, new.scale)
    if old.precision - old.scale + scale > t.MAX_PRECISION:  # the fraction takes only digits that no value uses
        scale = min(scale, t.MAX_PRECISION - max(0, largest().adjusted() + 1))
    whole = max(old.precision - old.scale, new.precision - new.scale)
    precision, scale = min(t.MAX_PRECISION, whole + scale), max(scale, old.scale)
    if isinstance(column, t.Integer) and not scale and new.precision < _INTEGERS.precision:
        return column
    return t.Numeric(precision, scale, old.takes_text or new.takes_text)


def innermost(type_: t.Type) -> t.Type:
    return innermost(type_.item) if isinstance(type_, t.List) else type_


def is_made_text(before: t.Type, after: t.Type) -> bool:
    """Tell whether integers become text, which every destination spells alike."""
    return isinstance(before, t.Integer) and isinstance(after, t.Text)


def is_widening(before: t.Type | None, after: t.Type | None) -> bool:
    """Tell whether a column that is not rebuilt has changed from one type of numbers to another, or to text."""
    if before is None or after is None or t.describe(before) == t.describe(after):
        return False
    if is_made_text(before, after):
        return True
    return isinstance(innermost(before), t.Integer | t.Numeric) and isinstance(innermost(after), t.Numeric | t.Double)
