"""CSV that goes to Arrow in bulk ends exactly as it does row by row."""

import io
import random

from support.files_project import FilesProject
from support.seeds import seeds
from tapgate.formats.arrow_records import json_rows
from tapgate.formats.csv import columns as csv_stretches
from tapgate.formats.csv.columns import typed_parts
from tapgate.formats.csv.file import CsvFile
from tapgate.formats.csv.layout import CsvOptions
from tapgate.formats.text import BadRow, RowColumns, TextFile, UnreadableFile
from tapgate.schema.values import dump_json
from tapgate.sources.files import contents
from tapgate.sources.files.readers import cell_types

INTEGERS = ["0", "7", "-12", "9007199254740993", "", "007", "-0", " 5", "(3)", "1 000", "12.0", "9" * 19, "n/a", "~"]
NUMBERS = ["1.5", "2.50", "3", "", "0.125", "1.234", "1e3", "-0.0", "1,5", "1,234", "1.234,5", "NaN", "0." + "1" * 25]
DATES = ["2024-01-31", "2024-02-29", "", "2024-02-30", "2024-01-31 10:00:00", "25.03.2024", "03/04/2024", "soon"]
TEXTS = ["a", "é 😀", "", " ", 'say "hi"', "x\ny", "x\r\n\r\ny", "x\ry", "a,b;c\t", "NULL", "\ufeff", "\xa0", "\u2028"]
COLUMNS = [
    ({"type": "integer", "minimum": 0}, INTEGERS),
    ({"type": "number"}, NUMBERS),
    ({"type": "number", "maximum": 2}, INTEGERS),
    ({"type": "number", "multipleOf": 0.01}, NUMBERS),
    ({"type": "string", "format": "singer.decimal"}, NUMBERS),
    ({"type": "string", "format": "date"}, DATES),
    ({"type": "string", "format": "date-time"}, ["2024-01-31T10:00:00.5+02:00", *DATES]),
    ({"type": "string", "format": "time"}, ["10:00:00", "1:05 PM", "", "noon"]),
    ({"type": "boolean"}, ["true", "FALSE", "", " true", "yes"]),
    ({"type": "object"}, ['{"a": 1.10}', "[]", "", "{", "null", '{"a": "\\ud800"}', "[" * 250 + "]" * 250]),
    ({"type": "string", "maxLength": 3}, TEXTS),
    ({"type": "string"}, TEXTS),
]


def random_csv(chance):
    """Its text, and the schemas of its columns."""
    columns = chance.choices(COLUMNS, k=chance.randint(1, 5))
    pools = [values[: chance.choice([2, 4, 6, None])] for _, values in columns]
    delimiter, end = chance.choice(",;\t|"), chance.choice(["\n", "\r\n", "\r"])
    header = delimiter.join(f"c{number}" for number in range(len(columns)))
    spare = chance.choice(["", "", "", delimiter])
    faults = ["1" + delimiter * 7, '"open', '"a"b', '5" nail', header + spare, "\0", "a", " ", f'1{delimiter} "a"']
    odd_rows = ["", "", delimiter * (len(columns) - 1) + spare, *chance.sample(faults, chance.choice([0, 0, 1, 3]))]

    def cell(text):
        is_quoted = chance.random() < 0.1 or any(mark in text for mark in f'"\r\n{delimiter}')
        return '"' + text.replace('"', '""') + '"' if is_quoted else text

    def row():
        cells = (cell(chance.choice(pool)) for pool in pools)
        return chance.choice(odd_rows) if chance.random() < 0.1 else delimiter.join(cells) + spare

    lines = [*chance.choice([[], [], ["Report é", ""]]), header + spare, *(row() for _ in range(chance.randrange(60)))]
    fields = {
        f"c{number}": schema | ({"type": [schema["type"], "null"]} if chance.random() < 0.8 else {})
        for number, (schema, _) in enumerate(columns)
    }
    return end.join(lines) + chance.choice([end, ""]), fields


def spelt(read):
    try:
        parts = list(read())
    except UnreadableFile as error:
        return str(error), 0
    rows = []
    for part in parts:
        if isinstance(part, RowColumns):
            records = map(dump_json, json_rows(part.batch))
            rows += zip(part.lines.to_pylist(), part.last_lines.to_pylist(), records, strict=True)
        else:
            rows.append(part if isinstance(part, BadRow) else (part.line, part.last_line, dump_json(part.record)))
    return rows, sum(len(part.batch) for part in parts if isinstance(part, RowColumns))


@seeds(4)
def test_columns_mean_what_rows_do(monkeypatch, seed):
    chance, in_bulk = random.Random(seed), 0
    for _ in range(50):
        monkeypatch.setattr(csv_stretches, "_STRETCH_CHARACTERS", chance.choice([40, 300, 10_000]))
        text, fields = random_csv(chance)
        options = CsvOptions(None, None, chance.choice([None, None, ".", ","]), chance.choice([None, "dmy"]))
        data = io.BytesIO(text.encode())
        try:
            file = CsvFile.open(TextFile.open(data), options, fields)
        except UnreadableFile:
            continue
        types = {name: type_ for name, type_ in cell_types({"properties": fields}).items() if type_}
        rows, count = spelt(lambda file=file, types=types: typed_parts(file, types))
        assert rows == spelt(lambda file=file, types=types: file.typed_rows(types))[0], text
        in_bulk += count
    assert in_bulk > 200


@seeds(5)
def test_both_routes_give_the_same_tables(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(csv_stretches, "_STRETCH_CHARACTERS", 300)
    text, fields = random_csv(chance)
    stream = {"schema": {"properties": fields}, "decimal_mark": chance.choice(".,"), "date_order": "mdy"}
    settings = {
        "contract": chance.choice(["evolve", "freeze-and-trim", "freeze-and-discard"]),
        "cast": chance.random() < 0.7,
        "transforms": chance.choice([[], [], [{"field": "c0", "type": "HASH", "key": False}]]),
    }
    cut, results = chance.randint(min(40, len(text)), len(text)), []
    for route, from_bytes in {"bulk": 0, "rows": 2**60}.items():
        monkeypatch.setattr(contents, "BULK_FROM_BYTES", from_bytes)
        files = FilesProject(tmp_path / route)
        files.stream |= stream | {"encoding": "utf-8"}
        said = []
        for part in (text[:cut], text[cut:]):
            files.write("a.csv", part, "ab")
            said += [files.sync(**settings), files.report.streams["t"].breaches]
        rows = files.placed(", ".join(f"{name}::varchar" for name in files.rows("COLUMNS t")))
        bad = files.rows("select action, message, record from bad order by _tapgate_sequence")
        results.append((said, files.types(), rows, [(*row, sorted(record)) for *row, record in bad]))
    assert results[0] == results[1]
