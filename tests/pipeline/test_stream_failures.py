"""A stream that fails keeps its table and its bookmark, and the others go on unless they share its state."""

import json

import pytest

from support.played_tap import Source, entry, sends
from support.warehouse import messages
from tapgate.core.errors import SourceError
from tapgate.core.events import StreamFailed

REKEYED = 'SCHEMA a ["v"] {"id":{"type":"integer"},"v":{"type":"integer"}}\nRECORD a {"id":9,"v":9}'
MISFIT = 'RECORD a {"id":9,"v":"x"}'
RAISE = {"contract": {"types": "freeze-and-raise"}}


def state(**bookmarks):
    return f"STATE {json.dumps({'bookmarks': bookmarks})}"


def ids(warehouse):
    return [warehouse.column(f"select id from {table} order by id") for table in "ab"]


@pytest.fixture
def source(warehouse):
    source = Source(warehouse)
    source.sync(sends("a", 1), sends("b", 1), state(a=1, b=1))
    return source


def test_a_changed_key_fails_its_stream_and_keeps_what_came_before_its_last_state(source, warehouse):
    before = [sends("a", 2), state(a=2, b=1), sends("a", 3)]
    report = source.sync(*before, REKEYED, sends("b", 2), state(a=9, b=2), sends("b", 3), state(a=9, b=3))
    assert (ids(warehouse), source.state) == ([[1, 2], [1, 2, 3]], {"bookmarks": {"a": 2, "b": 3}})
    assert report.error.exit_code == 1
    assert "its keys changed" in str(report.error) and "The other streams are loaded" in str(report.error)
    assert [(stream.finished, bool(stream.error)) for stream in report.streams.values()] == [
        (False, True),
        (True, False),
    ]


def test_a_checkpoint_after_the_failure_holds_its_bookmark_too(source, warehouse):
    source.sync(REKEYED, sends("b", 2), state(a=9, b=2), sends("b", 3), exit=1, checkpoint={"rows": 1})
    assert (ids(warehouse), source.state) == ([[1], [1, 2]], {"bookmarks": {"a": 1, "b": 2}})


def test_a_contract_stop_loads_nothing_of_its_stream_and_keeps_the_record(source, warehouse):
    report = source.sync(sends("a", 2), state(a=2, b=1), MISFIT, sends("b", 2), state(a=9, b=2), **RAISE)
    assert (ids(warehouse), source.state) == ([[1], [1, 2]], {"bookmarks": {"a": 1, "b": 2}})
    assert (report.error.exit_code, report.stopped) == (3, False)
    assert warehouse.rows("select stream, action from bad") == [["a", "raised"]]


def test_each_stream_that_stops_keeps_its_record(source, warehouse):
    report = source.sync(sends("a"), sends("b"), MISFIT, MISFIT.replace(" a ", " b "), state(a=9, b=9), **RAISE)
    assert (ids(warehouse), source.state, report.stopped) == ([[1], [1]], {"bookmarks": {"a": 1, "b": 1}}, True)
    assert warehouse.column("select stream from bad order by stream") == ["a", "b"]


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ('STATE {"position":9}', "they share one state"),
        ('STATE {"bookmarks":{"a":9,"b":2},"lsn":5}', "they share one state"),
        (state(a=9, b=2, shared=4), "they share one state"),
        (state(b=2), "'a' has no bookmark of its own"),
        (state(a={"partitions": [{"context": {"b": 2}}]}, b=2), "'a' has no bookmark of its own"),
    ],
)
@pytest.mark.parametrize(("fault", "settings"), [(REKEYED, {}), (f"{sends('a')}\n{MISFIT}", RAISE)])
def test_streams_that_share_a_state_fail_together(source, warehouse, later, cause, fault, settings):
    report = source.sync(sends("b", 2), fault, later, **settings)
    assert (ids(warehouse), source.state) == ([[1], [1]], {"bookmarks": {"a": 1, "b": 1}})
    assert f"The other streams fail with it, as {cause}" in str(report.error)
    assert not any(stream.finished for stream in report.streams.values())


@pytest.mark.parametrize("parent", ["a", "b"])
def test_a_parent_and_its_child_fail_together(source, warehouse, parent):
    source.entries = [
        entry(stream, **({} if stream == parent else {"parent-tap-stream-id": parent})) for stream in "ab"
    ]
    report = source.sync(REKEYED, sends("b", 2), state(a=9, b=2))
    assert ids(warehouse) == [[1], [1]] and "are parent and child" in str(report.error)


@pytest.mark.parametrize(("write", "stored"), [("append", [1]), ("merge", [1, 2])])
def test_rows_that_the_failed_streams_bookmark_may_bring_again_are_not_appended(source, warehouse, write, stored):
    source.sync(REKEYED, sends("b", 2), state(a=9, b={}), streams={"b": {"write": write}})
    assert ids(warehouse) == [[1], stored]


def test_a_taps_log_based_streams_fail_together(source, warehouse):
    source.entries = [entry(stream, **{"replication-method": "LOG_BASED"}) for stream in "ab"]
    report = source.sync(REKEYED, sends("b", 2), state(a=9, b=2))
    assert ids(warehouse) == [[1], [1]] and "share one position" in str(report.error)


def test_the_others_are_swapped_in_and_the_failed_one_is_not(source, warehouse):
    source.sync(sends("a", 5), MISFIT, sends("b", 5), write="replace", **RAISE)
    assert ids(warehouse) == [[1], [5]]


def test_too_many_bad_records_cancel_only_their_own_streams_swap(source, warehouse):
    contract = {"types": "freeze-and-discard", "max_bad": 0}
    report = source.sync(sends("a", 5), MISFIT, sends("b", 5), write="replace", contract=contract)
    assert (ids(warehouse), report.error.exit_code) == ([[1], [5]], 3)


def test_a_routed_table_is_not_rebuilt_without_one_of_its_streams(warehouse):
    source, settings = Source(warehouse), {"route": {"table": "merged"}, **RAISE}
    source.sync(sends("a", 1), sends("b", 1), **settings)
    report = source.sync(sends("a", 5), MISFIT, sends("b", 5), full_refresh=True, **settings)
    assert warehouse.column("select id from merged") == [1, 1]
    assert "'b' is not refreshed, as it shares the table merged with 'a'" in str(report.error)


def test_a_stream_that_failed_in_the_first_run_may_still_make_its_table(warehouse):
    given = [StreamFailed("a", SourceError("gone")), messages(sends("b", 1))]
    assert str(warehouse.run(given, contract="freeze-and-discard").error).startswith("gone")
    warehouse.load(f"{sends('a', 2)}\n{sends('b', 2)}", contract="freeze-and-discard")
    assert ids(warehouse) == [[2], [1, 2]]


def test_a_field_that_may_be_a_hidden_one_stops_only_its_stream(warehouse):
    settings = {"streams": {"a": {"exclude": ["pin"]}}}
    warehouse.load(f'RECORD a {{"id":1,"pin":"secret"}}\nRECORD b {{"id":1}}\n{state(a=1, b=1)}', **settings)
    later = f'RECORD a {{"id":2,"code":"secret"}}\nRECORD b {{"id":2}}\n{state(a=2, b=2)}'
    outcome = warehouse.load(later, **settings)
    assert (outcome.exit, ids(warehouse), outcome.states) == (2, [[1], [1, 2]], [{"bookmarks": {"a": 1, "b": 2}}])
    assert warehouse.rows("COLUMNS a") == ["id"] and warehouse.load(later, **settings).exit == 2
