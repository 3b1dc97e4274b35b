"""Any bytes are a CSV file whose every line is accounted for, the same by rows and by columns, or a refused one."""

import csv
import io

from hypothesis import example, given
from hypothesis import strategies as st

from fuzz.effort import examples, usual_stack
from fuzz.mutations import damaged
from tapgate.formats.csv.columns import text_parts, typed_parts
from tapgate.formats.csv.file import CsvFile
from tapgate.formats.csv.layout import CsvOptions
from tapgate.formats.text import Row, RowColumns, TextFile, UnreadableFile

NAMES = ["id", "Name", "name", "", " ", "on day", "column_2", "1", "é", "\ufeff", "a\0", "a\nb"]
# fmt: off
CELLS = [
    "", " ", "1", "-0", "1,5", "1.234", "1,234.5", "(12)", "9" * 5000, "1e999", "²", "٣", "03/04/2024", "31.02.24",
    "0000-00-00", "25:00", "yes", "[1]", "[" * 2000, '"\\ud800"', 'a"b', "a;b|c", "a\nb", "a\rb", "\x85", "\x1c",
    "id", "é",
]
# fmt: on
TITLES = ["", "", "sep=;\n", 'sep="\n', "sep=\r\n", "sep= \n", "Report\n", "By,Ann\n\n", "\n\n"]
TYPES = st.sampled_from(["number", "decimal text", "boolean", "date", "time", "json"])
OPTIONS = st.just(CsvOptions()) | st.builds(
    CsvOptions, st.sampled_from([None, ",", " ", "§"]), st.sampled_from([None, 1, 2, 9]), st.sampled_from([None, ","])
)


@st.composite
def tables(draw):
    header = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4))
    rows = draw(st.lists(st.lists(st.sampled_from(CELLS), min_size=len(header), max_size=len(header)), max_size=4))
    text = io.StringIO(newline="")
    dialect = {
        "delimiter": draw(st.sampled_from(",;\t|")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n", "\r"])),
    }
    csv.writer(text, **dialect).writerows([header, *rows])
    encoding = draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]))
    return (draw(st.sampled_from(TITLES)) + text.getvalue()).encode(encoding, "replace")


def one_by_one(parts):
    for part in parts:
        if isinstance(part, RowColumns):
            yield from map(Row, part.lines.to_pylist(), part.last_lines.to_pylist(), part.batch.to_pylist())
        else:
            yield part


@examples(150)
@given(tables() | damaged(tables()), OPTIONS, st.sampled_from([(), ("id", "name")]), TYPES)
@example(b"id,name\n1,a\n", CsvOptions(), (), "number")
@usual_stack()
def test_from_bytes_to_typed_rows(data, options, known, type_):
    try:
        text = TextFile.open(io.BytesIO(data))
        text.check_lines()
        file = CsvFile.open(text, options, known)
    except UnreadableFile:
        return
    if file is None:
        return
    rows = list(file.text_rows())
    assert list(one_by_one(text_parts(file))) == rows
    taken = [number for row in rows for number in range(row.line, row.last_line + 1)]
    assert taken == sorted(set(taken))
    for number, line in enumerate(file.text.lines(), 1):
        is_blank = not line.replace(file.layout.dialect.delimiter, "").replace('"', "").strip()
        assert number in taken or number < file.layout.first_line or is_blank
    types = dict.fromkeys(file.layout.names, type_)
    try:
        typed = [row.line for row in file.typed_rows(types)]
    except UnreadableFile:
        return
    assert typed == [row.line for row in one_by_one(typed_parts(file, types))] == [row.line for row in rows]
