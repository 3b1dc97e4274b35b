"""A tap's full tables and increments in each destination."""

import json

import pytest

from support.destinations.backend import Dataset, backends_with
from support.destinations.target import ScriptedTarget
from support.mirroring import BY_V, FULL, at, marks, rows, table, tap
from support.played_tap import entry, sends
from support.warehouse import messages
from tapgate.core.events import Complete
from tapgate.core.scopes import Range


@pytest.fixture
def target(tmp_path):
    return Dataset(tmp_path, ScriptedTarget())


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
def test_a_stored_row_is_recognised_in_every_destination(dataset):
    fields = {
        "id": {"type": "integer"},
        "at": {"type": "string", "format": "date-time"},
        "any": {},
        "list": {"type": ["array", "null"], "items": {"properties": {"n": {"type": "number"}}}},
    }

    def run(*ids):
        values = '"at":"2024-01-01T10:00:00.5+02:00","any":{"b":1.50, "a":[]}'
        return [f"SCHEMA a [] {json.dumps(fields)}", *(f'RECORD a {{"id":{id},{values}}}' for id in ids)]

    source, bookmark = tap(dataset, {}), marks(a=at("2024-01-01T08:00:00.5Z", "at"))
    assert not (source.sync(*run(1, 1)).error or source.sync(*run(1, 1, 2), bookmark).error)
    source.entries[0] = entry("a", **{"replication-key": "at", "table-key-properties": []})
    source.entries[0]["schema"] = {"properties": fields}
    source.sync(*run(2, 3), bookmark)
    assert dataset.column("select id from a order by id") == [2, 3]


def test_a_full_table_loses_the_rows_that_did_not_come(dataset):
    source = tap(dataset, FULL)
    for ids in ([1, 2], [1, 3]):
        assert not source.sync(sends("a", *ids), sends("b", 1), marks(b=1)).error
    assert dataset.rows("select id, _sdc_deleted_at is null from a order by id") == [[1, True], [2, False], [3, True]]


# A Singer target, which cannot be read back or told to remove some rows.


@pytest.mark.parametrize("keys", [True, False])
def test_a_target_is_told_to_swap_a_full_table(target, keys):
    source = tap(target, FULL)
    for ids in ([1, 2], [1]):
        assert not source.sync(table(keys, *ids)).error
    assert target.column("select id from a") == [1]


@pytest.mark.parametrize("catalog", [{}, BY_V])
def test_a_target_gets_no_row_twice(target, catalog):
    source, end = tap(target, catalog), marks(a=at(10) if catalog else {})
    source.sync(rows((1, 10)), end)
    assert "`write: append`" in str(source.sync(rows((1, 10), (2, 20)), end).error)
    assert target.column("select id from a") == [1]


def test_a_scope_stops_its_stream_before_a_target_has_its_rows_twice(target):
    run = [messages(rows((1, 10))), Complete("a", Range("v", "10", None))]
    assert not target.run(run).error
    assert "--full-refresh" in str(target.run([*run, messages(sends("b", 1))]).error)
    assert (target.column("select id from a"), target.column("select id from b")) == ([1], [1])


def test_a_bad_record_that_comes_again_takes_the_place_of_its_copy(dataset):
    for good in ([(1, 10)], [], []):
        given = "\n".join([rows(*good, ("x", 20)), marks(a=at(20))])
        assert dataset.load(given, contract={"types": "freeze-and-discard"}).exit == 0
    assert dataset.column("select status from bad order by _tapgate_sequence") == ["superseded", "superseded", "kept"]
