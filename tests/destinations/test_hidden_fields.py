"""Hiding a field that is stored already, wherever a destination keeps its values."""

import json

import pytest

from tapgate.core.bad_records import BadRecordFilter

PIN = {"type": "object", "properties": {"pin": {"type": "string"}, "kind": {"type": "string"}}}
FIELDS = {"id": {"type": "integer"}, "code": {"type": "integer"}, "card": PIN, "free": {}}
FIELDS |= {"cards": {"type": "array", "items": PIN}}
CARD = {"pin": "hunter2", "kind": "visa"}
RECORD = {"id": 1, "code": "hunter2", "card": CARD, "cards": [CARD], "free": {"deep": [CARD]}}
RUN = f'SCHEMA t ["id"] {json.dumps(FIELDS)}\nRECORD t {json.dumps(RECORD)}'
NUMBER = 'RECORD t {"id":2,"code":4471}'


@pytest.mark.parametrize(
    ("nesting", "columns"),
    [
        ("native", "t.card, t.cards, t.code, t.code__v_string, t.free"),
        ("tables", "t.card__pin, t.code, t.code__v_string, t.free, t__cards.pin"),
    ],
)
def test_a_run_stops_until_the_stored_values_are_gone(dataset, nesting, columns):
    dataset.load(f"{RUN}\nRECORD t {json.dumps(RECORD | {'id': None})}\nhunter2\n{NUMBER}", nesting=nesting)
    hidden = {"exclude": ["code", "*.pin"], "nesting": nesting}
    outcome = dataset.load(RUN, **hidden)
    assert (outcome.exit, f": {columns}. " in outcome.said) == (2, True), outcome.said

    assert dataset.load(RUN, write="replace", **hidden).exit == 0
    assert dataset.load(RUN, **hidden).exit == 0
    stored = str([dataset.rows(f"select * from {table}") for table in dataset.rows("TABLES")])
    bad = str([batch.to_pylist() for batch in dataset.destination.bad_records("raw", BadRecordFilter())])
    assert [("hunter2" in text, "visa" in text) for text in (stored, bad)] == [(False, True)] * 2
