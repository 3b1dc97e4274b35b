"""Splits CSV text with Arrow wherever that is sure to give the cells of `CsvFile.text_rows`, and else by that."""

import io
import re
from collections.abc import Iterator
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tapgate.formats.csv.file import CsvFile
from tapgate.formats.csv.rows import Dialect
from tapgate.formats.text import Part, RowColumns

_STRETCH_CHARACTERS = 4 * 2**20
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what `str.strip` takes off


def text_parts(file: CsvFile) -> Iterator[Part]:
    """Yield the rows with every column as text, as it was written."""
    layout = file.layout
    delimiter = layout.dialect.delimiter
    if layout.dialect != Dialect(delimiter) or not delimiter.isascii() or layout.last_line is not None:
        yield from file.text_rows()
        return
    whole_rows = _whole_rows(delimiter)
    line, left = layout.first_line, ""
    with file.text.reader() as reader:
        for _ in range(layout.first_line - 1):
            reader.readline()
        while text := left + reader.read(_STRETCH_CHARACTERS) + reader.readline():
            found = whole_rows.match(text) if '"' in text else None
            end = found.end() if found else len(text)
            if not end:  # a quote is broken, and there is no telling where its row ends
                yield from file.rows_in(chain(io.StringIO(text, newline=""), iter(reader.readline, "")), line)
                return
            text, left = text[:end], text[end:]
            count = _line_count(text)
            rows = _split(file, text, line, count)
            yield from file.rows_in(io.StringIO(text, newline=""), line) if rows is None else [rows]
            line += count


def _whole_rows(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    inside, letter = rf"[^{mark}\r\n]", rf"[^{mark}\r\n ]"
    quoted_cell = rf'(?<!{inside})"(?:[^"]++|"")*+"(?!{inside})'
    quote_in_text = rf'(?<={inside})(?:(?<={letter})|(?<={letter} ))"'  # after only spaces, it opens a cell
    return re.compile(rf'(?:(?>[^"\r\n]+|{quoted_cell}|{quote_in_text})*+(?:\r\n?|\n|\Z))*+')


def _line_count(text: str) -> int:
    lone_returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + lone_returns + (text[-1] not in "\r\n")


def _split(file: CsvFile, text: str, first_line: int, line_count: int) -> RowColumns | None:
    """Split a stretch into columns, or give None where some row is bad, or may be."""
    layout = file.layout
    cells = _cells(text, layout.dialect.delimiter, len(layout.names))
    if cells is None:
        return None
    lines = last_lines = pa.arange(first_line, first_line + len(cells[0]))
    if len(lines) != line_count:
        inner = reduce(pc.add, (pc.count_substring_regex(column, r"\r\n?|\n") for column in cells)).cast(pa.int64())
        last_lines = pc.add(lines, pc.cumulative_sum(inner))
        lines = pc.subtract(last_lines, inner)
        if not len(lines) or last_lines[-1].as_py() != first_line + line_count - 1:
            return None
    named, unnamed = cells[: layout.named_width], cells[layout.named_width :]
    if any(_is_filled(column).true_count for column in unnamed):
        return None
    if len(cells) > 1 and pc.equal(cells[1], layout.header.record[1]).true_count:
        return None
    rows = RowColumns(lines, last_lines, pa.record_batch(named, layout.names[: len(named)]))
    filled = _is_filled(named[0])
    for column in named[1:]:
        filled = pc.or_(filled, _is_filled(column)) if filled.false_count else filled
    return rows.filter(filled) if filled.false_count else rows


def _cells(text: str, delimiter: str, width: int) -> list[pa.Array] | None:
    if text.startswith("\ufeff") or "\0" in text:  # Arrow would drop the first, and may stop at the second
        return None
    names = [str(position) for position in range(width)]
    try:
        data = text.encode()
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns]


def _is_filled(cells: pa.Array) -> pa.Array:
    return pc.not_equal(pc.utf8_ltrim(cells, _SPACES), "")
