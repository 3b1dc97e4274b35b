"""Splits CSV text into rows of cells, and carries on after broken quoting."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tapgate.formats.text import BadRow, Row

# `backslash`: a quote within a cell is written \". `rows`: each row is quoted whole, as one cell that holds CSV.
Quoting = Literal["double", "single", "backslash", "rows", "none"]

_LONGEST_CELL = 2**27


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: Quoting = "double"
    padded: bool = False  # a space after a delimiter is no part of the cell

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Split with the `csv` module. Raises `csv.Error`."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar="'" if self.quoting == "single" else '"',
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            escapechar="\\" if self.quoting == "backslash" else None,
            skipinitialspace=self.padded,
            strict=True,
        )

    def prepared(self, line: str, *, starts_row: bool) -> str:
        """Spell a line so that the `csv` module reads what was meant."""
        if self.quoting == "backslash":  # the module would drop the one in C:\temp
            return self._escape_or_backslash.sub(lambda found: found[1] or "\\\\", line)
        if starts_row and (' "' in line or '" ' in line) and self.quoting == "double" and self.delimiter != " ":
            return self._spaces_around_quotes.sub(r"\1", line)
        return line

    @cached_property
    def _escape_or_backslash(self) -> re.Pattern[str]:
        return re.compile(rf'(\\["\\\r\n{re.escape(self.delimiter)}])|\\')

    @cached_property
    def _spaces_around_quotes(self) -> re.Pattern[str]:
        mark = re.escape(self.delimiter)
        return re.compile(rf'(?<![^{mark}]) *+("(?:[^"]|"")*+(?:"|\Z)) *+(?![^{mark}\r\n])')


def split_rows(lines: Iterable[str], dialect: Dialect, first_line: int = 1) -> Iterator[tuple[Row | BadRow, str]]:
    """Give the rows that are not blank, each with its text."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    unread = iter(lines)
    read_again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := read_again.popleft() if read_again else next(unread, ""):
            taken.append(line)
            yield dialect.prepared(line, starts_row=len(taken) == 1)

    number = first_line
    while True:
        try:
            for cells in dialect.rows(feed()):
                if dialect.quoting == "rows" and len(cells) == 1:
                    cells = next(dialect.rows(cells))
                text, first = "".join(taken).rstrip("\r\n"), number
                number += len(taken)
                taken.clear()
                if any(map(str.strip, cells)):
                    yield Row(first, number - 1, cells), text
            return
        except csv.Error:
            # A quote that is never closed swallows the lines after it, so only the first is given up.
            text = taken[0].rstrip("\r\n")
            yield BadRow(number, number, "a quote is not closed where its cell ends", text), text
            number += 1
            read_again.extendleft(reversed(taken[1:]))
            taken.clear()
