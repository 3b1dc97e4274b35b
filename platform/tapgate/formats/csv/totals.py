"""Tells a row of totals from a row of data, by its label and by adding up the rows above it."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from tapgate.formats.csv.cells import number_readings
from tapgate.formats.text import Row

_TOTAL = re.compile(
    r"(?:grand |sub)?(?:total[est]?|totaal|sum|summe|suma|gesamt(?:summe|ergebnis)?|razem|итого|合[计計])\b:?", re.I
)
_AROUND_AN_AMOUNT = " \u00a0$€£¥%"
_ROUNDING = 0.005


def is_totals(row: Row, first_rows: list[Row], above: Iterable[Row]) -> bool:
    """Tell a row such as `Total,,12.50`. `above` has every row before it, and is read only if it may be one."""
    first_rows = [other for other in first_rows if other.line < row.line]
    amounts = _amounts(row)
    label = next(cell.strip() for cell in row.record if cell.strip())
    always_filled = [all(_cell(other, at) for other in first_rows) for at in range(len(row.record))]
    has_gaps = any(filled and not _cell(row, at) for at, filled in enumerate(always_filled))
    if not amounts or not first_rows:
        return False
    if _TOTAL.match(label):
        if any(label in other.record for other in first_rows):
            return False
        is_among_numbers = all(number_readings(_cell(other, 0)) for other in first_rows) and label == _cell(row, 0)
        if not _TOTAL.fullmatch(label):
            return _adds_up(amounts, above)
        return has_gaps or is_among_numbers or _adds_up(amounts, above, or_more=True)
    has_only_amounts = {at for at, _ in amounts} == {at for at, cell in enumerate(row.record) if cell.strip()}
    lacks_first = always_filled[0] and not _cell(row, 0)
    return has_only_amounts and lacks_first and len(first_rows) > 1 and _adds_up(amounts, above)


def _adds_up(amounts: dict[tuple[int, str], float], above: Iterable[Row], or_more: bool = False) -> bool:
    """Tell whether an amount is its column's sum. `or_more` allows for a report that lists only its top rows."""
    sums: Counter[tuple[int, str]] = Counter()
    for row in above:
        if not any(_TOTAL.fullmatch(cell.strip()) for cell in row.record):  # a subtotal
            sums.update(_amounts(row))
    if or_more and all(amount >= sums[key] for key, amount in amounts.items()):
        return True
    return any(amount and math.isclose(amount, sums[key], rel_tol=_ROUNDING) for key, amount in amounts.items())


def _amounts(row: Row) -> dict[tuple[int, str], float]:
    """Give the row's numbers, by position and decimal mark."""
    return {
        (position, mark): float(number)
        for position, cell in enumerate(row.record)
        for mark, number in number_readings(cell.strip(_AROUND_AN_AMOUNT)).items()
    }


def _cell(row: Row, position: int) -> str:
    return row.record[position].strip() if position < len(row.record) else ""
