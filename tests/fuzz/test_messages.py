"""Any input to a load ends in a commit that accounts for every record, or in an error of ours."""

import tempfile

from hypothesis import example, given
from hypothesis import strategies as st

from fuzz.effort import examples, usual_stack
from fuzz.mutations import as_json, damaged, mutated
from support.warehouse import Warehouse
from tapgate.core.errors import TapgateError
from tapgate.core.events import Record, Unreadable
from tapgate.singer.messages import parse_message

SCHEMA = {
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "integer", "minimum": 0, "maximum": 1000},
        "name": {"type": ["string", "null"], "maxLength": 9, "pattern": "^[a-z]", "enum": ["ann", "bob", None]},
        "price": {"type": "number", "multipleOf": 0.01, "exclusiveMaximum": 99},
        "at": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]},
        "lines": {"type": "array", "minItems": 1, "items": {"$ref": "#/definitions/line"}},
    },
    "definitions": {"line": {"type": "object", "properties": {"sku": {"type": "string"}, "free": {"type": "boolean"}}}},
}
ROW = {"id": 1, "name": "ann", "price": 1.5, "at": "2024-01-02T03:04:05Z", "lines": [{"sku": "a", "free": True}]}
MESSAGES = [
    {"type": "SCHEMA", "stream": "t", "schema": SCHEMA, "key_properties": ["id"]},
    {"type": "RECORD", "stream": "t", "record": ROW, "version": 1, "time_extracted": "2024-01-02T03:04:05Z"},
    {"type": "STATE", "value": {"bookmarks": {"t": {"id": 1}}}},
    {"type": "RECORD", "stream": "t", "record": {"id": 1, "_sdc_deleted_at": "2024-01-03T00:00:00Z"}},
    {"type": "RECORD", "stream": "u", "record": {"a": 1, "b": "x"}},
    {"type": "ACTIVATE_VERSION", "stream": "t", "version": 1},
]
WORDS = "BATCH allOf oneOf not if const patternProperties additionalProperties uniqueItems date time singer.decimal"
SETTINGS = st.sampled_from(
    [
        {},
        {"contract": "freeze-and-trim", "nesting": "tables", "text_widths": True},
        {"contract": "freeze-and-discard", "nesting": "flatten", "numbers": "decimal", "missing_fields": "keep"},
        {"contract": "freeze-and-raise", "deletes": "hard", "cast": False},
    ]
)


def as_lines(messages):
    return "".join(f"{as_json(message)}\n" for message in messages).encode()


INPUTS = st.one_of(
    mutated(MESSAGES, WORDS.split()).map(as_lines),
    mutated(MESSAGES[1:], WORDS.split()).map(lambda rest: as_lines([MESSAGES[0], *rest])),
    damaged(st.just(as_lines(MESSAGES))),
)


def records_in(data):
    """None where it is not plain, or the load should fail."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return None
    return sum(isinstance(parse_message(line), Record | Unreadable) for line in data.split(b"\n"))


@examples(12)
@given(INPUTS, SETTINGS)
@example(as_lines(MESSAGES), {})
@usual_stack()
def test_a_whole_load(data, settings):
    with tempfile.TemporaryDirectory() as folder:
        warehouse = Warehouse(folder)
        outcome = warehouse.load(data, **settings)
        assert "DuckDB could not" not in outcome.said and "could not be prepared" not in outcome.said
        if outcome.exit == 0:
            streams, stray = outcome.report.streams.values(), outcome.report.unreadable_lines
            assert records_in(data) in (None, stray + sum(stream.read for stream in streams))
            assert warehouse.column("select count(*) from bad") == [stray + sum(stream.bad for stream in streams)]


@examples(150)
@given(INPUTS)
@usual_stack()
def test_single_lines(data):
    for line in data.split(b"\n"):
        try:
            message = parse_message(line)
        except TapgateError:
            continue
        assert message or not line.decode().removeprefix("\ufeff").strip()
