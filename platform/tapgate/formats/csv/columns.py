"""A CSV file as columns. Each row means exactly what `CsvFile.typed_rows` gives, down to a number's spelling."""

import io
import re
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tapgate.core.settings import MAX_DEPTH
from tapgate.formats.csv.cells import ISO_DATE, PLAIN_NUMBER, CellType, read_cell
from tapgate.formats.csv.file import CsvFile, TypedColumn, typed_row
from tapgate.formats.csv.rows import Dialect
from tapgate.formats.text import BadRow, Part, Row, RowColumns
from tapgate.schema.values import dump_json

_INTEGER = "0|-?[1-9][0-9]{0,17}"
_FRACTION = r"-?(?:0|[1-9][0-9]*)\.[0-9]+"
_FRACTION_OR_THOUSANDS = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"


_STRETCH_CHARACTERS = 4 * 2**20
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what `str.strip` takes off


def typed_parts(file: CsvFile, types: Mapping[str, CellType]) -> Iterator[Part]:
    """Yield the rows as typed columns where it can. Raise `UnreadableFile` only before the first row."""
    return _typed_parts(file, file.typed_columns(types, _evidence(file, types)))


def _typed_parts(file: CsvFile, columns: list[TypedColumn]) -> Iterator[Part]:
    for part in text_parts(file):
        if not isinstance(part, RowColumns):
            yield typed_row(part, columns)
            continue
        cells = dict(zip(part.batch.schema.names, part.batch.columns, strict=True))
        present = [column for column in columns if column[0] in cells]
        if any(type_ == "json" and _may_be_too_deep(cells[name]) for name, type_, _ in present):
            yield from (typed_row(row, columns) for row in _one_by_one(part))
        else:
            typed = {name: _typed(cells[name], type_, convention) for name, type_, convention in present}
            yield part._replace(batch=pa.record_batch(cells | typed))


def _evidence(file: CsvFile, types: Mapping[str, CellType]) -> Iterator[Row | BadRow]:
    """Yield the rows that may add to what earlier ones say of the file's conventions."""
    for part in text_parts(file):
        if not isinstance(part, RowColumns):
            yield part
            continue
        names = [name for name in part.batch.schema.names if types.get(name) in ("number", "decimal text", "date")]
        if names:
            telling = reduce(pc.or_, (_telling(part.batch[name], types[name]) for name in names))
            some = part._replace(batch=part.batch.select(names))
            yield from _one_by_one(some.filter(telling))


def _telling(cells: pa.Array, type_: CellType) -> pa.Array:
    telling = pc.invert(_matches(cells, f"|{ISO_DATE.pattern}" if type_ == "date" else "|-?[0-9]+"))
    if type_ != "date" and telling.true_count:
        doubtful = _matches(cells, _FRACTION_OR_THOUSANDS)
        for alike in (doubtful, pc.and_not(_matches(cells, _FRACTION), doubtful)):
            after_first = pc.greater(pa.arange(0, len(cells)), pc.index(alike, True))
            telling = pc.and_not(telling, pc.and_(alike, after_first))
    return telling


def _one_by_one(rows: RowColumns) -> Iterator[Row]:
    return map(Row, rows.lines.to_pylist(), rows.last_lines.to_pylist(), rows.batch.to_pylist())


def _typed(cells: pa.Array, type_: CellType, convention: str | None) -> pa.Array:
    """Type a column: plain cells stand as they are, and each other spelling is read once."""
    cells = pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)
    if type_ == "number" and not _matches(cells, _INTEGER).false_count:
        return cells.cast(pa.int64())
    if type_ in ("number", "decimal text"):
        plain = pc.and_(
            _matches(cells, _INTEGER if convention == "," else PLAIN_NUMBER.pattern), pc.not_equal(cells, "-0")
        )
    else:
        plain = _matches(cells, ISO_DATE.pattern) if type_ == "date" else cells.is_null()
    others = cells.filter(pc.invert(plain)).unique()
    values = [read_cell(cell, type_, convention) for cell in others.to_pylist()]
    positions = pc.index_in(cells, others)
    if type_ == "boolean" and not any(isinstance(value, str) for value in values):
        return pa.array(values, pa.bool_()).take(positions)
    if type_ in ("decimal text", "date", "time"):
        return pc.if_else(plain, cells, pa.array(values, pa.string()).take(positions))
    texts = pa.array([None if value is None else dump_json(value) for value in values], pa.string())
    return pa.ExtensionArray.from_storage(pa.json_(), pc.if_else(plain, cells, texts.take(positions)))


def _may_be_too_deep(cells: pa.Array) -> bool:
    """Find JSON that may be too deep to spell again, so that its row is read alone."""
    return bool(pc.greater_equal(pc.count_substring_regex(cells, r"[\[{]"), MAX_DEPTH).true_count)


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


# Splits CSV text with Arrow wherever that is sure to give the cells of `CsvFile.text_rows`, and else by that.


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
