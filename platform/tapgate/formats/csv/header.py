"""Tells a CSV file's header from titles, units and data, by what the cells look like."""

import re
from collections import Counter
from typing import NamedTuple

from tapgate.formats.csv.cells import date_readings, number_readings
from tapgate.formats.text import Row

MOST_TITLE_ROWS = 20
_YEAR = re.compile(r"(?:19|20)[0-9]{2}")
_ADDRESS = re.compile(r"[^@\s]+@[^@\s.]+\.\S+|https?://\S+|[0-9a-fA-F-]{32,}")
_NO_VALUE = re.compile(r"[-–—?.]*|#.*|\\N|n[./]?a\.?|-?inf(?:inity)?|nan|null|nil|none|unknown|missing|tbd", re.I)
_TYPED = ("number", "date", "boolean")


class HeaderGuess(NamedTuple):
    position: int
    is_sure: bool


def header_below_title(rows: list[Row]) -> HeaderGuess | None:
    """Find a row of names below a title or details such as `Exported by,Ann`. None: nothing stands above the header."""
    for position, row in enumerate(rows[1 : MOST_TITLE_ROWS + 1], 1):
        above, below = rows[:position], rows[position + 1 :]
        is_wider = all(_filled(other) < _filled(row) for other in above)
        is_set_apart = _has_gap(above[-1], row) and not (below and _has_gap(row, below[0]))
        if not (is_wider or is_set_apart) or not _could_be_names(row, below):
            continue
        fitting = sum(len(other.record) == len(row.record) for other in below)
        if fitting * 2 < len(below) or not (below or is_set_apart):
            continue
        heads_values = bool(_words_above_values(row, below))
        ends_a_table = _filled(above[0]) > 2 and bool(_words_above_values(above[0], above[1:]))
        if is_wider and not ends_a_table:
            is_title = all(_is_title(other, row) for other in above)
            is_prose = len(row.record) > 1 and all(cell.startswith(" ") for cell in row.record[1:])  # as in `Lee, Ann`
            is_padded = all(_filled(other) == 1 and len(other.record) == len(row.record) > 2 for other in above)
            return HeaderGuess(position, is_padded or (is_title and heads_values) or (is_set_apart and not is_prose))
        if heads_values and row.record != above[0].record:
            is_detail = len(above[0].record) != len(row.record) or any(map(_is_value, above[0].record))
            return HeaderGuess(position, is_detail and not ends_a_table)
    return None


def holds_values(row: Row, below: list[Row]) -> bool:
    """Tell whether some cell of a supposed header looks like the data under it."""
    below = [other for other in below if "".join(other.record).lstrip("\ufeff") != "".join(row.record)]
    if row.record == ["", *map(str, range(len(row.record) - 1))]:  # as pandas writes a frame without names
        return False
    has_names = bool(_words_above_values(row, below))
    for position, cell in enumerate(map(str.strip, row.record)):
        column = _column(below, position)
        shape = _shape(cell)
        if has_names and shape not in (*_TYPED, "address"):
            continue  # `Q1` may be both a name and an answer
        if shape is None:
            if cell in column:
                return True
        elif not column:
            if shape in _TYPED:
                return True
        elif position and _YEAR.fullmatch(cell):  # a table may have a column for each year
            if sum(bool(_YEAR.fullmatch(other)) for other in column) * 2 >= len(column):
                return True
        elif any(_shape(other) == shape for other in column):
            return True
    return False


def is_second_header(header: Row, row: Row, below: list[Row]) -> bool:
    """Tell whether the first row of data has units or names wherever the others have numbers and dates."""
    if _names_merged_cells(header, row, below):
        return True
    if len(below) < 2 or len(row.record) < 2 or _has_typed_cell(row):
        return False
    if not _has_typed_cell(below[0]) and len(_words_above_values(row, below[1:])) > 1:
        return True  # and a third header follows, as Qualtrics writes
    words = _words_above_values(row, below)
    others = [cell.strip() for position, cell in enumerate(row.record) if position not in words]
    return len(words) > 1 or (bool(words) and all(_NO_VALUE.fullmatch(cell) or cell[0] in "([" for cell in others))


def unknown_delimiter(header: Row, below: list[Row]) -> str | None:
    """Find what seems to part the cells of a file that was read as one column."""
    name = header.record[0].strip()
    if "  " in name:
        return "a run of spaces"
    for mark, count in Counter(re.findall(r"[^\w\"'()./@-]", name)).items():
        fitting = sum(row.record[0].strip().count(mark) == count for row in below)
        if mark != " " and fitting * 2 > len(below):
            return repr(mark)
        if mark == " " and fitting == len(below) > 0 and not all(date_readings(row.record[0]) for row in below):
            split = [row._replace(record=row.record[0].split()) for row in (header, *below)]
            if count > 1 or _words_above_values(split[0], split[1:]):
                return "spaces"
    return None


def is_table(rows: list[Row], delimiter: str) -> bool:
    """Tell whether rows under a lone name are cells of several columns, and not texts or numbers with commas."""
    widths = {len(row.record) for row in rows}
    if len(widths) != 1 or widths == {1} or all(_is_value(delimiter.join(row.record)) for row in rows):
        return False
    return any(all(_is_value(row.record[position]) for row in rows) for position in range(widths.pop()))


def _shape(cell: str) -> str | None:
    """Say what kind of value a cell is. None for words, which may be names."""
    if cell.lower() in ("true", "false"):
        return "boolean"
    if _ADDRESS.fullmatch(cell):
        return "address"
    if not re.search("[0-9]", cell):
        return None
    if cell.isdigit() or number_readings(cell):
        return "number"
    return "date" if date_readings(cell) else re.sub("[0-9]+", "9", cell)


def _is_value(cell: str) -> bool:
    return _shape(cell.strip()) in _TYPED and not _YEAR.fullmatch(cell.strip())


def _has_typed_cell(row: Row) -> bool:
    return any(_shape(cell.strip()) in _TYPED for cell in row.record)


def _names_merged_cells(header: Row, row: Row, below: list[Row]) -> bool:
    """Tell a row that names the columns which the header leaves blank, and has no first cell where the others do."""
    under_blanks = [cell for name, cell in zip(header.record, row.record, strict=False) if not name.strip()]
    lacks_first = not row.record[0].strip() and len(_column(below, 0)) == len(below) > 0
    return lacks_first and bool(under_blanks) and all(map(str.strip, under_blanks))


def _column(rows: list[Row], position: int) -> list[str]:
    cells = (row.record[position].strip() for row in rows if position < len(row.record))
    return [cell for cell in cells if cell]


def _words_above_values(row: Row, below: list[Row]) -> list[int]:
    """List the positions at which the row has a word, and the rows below have numbers, dates or booleans."""
    positions = []
    for position, cell in enumerate(map(str.strip, row.record)):
        if _NO_VALUE.fullmatch(cell) or (cell[0].isdigit() and not _YEAR.fullmatch(cell)):
            continue
        column = [other for other in _column(below, position) if not _NO_VALUE.fullmatch(other)]
        if column and all(_shape(other) in _TYPED for other in column):
            positions.append(position)
    return positions


def _could_be_names(row: Row, below: list[Row]) -> bool:
    names = [cell.strip() for cell in row.record]
    while not names[-1]:
        names.pop()
    return all(names[1:]) and len(set(names)) == len(names) and not holds_values(row, below)


def _is_title(row: Row, header: Row) -> bool:
    first = row.record[0].strip()
    return _filled(row) == 1 or len(row.record) < len(header.record) or first.endswith(":")


def _filled(row: Row) -> int:
    """Count the cells that hold something. An index column in front of full ones counts, though it has no name."""
    if all(cell.strip() for cell in row.record[1:]):
        return len(row.record)
    return sum(bool(cell.strip()) for cell in row.record)


def _has_gap(row: Row, following: Row) -> bool:
    return following.line > row.last_line + 1
