"""From a partition's bounds to scopes that hold all its rows, and from those to SQL."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal

from tapgate.core.scopes import FieldScope, Range, Values
from tapgate.schema.scalars import NUMBER_TEXT
from tapgate.sources.database.postgres.connection import quoted

_LITERAL = r"'(?:[^']|'')*'|[^\s,()']+"
_LISTED = rf"\(((?:(?:{_LITERAL})(?:, )?)++)\)"
_LIST = re.compile(rf"FOR VALUES IN {_LISTED}")
_RANGE = re.compile(rf"FOR VALUES FROM {_LISTED} TO {_LISTED}")


def scopes_of(column: str, bound: str, siblings: Sequence[str]) -> list[FieldScope]:
    """Give scopes that together hold its rows, or none, as for a hash. Bounds are as Postgres prints them."""
    if bound == "DEFAULT":
        return _all_but(column, siblings)
    if found := _LIST.fullmatch(bound):
        return [_listed(column, _values(found[1]))]
    if found := _RANGE.fullmatch(bound):
        lows, highs = map(_values, found.groups())
        # With further columns, some rows at the first one's upper end belong to it.
        return [Range(column, lows[0], highs[0], without_high=len(highs) == 1)]
    return []


def _all_but(column: str, bounds: Sequence[str]) -> list[FieldScope]:
    if lists := [found[1] for found in map(_LIST.fullmatch, bounds) if found]:
        listed = _listed(column, _values(", ".join(lists)))
        return [Values(column, listed.values, or_null=not listed.or_null, all_but=True)]
    ranges = [[*_values(found[1]), *_values(found[2])] for found in map(_RANGE.fullmatch, bounds) if found]
    if not ranges or len(ranges[0]) > 2:  # a null in a further column leads to the default partition too
        return []
    are_numbers = all(NUMBER_TEXT.fullmatch(end) for ends in ranges for end in ends if end is not None)
    ranges.sort(key=lambda ends: (ends[0] is not None, Decimal(ends[0] or 0) if are_numbers else ends[0]))
    starts, stops = [None, *(high for _, high in ranges)], [*(low for low, _ in ranges), None]
    between = (Range(column, *ends, without_high=True) for ends in zip(starts, stops, strict=True))
    return [Values(column, (), or_null=True), *(gap for gap in between if gap.low != gap.high)]


def _listed(column: str, values: Sequence[str | None]) -> Values:
    return Values(column, tuple(value for value in values if value is not None), or_null=None in values)


def _values(listed: str) -> list[str | None]:
    values: list[str | None] = []
    for literal in re.findall(_LITERAL, listed):
        if literal.startswith("'"):
            values.append(literal[1:-1].replace("''", "'"))
        else:
            values.append(None if literal in ("NULL", "MINVALUE", "MAXVALUE") else literal)
    return values


def condition_of(scope: FieldScope, literal: Callable[[str], str]) -> str:
    """Spell it so that the server looks only into the partitions that may have such rows."""
    name = quoted(scope.field)
    tests = [f"{name} IS NOT NULL"]
    if isinstance(scope, Range):
        ends = ((">=", scope.low), ("<" if scope.without_high else "<=", scope.high))
        tests += [f"{name} {sign} {literal(end)}" for sign, end in ends if end is not None]
    elif scope.values:
        tests.append(f"{name} {'NOT IN' if scope.all_but else 'IN'} ({', '.join(map(literal, scope.values))})")
    elif not scope.all_but:
        tests = ["FALSE"]
    condition = f"({' AND '.join(tests)} OR {name} IS NULL)" if scope.or_null else " AND ".join(tests)
    return f"{condition} AND {condition_of(scope.inside, literal)}" if scope.inside else condition
