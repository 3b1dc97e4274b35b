"""The order of a stream's files: that of their arrival, unless their names show another beyond doubt."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from math import inf

_ISO_DATE = re.compile(
    r"(?<![0-9])(?:19|20)[0-9]{2}([-_./]?)(?:0[1-9]|1[0-2])(?:\1[0-3][0-9](?:T[0-9]{2}(?:[-_:.]?[0-9]{2})*)?)?(?![0-9])"
)
# Not 3101, 31012025 or the 01 of 31-01, which may be dates that begin with their day.
_COUNTER = re.compile(r"(?<![0-9])(?<![0-9][-_. ])(?:00[0-9]*|[0-9]{1,3}|20[0-9]{2})(?=[^0-9]*$)")

_Position = tuple[float, ...]


def file_order(
    placed: Iterable[str], unplaced: Iterable[str], new: Iterable[str], unsure: Collection[str]
) -> list[tuple[str, bool]]:
    """Put each of the others after the placed files, or before those of its series that are named later.

    Give each name with whether it is new, as a new file may have an old one's. The `unsure` old names show no order.
    """
    positions: dict[tuple[str, bool], _Position] = {}
    series: dict[tuple[str, ...], list[tuple[int, _Position]]] = defaultdict(list)
    for names, is_placed, is_new in ((placed, True, False), (unplaced, False, False), (new, False, True)):
        for name in names:
            position: _Position = (len(positions), inf)
            if (is_new or name not in unsure) and (found := _in_series(name)):
                rising, number = series[found[0]], found[1]
                at = bisect_right(rising, number, key=lambda member: member[0])
                if at < len(rising) and is_placed:  # a rename has broken the series
                    rising.clear()
                elif at < len(rising):
                    position = (*rising[at][1][:-1], *position)
                rising.insert(at, (number, position))
            positions[name, is_new] = position
    return sorted(positions, key=positions.__getitem__)


def _in_series(name: str) -> tuple[tuple[str, ...], int] | None:
    """Give what the names of a file's series share, and its number there."""
    if date := _ISO_DATE.search(name):
        return (name[: date.start()],), int(re.sub("[^0-9]", "", date[0]).ljust(20, "0"))
    if counter := _COUNTER.search(name):
        return (name[: counter.start()], name[counter.end() :]), int(counter[0])
    return None
