"""Counts of days and of parts of a second, and unscaled decimals, as values that msgspec writes exactly.

A count that no date or time stands for is given back as it is, and is then a misfit like any other.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec

from tapgate.schema import types as t
from tapgate.schema.description import Leaf

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_DATE = _EPOCH.date()
_DAY, _MILLISECOND, _MICROSECOND = timedelta(days=1), timedelta(milliseconds=1), timedelta(microseconds=1)

# Each takes further arguments, unused, as fastavro passes a reader the schemas too.
Reader = Callable[..., Any]


def _since(epoch: Any, unit: timedelta) -> Reader:
    def read(count: int, _writer: Any = None, _reader: Any = None) -> Any:
        try:
            return epoch + unit * count
        except OverflowError:
            return count

    return read


def _time_of_day(unit: timedelta) -> Reader:
    most = _DAY // unit
    return lambda count, *_: (_EPOCH + unit * count).time() if 0 <= count < most else count


def temporal_reader(leaf: Leaf) -> Reader:
    unit = _MILLISECOND if leaf.millis else _MICROSECOND
    if isinstance(leaf.type, t.Date):
        return _since(_EPOCH_DATE, _DAY)
    return _time_of_day(unit) if isinstance(leaf.type, t.Time) else _since(_EPOCH, unit)


def decimal_value(data: bytes, precision: int, scale: int) -> str | msgspec.Raw:
    """Spell an unscaled decimal as a number, or as text where no decimal column is that wide."""
    text = f"{Decimal(f'{int.from_bytes(data, signed=True)}e{-scale}'):f}"
    return text if precision > t.MAX_PRECISION else msgspec.Raw(text.encode())


moment_of_millis = _since(_EPOCH, _MILLISECOND)
