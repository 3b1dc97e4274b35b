"""Plain text for the terminal. Names and values come from sources, so none may act as an escape sequence."""

import sys
import unicodedata
from collections.abc import Collection, Sequence
from typing import TextIO

from tapgate.core.errors import TapgateError

_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def one_line(text: str) -> str:
    """Return the text with control characters spelt as escapes."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSEEN else char for char in text)


def lines(text: str) -> str:
    return "\n".join(one_line(line) for line in text.replace("\t", "    ").split("\n"))


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(lines(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def show_error(error: TapgateError) -> None:
    say(f"Error: {error}", sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Align rows as lines. Columns are right-aligned but for those numbered in `left`."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - _width(cell))
        return cell + padding if index in left else padding + cell

    return ["  ".join(padded(*numbered_cell) for numbered_cell in enumerate(row)).rstrip() for row in cells]


def section(heading: str, body: Sequence[str]) -> list[str]:
    """Indent the body under a heading. An empty body gives no lines."""
    return [heading, *(f"  {one_line(line)}" for line in body)] if body else []


def paragraphs(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(section_lines) for section_lines in sections if section_lines)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in text)
