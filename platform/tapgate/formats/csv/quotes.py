"""Tells how a CSV file uses quotes."""

import re
from collections.abc import Iterator

from tapgate.formats.csv.rows import Dialect, Quoting, split_rows
from tapgate.formats.text import BadRow, TextFile, UnreadableFile


def possible_quotings(lines: list[str], delimiter: str) -> Iterator[Quoting]:
    """Give each kind that these lines show a sign of, the likeliest first."""
    mark = re.escape(delimiter)
    if any(re.fullmatch(rf"'[^']*'(?:{mark} ?'[^']*')+\s*", line) for line in lines[:1]):
        yield "single"
    yield "double"
    if delimiter != "\\" and any('\\"' in line or f"\\{delimiter}" in line for line in lines):
        yield "backslash"
    if any(re.match(rf'"(?:""|[^"]*{mark}(?! ))', line) for line in lines):
        yield "rows"


def quotes_are_text(file: TextFile, dialect: Dialect, width: int) -> bool:
    """Tell from the whole file whether its writer never quotes, as many that write tabs or bars do.

    Raises `UnreadableFile` where some rows say so and others deny it.
    """
    delimiter = dialect.delimiter
    if delimiter in ",; " or width == 1 or not any('"' in line for line in file.lines()):
        return False
    quotes_cells = has_loose_quote = False
    swallowing_line = None
    for row, text in split_rows(file.lines(), dialect):
        if '"' not in text:
            continue
        lines_are_rows = all(line.count(delimiter) == width - 1 for line in re.split(r"[\r\n]+", text))
        if isinstance(row, BadRow):
            has_loose_quote |= lines_are_rows
        elif row.last_line > row.line and lines_are_rows:
            swallowing_line = swallowing_line or row.line
        elif not lines_are_rows or any('"' in cell and cell not in text for cell in row.record):
            quotes_cells = True  # around a delimiter, a line break or a doubled quote
    if swallowing_line and quotes_cells:
        raise UnreadableFile(
            f"a quote at line {swallowing_line} may be text, or may begin a cell of several lines. "
            "Set the stream's `quoting` to none or double"
        )
    return not quotes_cells and (has_loose_quote or swallowing_line is not None)
