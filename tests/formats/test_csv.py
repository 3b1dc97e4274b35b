import io

import pytest

from tapgate.formats.csv_file import CsvFile, CsvOptions
from tapgate.formats.text import BadRow, TextFile, UnreadableFile
from tapgate.schema.values import Number

CLEAN = 'id,full_name,zip\n1,"Zoë, Ltd",01234\n2,Bob,90210\n'
RECORDS = [{"id": "1", "full_name": "Zoë, Ltd", "zip": "01234"}, {"id": "2", "full_name": "Bob", "zip": "90210"}]


def read(content, types=None, known=(), encoding=None, **options):
    """Records, with the line number in place of each bad row."""
    data = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    file = CsvFile.open(TextFile.open(data, encoding), CsvOptions(**options), known)
    return [row.line if isinstance(row, BadRow) else row.record for row in file.typed_rows(types or {})]


def column(type_, *cells, delimiter=",", **options):
    text = f"id{delimiter}x\n" + "".join(f'1{delimiter}"{cell}"\n' for cell in cells)
    values = [record["x"] for record in read(text, {"x": type_}, **options)]
    return [f"#{value}" if isinstance(value, Number) else value for value in values]


@pytest.mark.parametrize("known", [(), RECORDS[0].keys()], ids=["no schema", "schema"])
@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "id;full_name;zip\n1;Zoë, Ltd;01234\n2;Bob;90210\n;;\n",
        "id\tfull_name\tzip\n\n1\tZoë, Ltd\t01234\n  \n2\tBob\t90210\n",
        'id, full_name, zip\n1, "Zoë, Ltd", 01234\n2, Bob, 90210\n',
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("4\n", "4,\n").replace("0\n", "0,\n"),
        CLEAN.replace("zip", " zip "),
        f"sep=,\n{CLEAN}",
        f"Customers\n{CLEAN}",
        f"Customers,,\n,,\n{CLEAN}",
        f"Exported by,Ann\nOn,2024-01-01\n\n{CLEAN}",
    ],
)
def test_files_as_people_save_them(content, known):
    assert read(content, known=known) == RECORDS


def test_headers_take_the_known_spelling_and_never_collide():
    assert read(CLEAN.replace("id,full_name", "ID,Full Name"), known=RECORDS[0]) == RECORDS
    assert read(",a,a,a_3\n0,1,2,3\n") == [{"column_1": "0", "a": "1", "a_3_3": "2", "a_3": "3"}]


def test_bad_rows_have_their_line_and_spare_the_rest():
    text = b'a,b\n"x\ny",\xc3\xa9\n1\n1,2,\n"open,3\n4,5\na,b\n6,\xff\n7,8'
    assert read(text) == [{"a": "x\ny", "b": "é"}, 4, 5, 6, {"a": "4", "b": "5"}, 8, 9, {"a": "7", "b": "8"}]


def test_a_lone_column_name_is_not_taken_for_a_title():
    assert read("name\nSmith, John\nBob\nAl\n") == [{"name": "Smith, John"}, {"name": "Bob"}, {"name": "Al"}]


@pytest.mark.parametrize(
    ("content", "setting", "value", "first"),
    [
        ("a,b\nПривет,1\n".encode("cp1251"), "encoding", "cp1251", {"a": "Привет", "b": "1"}),
        ("a,b;c\nx,y;z\n", "delimiter", ";", {"a,b": "x,y", "c": "z"}),
        ("Who,,Where,\na,b,c,d\n1,2,3,4\n", "header_line", 2, {"a": "1", "b": "2", "c": "3", "d": "4"}),
        ("2023,2024\n1,2\n", "header_line", 1, {"2023": "1", "2024": "2"}),
    ],
)
def test_a_doubtful_layout_names_the_setting_that_settles_it(content, setting, value, first):
    with pytest.raises(UnreadableFile, match=f"`{setting}`"):
        read(content)
    assert read(content, **{setting: value})[0] == first


def test_a_spreadsheet_is_not_read_as_text():
    with pytest.raises(UnreadableFile, match="Excel"):
        read(b"PK\x03\x04...")


@pytest.mark.parametrize(
    ("type_", "cells", "values"),
    [
        ("number", ["1.10", " 12 ", "", "1.234"], ["#1.10", "#12", None, "#1.234"]),
        ("number", ["1.234", "12,5", "1 234,50"], ["#1234", "#12.5", "#1234.50"]),
        ("number", ["1,234", "1,234.5", "(7)", "−.5"], ["#1234", "#1234.5", "#-7", "#-0.5"]),
        ("number", ["007", "n/a", "$5", "1,2,3", "-"], ["007", "n/a", "$5", "1,2,3", "-"]),
        ("decimal text", ["12345678901234567890,10"], ["12345678901234567890.10"]),
        ("boolean", ["TRUE", "False", "yes"], [True, False, "yes"]),
        ("date", ["03/04/2024", "25/04/2024"], ["2024-04-03", "2024-04-25"]),
        ("date", ["3/4/2024 12:05 AM", "4/25/2024 1:00:30 pm UTC"], ["2024-03-04T00:05:00", "2024-04-25T13:00:30Z"]),
        ("date", ["4 Mar 2024", "March 4, 2024", "2024/3/4"], ["2024-03-04"] * 3),
        ("date", ["31/02/2024", "3/4/24", "45355"], ["31/02/2024", "3/4/24", "45355"]),
        ("time", ["9:05 PM", "noon"], ["21:05:00", "noon"]),
        ("json", ["[1]", "[oops"], [[1], "[oops"]),
    ],
)
def test_cells(type_, cells, values):
    assert column(type_, *cells) == values


@pytest.mark.parametrize(
    ("type_", "cells", "delimiter", "setting", "value", "first"),
    [
        ("number", ["1,234"], ",", "decimal_mark", ",", "#1.234"),
        ("number", ["1.234"], ";", "decimal_mark", ",", "#1234"),
        ("number", ["1.234", "1.5", "1,5"], ",", "decimal_mark", ".", "#1.234"),
        ("date", ["03/04/2024"], ",", "date_order", "mdy", "2024-03-04"),
        ("date", ["03/04/2024", "13/01/2024", "01/13/2024"], ",", "date_order", "dmy", "2024-04-03"),
    ],
)
def test_a_doubtful_value_names_the_setting_that_settles_it(type_, cells, delimiter, setting, value, first):
    with pytest.raises(UnreadableFile, match=f"line 2: `{cells[0]}` in column `x`.*`{setting}`"):
        column(type_, *cells, delimiter=delimiter)
    assert column(type_, *cells, delimiter=delimiter, **{setting: value})[0] == first
