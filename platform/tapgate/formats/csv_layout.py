"""Finds a CSV file's delimiter and its header, which may stand below a title."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from tapgate.formats.csv_rows import split_rows
from tapgate.formats.text import Row, TextFile, UnreadableFile

_DELIMITERS = (",", ";", "\t", "|")
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_VALUE_LIKE = re.compile(r"[-+]?[0-9][0-9.,:/ TZ+-]*")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    padded: bool
    header: Row
    names: list[str]  # one for each header cell: a known name where it is one in another spelling
    named_width: int  # without the unnamed columns at the end
    widths: frozenset[int]  # how many cells a row may have


@dataclass(frozen=True)
class _Reading:
    """The start of the file under one delimiter."""

    delimiter: str
    padded: bool
    rows: list[Row]  # from the header on
    known_names: int

    @property
    def header(self) -> list[str]:
        return [cell.strip().lstrip("\ufeff") for cell in self.rows[0].record]

    @property
    def merit(self) -> tuple[int, bool, int, int]:
        width = len(self.header)
        return self.known_names, width > 1, sum(len(row.record) == width for row in self.rows), width


def find_layout(
    file: TextFile, known: Collection[str], delimiter: str | None = None, header_line: int | None = None
) -> Layout | None:
    """None for a file with no rows. `known` are the column names to expect. Raises `UnreadableFile`."""
    skipped = (header_line or 1) - 1
    lines = list(islice(file.lines(), skipped + _SAMPLE_LINES))
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        delimiter, skipped = delimiter or hint[1], max(skipped, 1)
    lines[:skipped] = ["\n"] * skipped
    if not "".join(lines).strip("".join(_DELIMITERS) + " \r\n"):
        if any(line.strip() for line in islice(file.lines(), len(lines), None)):
            raise UnreadableFile("it begins with many blank lines. Set the stream's `header_line`")
        return None
    loose = {loose_name(name) for name in known}
    readings = [
        reading
        for each in ([delimiter] if delimiter else _DELIMITERS)
        if (reading := _read(lines, each, loose, header_is_first=header_line is not None))
    ]
    if not readings:
        raise UnreadableFile("its header has a broken quote or bytes that are not text. Correct the header")
    best, *others = sorted(readings, key=lambda reading: reading.merit, reverse=True)
    if others and others[0].merit == best.merit and len(best.header) > 1:
        raise UnreadableFile(
            f"both {best.delimiter!r} and {others[0].delimiter!r} could be its delimiter. Set the stream's `delimiter`"
        )
    if header_line is None and not best.known_names:
        _check_is_header(best)
    return _layout(best, known)


def loose_name(name: str) -> str:
    """The same for `Order ID`, `order_id` and `orderId`."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFC", name).casefold().lstrip("\ufeff")) or name


def _read(lines: list[str], delimiter: str, known: set[str], *, header_is_first: bool) -> _Reading | None:
    def read(padded: bool) -> _Reading | None:
        found = [row for row, _ in split_rows(lines, delimiter, padded=padded)]
        rows = [row for row in found if isinstance(row, Row)]
        if not rows:
            return None
        matches = [len(known.intersection(map(loose_name, row.record))) for row in rows[: _MOST_TITLE_ROWS + 1]]
        start = 0 if header_is_first else _title_rows(rows)
        if not header_is_first and max(matches) > matches[start] + (start == 0 and matches[0] > 0):
            start = matches.index(max(matches))
        if start == 0 and found[0] is not rows[0] and not matches[0]:
            return None  # the real header is broken, and this is the first row of data
        return _Reading(delimiter, padded, rows[start:], matches[start])

    spaced = read(padded=True)
    if spaced and len(spaced.header) > 1 and delimiter != " ":
        header_text = lines[spaced.rows[0].line - 1]
        if header_text.count(f"{delimiter} ") >= len(spaced.header) - 1:
            return spaced
    return read(padded=False)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.record)


def _looks_like_header(row: Row) -> bool:
    names = [cell.strip() for cell in row.record]
    while not names[-1]:
        names.pop()
    return all(names) and len(set(names)) == len(names) and not any(map(_VALUE_LIKE.fullmatch, names))


def _title_rows(rows: list[Row]) -> int:
    """How many rows are a title, or details such as `Exported by,Ann` that a blank line parts from the table."""
    widest = 0
    for index, row in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        if index and _filled(row) > widest and _looks_like_header(row):
            after_gap = row.line > rows[index - 1].last_line + 1
            widths = Counter(len(each.record) for each in rows[index + 1 :])
            fits = widths[len(row.record)] * 2 >= widths.total() if widths else after_gap
            if fits and (widest == 1 or after_gap):
                return index
        widest = max(widest, _filled(row))
        if widest > 2:
            break
    return 0


def _check_is_header(reading: _Reading) -> None:
    first, *rest = reading.rows
    has_gaps = "" in reading.header[1:] and _filled(first) < len(reading.header) - 1
    usual_width = Counter(len(row.record) for row in rest).most_common(1)[0][0] if rest else 0
    if all(_VALUE_LIKE.fullmatch(name) for name in reading.header if name):
        cause = f"line {first.line} holds values, not column names"
    elif (has_gaps or usual_width > len(reading.header)) and any(
        _looks_like_header(row) and _filled(row) > _filled(first) and len(row.record) == usual_width for row in rest[:5]
    ):
        cause = f"line {first.line} has fewer names than the rows below have cells, so it may not be the header"
    else:
        return
    raise UnreadableFile(f"{cause}. Give the file a header, or set the stream's `header_line` to the line that has it")


def _layout(reading: _Reading, known: Collection[str]) -> Layout:
    header = reading.header
    spellings = Counter(map(loose_name, header))
    known_spellings = Counter(map(loose_name, known))
    by_spelling = {loose_name(name): name for name in known if known_spellings[loose_name(name)] == 1}
    names: list[str] = []
    for position, cell in enumerate(header, 1):
        name = by_spelling.get(loose_name(cell), cell) if spellings[loose_name(cell)] == 1 else cell
        name = name or f"column_{position}"
        while name in names or (name != cell and name in header):
            name = f"{name}_{position}"
        names.append(name)
    named_width = max((position for position, cell in enumerate(header, 1) if cell), default=1)
    widths = set(range(named_width, len(header) + 1))
    # One row with a spare empty cell may have shifted. Where all have it, the writer ends rows with a delimiter.
    data = [row.record for row in reading.rows[1:]]
    if len(data) > 1 and all(len(cells) == len(header) + 1 and not cells[-1].strip() for cells in data):
        widths.add(len(header) + 1)
    return Layout(reading.delimiter, reading.padded, reading.rows[0], names, named_width, frozenset(widths))
