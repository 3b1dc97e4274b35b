import io

import pytest

from tapgate.formats.csv.file import CsvFile
from tapgate.formats.csv.layout import CsvOptions
from tapgate.formats.text import BadRow, TextFile, UnreadableFile
from tapgate.schema.values import Number

CLEAN = 'id,full_name,zip\n1,"Zoë, Ltd",01234\n2,Bob,90210\n'
RECORDS = [{"id": "1", "full_name": "Zoë, Ltd", "zip": "01234"}, {"id": "2", "full_name": "Bob", "zip": "90210"}]


def read(content, types=None, known=(), encoding=None, **options):
    """Records, with the line number in place of each bad row."""
    data = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    text = TextFile.open(data, encoding)
    text.check_lines()
    file = CsvFile.open(text, CsvOptions(**options), known)
    return [row.line if isinstance(row, BadRow) else row.record for row in file.typed_rows(types or {})]


def column(type_, *cells, delimiter=",", **options):
    text = f"id{delimiter}x\n" + "".join(f'1{delimiter}"{cell}"\n' for cell in cells)
    values = [record["x"] for record in read(text, {"x": type_}, **options)]
    return [f"#{value}" if isinstance(value, Number) else value for value in values]


@pytest.mark.parametrize("known", [(), RECORDS[0].keys()], ids=["no schema", "schema"])
@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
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
        f"Account,12345,EUR\n\n{CLEAN}",
        f"Report:,Customers,\n{CLEAN}",
        f"# exported by Ann\n# on Monday\n{CLEAN}",
        CLEAN.replace("zip\n", "zip\n--,---------,---\n"),
        CLEAN.replace("4\n", "4,,\n").replace("0\n", "0,,\n"),
        'id,full_name,zip\n1, "Zoë, Ltd" ,01234\n2, "Bob",90210\n',
        '"id,full_name,zip"\n"1,""Zoë, Ltd"",01234"\n"2,Bob,90210"\n',
        'id,full_name,zip\n"1,""Zoë, Ltd"",01234"\n2,Bob,90210\n',
        "'id','full_name','zip'\n1,'Zoë, Ltd','01234'\n2,'Bob','90210'\n",
        "id,full_name,zip\n1,Zoë\\, Ltd,01234\n2,Bob,90210\n",
    ],
)
def test_files_as_people_save_them(content, known):
    assert read(content, known=known) == RECORDS


def test_headers_take_the_known_spelling_and_never_collide():
    assert read(CLEAN.replace("id,full_name", "ID,Full Name"), known=RECORDS[0]) == RECORDS
    assert read(",a,a,a_3\n0,1,2,3\n") == [{"column_1": "0", "a": "1", "a_3_3": "2", "a_3": "3"}]


def test_bad_rows_have_their_line_and_spare_the_rest():
    text = b'a,b\n"x\ny",\xc3\xa9\n1\n1,2,\n"open,3\n4,5\na,b\n6\n7,8'
    assert read(text) == [{"a": "x\ny", "b": "é"}, 4, 5, 6, {"a": "4", "b": "5"}, 8, 9, {"a": "7", "b": "8"}]


def test_a_lone_column_name_is_not_taken_for_a_title():
    assert read("name\nSmith, John\nBob\nAl\n") == [{"name": "Smith, John"}, {"name": "Bob"}, {"name": "Al"}]


@pytest.mark.parametrize(
    ("content", "setting", "value", "first"),
    [
        ("a,b\nWrocław,1\n".encode("cp1250"), "encoding", "cp1250", {"a": "Wrocław", "b": "1"}),
        ("a,b\nKöln,1\n".encode("cp1252"), "encoding", "windows-1252", {"a": "Köln", "b": "1"}),
        ("a,b\nx,1\n".encode("utf-16-be"), "encoding", "utf-16-be", {"a": "x", "b": "1"}),
        ("1,Ann\n2,Bob\n", "column_names", ("a", "b"), {"a": "1", "b": "Ann"}),
        ("Ann;A-17\nBob;A-9\n", "column_names", ("a", "b"), {"a": "Ann", "b": "A-17"}),
        ("Ann,ann@a.test\nBob,bob@b.test\n", "column_names", ("a", "b"), {"a": "Ann", "b": "ann@a.test"}),
        ("Ann,open\nBob,open\n", "column_names", ("a", "b"), {"a": "Ann", "b": "open"}),
        ("Ann,1990\nBob,1985\n", "column_names", ("a", "b"), {"a": "Ann", "b": "1990"}),
        ("Ann,19.99\n", "column_names", ("a", "b"), {"a": "Ann", "b": "19.99"}),
        ("name\nLee, Ann\nRay, Bob\n", "header_line", 1, {"name": "Lee, Ann"}),
        ("People\na,b\nAnn,Ely\n", "header_line", 2, {"a": "Ann", "b": "Ely"}),
        ("Report,Sales\n\na,b\nAnn,1\nBob,2\n", "header_line", 3, {"a": "Ann", "b": "1"}),
        ("Sales for May, June, July\na,b\nAnn,1\n", "header_line", 2, {"a": "Ann", "b": "1"}),
        ("a,b\n,kg\nAnn,1\nBob,2\n", "data_line", 3, {"a": "Ann", "b": "1"}),
        ("a,b\nAnn,1\nBob,2\nTotal,3\n", "footer_lines", 0, {"a": "Ann", "b": "1"}),
        ("Bank,ACME\nOwner,Ann\n\na,b\nAnn,1\nBob,2\n", "header_line", 4, {"a": "Ann", "b": "1"}),
        ("a\n1,Ann\n2,Bob\n", "header_line", 1, {"a": "1,Ann"}),
        ("a~b\n1~Ann\n2~Bob\n3~Cy~x\n", "delimiter", "~", {"a": "1", "b": "Ann"}),
        ("a\x01b\n1\x01Ann\n", "delimiter", "\x01", {"a": "1", "b": "Ann"}),
        ("a b\n1 Ann\n2 Bob\n", "delimiter", " ", {"a": "1", "b": "Ann"}),
        ('"a, b"\n"Lee, Ann"\n', "delimiter", ",", {"a, b": "Lee, Ann"}),
        ('a\tb\n"x\t1\ny"\t2\n"z""z"\t3\n', "quoting", "none", {"a": '"x', "b": "1"}),
        ("a,b;c\nx,y;z\n", "delimiter", ";", {"a,b": "x,y", "c": "z"}),
        ("Who,,Where,\na,b,c,d\n1,2,3,4\n", "header_line", 2, {"a": "1", "b": "2", "c": "3", "d": "4"}),
        ("2023,2024\n1,2\n", "header_line", 1, {"2023": "1", "2024": "2"}),
        ("a,b\nWhen?,Age?\nQID1,QID2\n2024-01-01,33\n2024-01-02,34\n", "data_line", 4, {"a": "2024-01-01", "b": "33"}),
        ("a,b,\n,Red,Blue\n1,Red,\n2,,Blue\n", "data_line", 3, {"a": "1", "b": "Red"}),
    ],
)
def test_a_doubtful_layout_names_the_setting_that_settles_it(content, setting, value, first):
    with pytest.raises(UnreadableFile, match=f"`{setting}`"):
        read(content)
    assert read(content, **{setting: value})[0] == first


@pytest.mark.parametrize("above", ["", "Population by country\n", "Population,,\n,,\n"])
def test_years_may_be_the_names_of_columns(above):
    assert read(f"{above}Country,2023,2024\nPeru,33,34\nChad,18,19\n")[0] == {
        "Country": "Peru",
        "2023": "33",
        "2024": "34",
    }


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('id\tx\tn\n1\t"Great, he said\t5\n2\tplain\t3\n3\ta 12"\t4\n', ['"Great, he said', "plain", 'a 12"']),
        ('id\tx\n1\t"Best" of May\n2\t"Hi"\n', ['"Best" of May', '"Hi"']),
        ("id\tx\n" + "1\ta\n" * 300 + '2\t"Best" of May\n', ["a"] * 300 + ['"Best" of May']),
        ('id\tx\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
        ('id|x\n1|"the \\"blue\\" one"\n2|"a 9\\" tin"\n3|C:\\temp\n', ['the "blue" one', 'a 9" tin', "C:\\temp"]),
        ('id,x\n1,"C:\\temp\\"\n2," ""a"", ""b"" "\n3, c\n', ["C:\\temp\\", ' "a", "b" ', " c"]),
        ("id,x\n1,Ann,\n", ["Ann"]),
        ("x\n1,5\n2,25\n", ["1,5", "2,25"]),
        ("id,x,y\n1,n/a,unknown\n2,5,6\n3,7,8\n", ["n/a", "5", "7"]),
        (",x\nAnn,Ely\nBob,Rye\n", ["Ely", "Rye"]),
        ("x,revenue\nShell,300\nBP,200\nTotal,180\n", ["Shell", "BP", "Total"]),
        ("id,x,n\n1,a,2\n2,b,3\n,,9\n", ["a", "b", ""]),
        ("id,Q1,x\n1,Q2,x\n2,Q1,y\n", ["x", "y"]),
        ("People,,\nx,y,z\nAnn,Ely,red\n", ["Ann"]),
        ("x\n---\nAnn\nBob\n\n(2 rows affected)\n", ["Ann", "Bob"]),
        ("x,name\n-,----\n1,Ann\n", ["1"]),
        (" id | x \n----+---\n  1 | Ann\n(1 row)\n\n", ["Ann"]),
    ],
    ids=range(17),
)
def test_cells_that_have_one_meaning(content, cells):
    assert [record["x"] for record in read(content)] == cells


def test_names_that_look_like_data_or_like_several_names():
    assert read(",0,1\n0,0.5,2\n") == [{"column_1": "0", "0": "0.5", "1": "2"}]
    assert read("Date of birth\n25 Mar 2024\n") == [{"Date of birth": "25 Mar 2024"}]


def test_one_cell_that_is_a_known_name_does_not_move_the_header():
    assert read("who,where\nBob,city\nDi,Bern\n", known=["name", "city"])[0] == {"who": "Bob", "where": "city"}


@pytest.mark.parametrize("last", ["Total,all,$750", "Total (300 items),,750.00", ",,750", "Sum,,1", "Total,all,900"])
def test_a_row_of_totals_is_not_loaded_unasked(last):
    text = "item,shop,price\n" + "pen,Ely,$2.50\n" * 300 + last
    with pytest.raises(UnreadableFile, match=r"line 302 .*`footer_lines` to 1"):
        read(text)
    assert len(read(text, footer_lines=1)) == 300


def test_lines_to_leave_out_above_and_below():
    text = "Report\n1,Ann\n2,Bob\n\nTotal,3\nEnd of report\n\n"
    records = read(text, column_names=("a", "b"), data_line=2, footer_lines=2)
    assert records == [{"a": "1", "b": "Ann"}, {"a": "2", "b": "Bob"}]


@pytest.mark.parametrize("content", ["a~|~b\n1~|~x\n", "a,b\n1;x\n2;y\n", "a    b\n1    x\n"])
def test_a_file_that_no_delimiter_fits_is_refused(content):
    with pytest.raises(UnreadableFile, match="`delimiter`"):
        read(content)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_bytes_that_are_not_text_are_found_by_their_line(end):
    with pytest.raises(UnreadableFile, match=r"line 5002 is not UTF-8 text.*`encoding`.*windows-1252"):
        read(end.join(["a,b", *["1,x"] * 5000, "2,é", "3,y"]).encode("cp1252"))


def test_a_byte_order_mark_wins_over_the_setting():
    assert read(CLEAN.encode("utf-8-sig"), encoding="cp1252") == RECORDS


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
    with pytest.raises(UnreadableFile, match=f"line 2: the value in column `x` .*`{setting}`"):
        column(type_, *cells, delimiter=delimiter)
    assert column(type_, *cells, delimiter=delimiter, **{setting: value})[0] == first
