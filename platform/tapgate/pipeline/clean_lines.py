"""The lines that took a fast lane, kept until the lane has said whether any must be read again."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby


class CleanLines:
    """Joined, so that the lines' own memory is used again while it is in the processor's cache."""

    def __init__(self) -> None:
        self._firsts: list[int] = []
        self._runs: list[bytes] = []

    def add(self, first: int, joined: bytes) -> None:
        """Lines with consecutive sequence numbers, and one or more newlines between them."""
        self._firsts.append(first)
        self._runs.append(joined)

    def numbered(self, numbers: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        for place, in_run in groupby(sorted(numbers), lambda number: bisect_right(self._firsts, number) - 1):
            lines = [line for line in io.BytesIO(self._runs[place]).readlines() if len(line) > 1]
            yield from ((number, lines[number - self._firsts[place]]) for number in in_run)
