"""A CSV file as columns. Each row means exactly what `CsvFile.typed_rows` gives, down to a number's spelling."""

from collections.abc import Iterator, Mapping
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.settings import MAX_DEPTH
from tapgate.formats.csv.cells import ISO_DATE, PLAIN_NUMBER, CellType, read_cell
from tapgate.formats.csv.file import CsvFile, TypedColumn, typed_row
from tapgate.formats.csv.stretches import text_parts
from tapgate.formats.text import BadRow, Part, Row, RowColumns
from tapgate.schema.values import dump_json

_INTEGER = "0|-?[1-9][0-9]{0,17}"
_FRACTION = r"-?(?:0|[1-9][0-9]*)\.[0-9]+"
_FRACTION_OR_THOUSANDS = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"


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
