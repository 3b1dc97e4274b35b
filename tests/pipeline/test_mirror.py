"""A tap's full tables and increments end equal to the source, or their stream stops and loses nothing."""

import json

import pytest

from support.mirroring import BY_V, FULL, at, marks, rows, table, tap
from support.played_tap import Source, entry, sends


def live(source):
    return source.warehouse.column("select id from a where _sdc_deleted_at is null order by id")


@pytest.fixture(params=[True, False], ids=["keys", "no keys"])
def keys(request):
    return request.param


# Full tables.


@pytest.mark.parametrize(("deletes", "stored"), [("soft", [1, 2, 3]), ("hard", [1, 3])])
def test_a_row_that_a_full_table_has_lost_is_deleted(warehouse, deletes, stored):
    source = tap(warehouse, FULL)
    for ids in ([1, 2], [1, 3]):
        assert not source.sync(sends("a", *ids), sends("b", 1), marks(b=1), deletes=deletes).error
    assert (live(source), warehouse.column("select id from a order by id")) == ([1, 3], stored)


def test_a_full_table_that_fails_is_read_again_from_its_start(warehouse, keys):
    source = tap(warehouse, FULL)
    source.sync(table(keys, 1, 2, 3), marks(a={"last_id": 3}))
    source.sync(table(keys, 1), marks(a={"last_id": 1}), exit=1, checkpoint={"rows": 1})
    assert live(source) == [1, 2, 3]
    source.sync(table(keys, 1, 2, 4))
    assert (source.given, live(source)) == ({"bookmarks": {}}, [1, 2, 4])


def test_a_full_table_is_emptied_by_its_schema_and_not_by_silence(warehouse, keys):
    source = tap(warehouse, FULL)
    source.sync(table(keys, 1))
    source.sync(sends("b"))
    assert live(source) == [1]
    source.sync(table(keys))
    assert live(source) == []


@pytest.mark.parametrize("record", ['RECORD a {"id":2,"v":"x"}', '{"type":"RECORD","stream":"a","record":{"id":2'])
def test_a_row_whose_record_is_bad_stays(warehouse, record):
    source = tap(warehouse, FULL)
    source.sync(sends("a", 1, 2))
    for _ in range(2):
        assert not source.sync(sends("a", 1), record, contract={"types": "freeze-and-discard"}).error
    assert live(source) == [1, 2]


@pytest.mark.parametrize("end", ["", "ACTIVATE a 2"])
@pytest.mark.parametrize("record", ['RECORD a {"id":1}', '{"type":"RECORD","stream":"a","record":{"id":1'])
def test_a_row_whose_record_has_no_table_stays(warehouse, record, end):
    source, config = tap(warehouse, FULL), {"route": {"table": "t_{v}"}, "deletes": "hard"}
    source.sync(sends("a"), 'RECORD a {"id":1,"v":7}', 'RECORD a {"id":2,"v":7}', **config)
    assert not source.sync(sends("a"), record, 'RECORD a {"id":2,"v":7}', end, **config).error
    assert warehouse.column("select id from t_7 order by id") == [1, 2]


def test_a_tap_with_versions_goes_on_where_it_failed(warehouse):
    source, first, second = tap(warehouse, FULL), 'RECORD a {"id":1} {"version":2}', 'RECORD a {"id":3} {"version":2}'
    source.sync(sends("a", 1, 2), "ACTIVATE a 1")
    source.sync(sends("a"), first, marks(a={"xmin": 7}), exit=1)
    assert not source.sync(sends("a"), second, "ACTIVATE a 2", marks(a={"xmin": None})).error
    assert (source.given, live(source)) == ({"bookmarks": {"a": {"xmin": 7}}}, [1, 3])


def test_a_child_keeps_the_rows_of_the_parents_that_were_not_read(warehouse, keys):
    source = tap(warehouse, FULL | {"parent-tap-stream-id": "b"})
    for id in (1, 2):
        assert not source.sync(table(keys, id), sends("b", id), marks(b=at(id))).error
    assert live(source) == [1, 2]


def test_the_child_of_a_full_table_is_one_too(warehouse):
    source = tap(warehouse, FULL | {"parent-tap-stream-id": "b"}, FULL)
    for id in (1, 2):
        source.sync(sends("a", id), sends("b", id), marks(a={"partitions": [{"context": {"b": id}}]}, b={}))
    assert live(source) == [2]


@pytest.mark.parametrize(
    ("is_interleaved", "bookmark", "ids", "stops"),
    [
        (True, {"partitions": [{"context": {"b": 1}}]}, [2, 3], False),
        (True, {}, [2, 3], True),
        (False, {"partitions": [{"context": {"b": 1}}]}, [2, 3], True),
        (False, {}, [3], True),
    ],
)
def test_a_child_that_the_catalog_does_not_name_loses_no_rows(warehouse, is_interleaved, bookmark, ids, stops):
    source, parts = tap(warehouse, FULL), [sends("a", 1), sends("a", 2), sends("b", 1), sends("b", 2)]
    source.sync(*(parts[n] for n in ([0, 2, 1, 3] if is_interleaved else range(4))), marks(a=bookmark, b=at(2)))
    error = source.sync(sends("a", *ids), sends("b", 3), marks(a=bookmark, b=at(3))).error
    assert (live(source), "may be a child" in str(error), bool(error)) == ([1, 2, 3], stops, stops)


def test_a_state_that_is_not_by_stream_may_have_limited_a_full_table(warehouse, keys):
    source = tap(warehouse, FULL)
    source.sync(table(keys, 1, 2), 'STATE {"offset":2}')
    assert "not kept by stream" in str(source.sync(table(keys, 2)).error)
    assert live(source) == [1, 2]


@pytest.mark.parametrize(("choice", "left"), [("mirror", [1]), ("keep", [1, 2])])
def test_rows_from_before_mirroring_go_only_by_the_users_choice(warehouse, keys, choice, left):
    source, keep = tap(warehouse, FULL), {"write": "merge" if keys else "append"}
    warehouse.load("\n".join([table(keys, 1, 2), marks(b=1)]))
    report = source.sync(table(keys, 1), sends("b", 2), marks(b=2))
    assert (report.error.exit_code, live(source), warehouse.column("select id from b")) == (2, [1, 2], [2])
    assert "`replication: full_table`" in str(report.error) and f"`write: {keep['write']}`" in str(report.error)
    settings = keep if choice == "keep" else {"replication": "full_table"}
    assert not source.sync(table(keys, 1), streams={"a": settings}).error
    assert sorted(set(live(source))) == left


def test_rows_from_before_mirroring_that_all_come_again_need_no_choice(warehouse, keys):
    source = tap(warehouse, FULL)
    warehouse.load(table(keys, 1, 2))
    assert not (source.sync(table(keys, 1, 2, 3)).error or source.sync(table(keys, 3)).error)
    assert live(source) == [3]


def test_a_full_table_by_the_settings_may_be_merged(warehouse):
    source = tap(warehouse, {})
    for ids in ([1, 2], [1]):
        source.sync(sends("a", *ids), streams={"a": {"replication": "full_table", "write": "merge"}})
    assert warehouse.rows("select id, _sdc_deleted_at is null from a order by id") == [[1, True], [2, False]]


def test_a_routed_full_table_leaves_the_other_streams_rows(warehouse, keys):
    source = tap(warehouse, FULL)
    other = sends("b", 2) if keys else rows(2).replace(" a ", " b ")
    source.sync(table(keys, 1, 2), other, marks(b=1), route={"table": "both"})
    assert not source.sync(table(keys, 1), route={"table": "both"}).error
    query = 'select _tapgate_stream, id from "both" where _sdc_deleted_at is null order by all'
    assert warehouse.rows(query) == [["a", 1], ["b", 2]]


# A catalog that is silent.


def test_a_silent_stream_stops_once_it_matters(warehouse, keys):
    source = tap(warehouse, {})
    assert not (source.sync(table(keys, 1, 2)).error or source.sync(table(keys, 1, 2, 3)).error)
    report = source.sync(table(keys, 1, 2))
    assert "1 of its stored rows did not come again" in str(report.error)
    assert (live(source), report.streams["a"].finished) == ([1, 2, 3], False)


@pytest.mark.parametrize("checkpoint", [1, 100])
def test_a_silent_stream_with_a_bookmark_adds_until_a_row_comes_twice(warehouse, checkpoint):
    source = tap(warehouse, {})
    assert not (source.sync(rows(1), marks(a=1)).error or source.sync(rows(2), marks(a=2)).error)
    assert "`write: append`" in str(source.sync(rows(2, 3), marks(a=3), checkpoint={"rows": checkpoint}).error)
    assert (live(source), source.state) == ([1, 2], {"bookmarks": {"a": 2}})


def test_rows_that_look_alike_past_a_bookmark_all_count(warehouse):
    source = tap(warehouse, {})
    for sent, id in ((20, 2), (40, 3)):
        assert not source.sync(rows(1, id), marks(a={"sent": sent})).error
    assert live(source) == [1, 1, 2, 3]


# Increments without keys.

STORED = (1, 10), (2, 20), (3, 20), (4, 30), (5, 30)
PARTS = {"partitions": [{"context": {"shop": shop}, **at(value)} for shop, value in ((1, 20), (2, 30))]}


@pytest.mark.parametrize("checkpoint", [1, 100])
@pytest.mark.parametrize(
    ("bookmark", "sent", "ids"),
    [
        pytest.param(at(30), [(4, 30), (5, 30), (6, 40)], [1, 2, 3, 4, 5, 6], id="at the bookmark"),
        pytest.param(at(30), [(4, 30), (6, 30)], [1, 2, 3, 4, 6], id="changed at the bookmark"),
        pytest.param(at(30), [(6, 40)], [1, 2, 3, 4, 5, 6], id="after it"),
        pytest.param(at(30), [(2, 20), (7, 20), (4, 30), (5, 30)], [1, 2, 4, 5, 7], id="looks back"),
        pytest.param(at(30), [(6, 10), (4, 30), (5, 30)], [1, 2, 3, 4, 5, 6], id="a late row"),
        pytest.param(PARTS, [(2, 20), (5, 30), (6, 40)], [1, 2, 3, 4, 5, 6], id="in partitions"),
        pytest.param({}, [(1, 10), (7, 20), (4, 30), (5, 30)], [1, 4, 5, 7], id="from the start"),
    ],
)
def test_an_increment_replaces_what_it_has_sent_again(warehouse, bookmark, sent, ids, checkpoint):
    source = tap(warehouse, BY_V)
    source.sync(rows(*STORED), marks(a=bookmark))
    assert not source.sync(rows(*sent), marks(a=at(40)), checkpoint={"rows": checkpoint}).error
    assert live(source) == ids


def test_an_increment_that_fails_at_its_bookmark_loses_nothing(warehouse):
    source = tap(warehouse, BY_V)
    source.sync(rows(*STORED), marks(a=at(30)))
    source.sync(rows((4, 30)), marks(a=at(30)), exit=1)
    assert live(source) == [1, 2, 3, 4, 5]
    source.sync(rows((4, 30), (6, 40)), marks(a=at(40)), exit=1)
    source.sync(rows((6, 40), (7, 50)), marks(a=at(50)))
    source.sync(rows((1, 10), (7, 50)), marks(a=at(50)))
    assert live(source) == [1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("max_bad", [0, 9])
@pytest.mark.parametrize("earlier", [[], [(1, 10)]], ids=["no rows", "rows"])
def test_a_bad_record_at_the_bookmark_is_kept_once(warehouse, earlier, max_bad):
    source, contract = tap(warehouse, BY_V), {"types": "freeze-and-discard", "max_bad": max_bad}
    for good in (earlier, [], []):
        source.sync(rows(*good, ("x", 20), ("x", 20)), marks(a=at(20)), contract=contract)
    assert warehouse.replay().streams["a"].replayed == 2


@pytest.mark.parametrize(("then", "kept"), [("y", ["y"]), (2, [])])
@pytest.mark.parametrize("first", ["x", 1])
def test_a_record_at_the_bookmark_replaces_the_earlier_one_good_or_bad(warehouse, first, then, kept):
    source = tap(warehouse, BY_V)
    for id in (first, then):
        source.sync(rows((id, 20)), marks(a=at(20)), contract={"types": "freeze-and-discard"})
    assert warehouse.column("select record ->> 'id' from bad where status = 'kept'") == kept
    assert live(source) == ([] if kept else [2])


@pytest.mark.parametrize(("stored", "sent"), [({1: 100, 2: 200}, {2: 200, 3: 300}), ({1: 0, 2: 0}, {3: 300})])
def test_a_bookmark_does_not_replace_the_other_rows_of_its_microsecond(warehouse, stored, sent):
    source, fields = tap(warehouse, BY_V), {"id": {"type": "integer"}, "v": {"type": "string", "format": "date-time"}}
    for nanos in (stored, sent):
        pairs = [(id, f"2024-01-01T00:00:00.123456{nano:03}Z") for id, nano in nanos.items()]
        records = (f"RECORD a {json.dumps({'id': id, 'v': time})}" for id, time in pairs)
        assert not source.sync(f"SCHEMA a [] {json.dumps(fields)}", *records, marks(a=at(pairs[-1][1]))).error
    assert live(source) == [1, 2, 3]


def test_an_increment_that_is_appended_keeps_every_record(warehouse):
    source = tap(warehouse, BY_V)
    for _ in range(2):
        source.sync(rows((1, 10)), marks(a=at(10)), write="append")
    assert live(source) == [1, 1]


@pytest.mark.parametrize("bookmark", [at, lambda value: {"v": value}])
def test_load_takes_the_replication_key_from_the_bookmark(warehouse, bookmark):
    for id in (1, 2):
        warehouse.load("\n".join([rows((id, id), (id + 1, id + 1)), marks(a=bookmark(id + 1))]))
    assert warehouse.column("select id from a order by id") == [1, 2, 3]


@pytest.mark.parametrize(
    ("times", "given"),
    [
        (["2024-05-01T10:00:00Z", "2999-01-01T00:00:00Z"], at("2024-05-01T10:00:00Z")),
        (
            ["2024-05-01 10:00:00.250000+02:00", "2999-01-01 00:00:00.000000+02:00"],
            at("2024-05-01 10:00:00.250000+02:00"),
        ),
        (["2024-05-01", "2999-01-01"], at("2024-05-01")),
        (["2999-01-01"], None),
    ],
)
def test_a_future_date_does_not_become_the_bookmark(warehouse, times, given):
    source, fields = tap(warehouse, BY_V), {"id": {"type": "integer"}, "v": {"type": "string", "format": "date-time"}}
    records = (f"RECORD a {json.dumps({'id': id, 'v': time})}" for id, time in enumerate(times))
    source.sync(sends("a", fields=fields), *records, marks(a=at(times[-1])))
    source.sync("")
    assert source.given["bookmarks"].get("a") == given


# `tapgate load`, which does not see the tap's exit code.

MARKERS = {"starting_replication_value": None}


@pytest.mark.parametrize(("start", "settings"), [("", {"write": "replace"}), ("ACTIVATE a 2", {})])
@pytest.mark.parametrize(
    "cut",
    [
        [sends("a", 1)],
        [sends("a")],
        [marks(), sends("a", 1), marks(), 'RECORD a {"id":2}'],
        [sends("a", 1), 'STATE {"currently_syncing":"a"}'],
        [sends("a", 1), marks(a=MARKERS)],
        [sends("b"), sends("a"), 'RECORD b {"id":1}', marks()],
    ],
)
def test_load_removes_nothing_when_the_tap_may_have_died(warehouse, start, settings, cut):
    warehouse.load(sends("a", 1, 2, 3), **settings)
    outcome = warehouse.load(
        "\n".join([cut[0], start, *cut[1:]] if cut[0] == sends("b") else [start, *cut]), is_piped=True, **settings
    )
    assert (outcome.exit, "may have died" in outcome.said) == (1, True)
    assert warehouse.column("select id from a where _sdc_deleted_at is null order by id") == [1, 2, 3]


@pytest.mark.parametrize("end", [marks(), "ACTIVATE a 2"])
def test_load_swaps_once_the_input_is_closed(warehouse, end):
    warehouse.load("\n".join([sends("a", 1, 2), marks()]), write="replace")
    assert warehouse.load("\n".join([sends("a", 1), end]), is_piped=True, write="replace").exit == 0
    assert warehouse.column("select id from a") == [1]


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ([rows((4, 30))], [4, 5]),
        ([rows((4, 30)), f"STATE {json.dumps({'bookmarks': {'a': at(30)}, 'currently_syncing': 'a'})}"], [4, 5]),
        ([rows((4, 30)), marks(a=at(30))], [4]),
        ([rows((4, 30), (6, 40)), marks(a=at(40)), rows((7, 50))], [4, 6, 7]),
    ],
    ids=["no state", "still reading", "closed", "past it"],
)
def test_load_replaces_the_rows_at_the_bookmark_once_all_have_come(warehouse, given, ids):
    warehouse.load("\n".join([rows((4, 30), (5, 30)), marks(a=at(30))]))
    assert warehouse.load("\n".join(given), is_piped=True).exit == 0
    assert warehouse.column("select id from a order by id") == ids


@pytest.mark.parametrize(
    ("field", "was", "now"),
    [
        ('{"type":"string","format":"singer.decimal"}', '"0"', '"-0.000000001"'),
        ('{"type":["array","null"],"items":{"type":"integer"}}', "[]", "null"),
    ],
)
def test_a_row_that_differs_in_any_value_has_not_come_again(warehouse, field, was, now):
    source = Source(warehouse)
    source.entries = [entry("a", **{"table-key-properties": []})]
    script = f'SCHEMA a [] {{"v":{field}}}\nRECORD a {{"v":%s}}'
    assert source.sync(script % was).error is None
    stored = warehouse.rows("select v from a")
    assert "did not come again" in str(source.sync(script % now).error)
    assert warehouse.rows("select v from a") == stored
