"""Where exactly a text file's limits lie, shown with small ones."""

import csv
import io

import pytest

from tapgate.formats import json_stream, text
from tapgate.formats.csv import rows as csv_rows
from tapgate.formats.text import BadRow, Row, TextFile, UnreadableFile


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 7)
    monkeypatch.setattr(text, "MOST_CHARACTERS", 100)
    monkeypatch.setattr(json_stream, "_READ_CHARACTERS", 7)
    monkeypatch.setattr(json_stream, "MOST_CHARACTERS", 100)


def opened(content, encoding="utf-8"):
    return TextFile.open(io.BytesIO(content.encode(encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_a_line(end, encoding):
    opened(end.join(["a", *["x" * 100] * 9]), encoding).check_lines()
    for after in ([], ["b"]):
        with pytest.raises(UnreadableFile, match="more than 100 characters"):
            opened(end.join(["a", "x" * 101, *after]), encoding).check_lines()


def test_a_json_record_and_not_its_file():
    records = ['{"a":"%s"}' % ("x" * 70)] * 9
    assert len(list(json_stream.read_json(opened(f"[{','.join(records)}]")))) == 9
    with pytest.raises(UnreadableFile, match="line 2 has more than 100 characters"):
        list(json_stream.read_json(opened('[{},\n{"a":"%s"}]' % ("x" * 200))))


def test_a_quote_that_is_never_closed_holds_only_a_cells_worth(monkeypatch):
    monkeypatch.setattr(csv_rows, "_LONGEST_CELL", 100)
    lines = iter(['"open\n', *["a,b\n"] * 1000])
    before = csv.field_size_limit(1)
    try:
        rows = (row for row, _ in csv_rows.split_rows(lines, csv_rows.Dialect(",")))
        assert isinstance(next(rows), BadRow) and next(rows) == Row(2, 2, ["a", "b"])
    finally:
        csv.field_size_limit(before)
    assert len(list(lines)) > 900
