import io
import json

import pytest

from tapgate.formats import json_stream
from tapgate.formats.text import BadRow, TextFile, UnreadableFile


@pytest.fixture(params=[1, 7, 2**20], autouse=True)
def read_size(request, monkeypatch):
    monkeypatch.setattr(json_stream, "_READ_CHARACTERS", request.param)


def read(text, path=None):
    rows = json_stream.read_json(TextFile.open(io.BytesIO(text.encode())), path)
    return [(row.line, row.cause if isinstance(row, BadRow) else bytes(row.record).decode()) for row in rows]


@pytest.mark.parametrize(
    ("text", "path", "rows"),
    [
        ('{"a":\r\n1.10}', None, [(1, '{"a":  1.10}')]),
        (
            '\ufeff[\r\n{"a":"]\\""},\r\n\r\n-1.5e10,\r{}]',
            None,
            [(2, '{"a":"]\\""}'), (4, "not a JSON object"), (5, "{}")],
        ),
        ('{"a":1}\n{"a":NaN}\n[{}]\n[]', None, [(1, '{"a":1}'), (2, '{"a":NaN}'), (3, "{}")]),
        ('{"x":{"b":[{}]},\n"a":{"b":[{"n":1},\n{"n":2}]},"z":1}', "a.b", [(2, '{"n":1}'), (3, '{"n":2}')]),
        ('[{"a.b":[{"n":1}]},\n{"a.b":null},{"a.b":{"n":2}}]', "/a.b", [(1, '{"n":1}'), (2, '{"n":2}')]),
    ],
)
def test_records_keep_their_spelling_and_their_line(text, path, rows):
    assert read(text, path) == rows


@pytest.mark.parametrize(
    ("text", "path", "said"),
    [
        ('[{"a":1},\n{"a":2}', None, r"line 2 is not valid JSON \(it ends too soon"),
        ('[{"a":1}\n{"a":2}]', None, r"line 2 is not valid JSON \(Expecting ','"),
        ('[{"a":\n\ntru}]', None, "line 3 is not valid JSON"),
        ('{"items":[]}', "data", "no field `data`.*`record_path`"),
        ("// exported on Monday\n[{}]", None, "line 1 .*a comment"),
        ("```json\n[{}]", None, "line 1 .*a code fence"),
        ("[" * 5000, None, "nested too deeply"),
    ],
)
def test_a_broken_document_is_unreadable(text, path, said):
    with pytest.raises(UnreadableFile, match=said):
        read(text, path)


def test_a_large_file_is_not_read_ahead():
    data = io.BytesIO(json.dumps({"data": [{"t": "x" * 1000}] * 4000}).encode())
    rows = json_stream.read_json(TextFile.open(data), "data")
    next(rows)
    assert data.tell() < 2**21
