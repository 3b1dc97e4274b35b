import json

import pytest

from support.verifying import Mirror
from tapgate.core.errors import ConfigError, SourceError, TapgateError

FIELDS = {"id": {"type": "integer"}, "name": {"type": ["string", "null"]}, "n": {"type": ["integer", "null"]}}
EQUAL = (0, 0, 0)


def rows(*ids, **values):
    return [{"id": id, "name": f"name {id}", "n": id} | values for id in ids]


def stored(warehouse):
    tables = ("t", "_tapgate_state", "_tapgate_tables", "_tapgate_loads", "_tapgate_bad_records")
    return [warehouse.rows(f"select x::text from {table} x order by 1") for table in tables]


def test_it_names_the_rows_and_columns_that_differ_and_commits_nothing(warehouse):
    tap = Mirror(warehouse, FIELDS)
    tap.sync(rows(1, 2, 3, 4))
    assert tap.verify(rows(4, 3, 2, 1)) == EQUAL
    warehouse.execute("update raw.t set name = '', n = null where id = 1; delete from raw.t where id = 2")
    warehouse.execute("insert into raw.t select * replace (9 as id) from raw.t where id = 3")
    before = stored(warehouse)

    assert tap.verify(rows(1, 2, 3, 4)) == (1, 1, 1)
    assert (tap.found.source_rows, tap.found.stored_rows) == (4, 4)
    assert tap.samples == [("missing", {"id": 2}), ("extra", {"id": 9}), ("different", {"id": 1}, "name", "n")]
    assert tap.verification.error.exit_code == 3
    assert stored(warehouse) == before


@pytest.mark.parametrize("keys", [["id"], []])
@pytest.mark.parametrize("deletes", ["soft", "hard"])
def test_rows_that_were_added_by_hand_are_repaired(warehouse, keys, deletes):
    tap = Mirror(warehouse, FIELDS, keys, deletes=deletes)
    tap.sync(rows(1, 2, 3))
    warehouse.execute("insert into raw.t from raw.t where id = 1; insert into raw.t (id) values (7)")
    warehouse.execute("insert into raw.t select * replace (8 as id) from raw.t where id = 2")
    assert tap.verify(rows(1, 2, 3), repair=True) == (0, 3, 0)
    assert warehouse.rows("select id, n from t where _sdc_deleted_at is null order by 1") == [[1, 1], [2, 2], [3, 3]]
    assert warehouse.column("select count(_sdc_deleted_at) from t") == [2 if keys and deletes == "soft" else 0]


def test_without_keys_each_repeat_counts(warehouse):
    tap = Mirror(warehouse, FIELDS, keys=[])
    tap.sync(rows(1, 1, 2, 2))
    assert tap.verify(rows(1, 1, 1, 2), repair=True) == (1, 1, 0)
    assert [sample[1]["id"] for sample in tap.samples] == [1, 2]
    assert warehouse.column("select id from t order by 1") == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("schema", "was", "now", "differs"),
    [
        ({}, {"a": 1, "b": [1.50]}, {"b": [1.5], "a": 1.0}, False),
        ({}, {"a": 10**40}, {"a": 10**40 + 1}, True),
        ({"type": ["array", "null"], "items": {"type": ["integer", "null"]}}, [], None, True),
        ({"type": ["array", "null"], "items": {"type": ["string", "null"]}}, ["NULL"], [None], True),
        ({"type": ["array", "null"], "items": {"type": ["string", "null"]}}, ["a, b"], ["a", "b"], True),
        ({"type": ["object", "null"], "properties": {"a": {"type": ["integer", "null"]}}}, {"a": None}, None, True),
        ({"type": ["string", "null"]}, "", None, True),
        ({"type": ["integer", "null"]}, "one", "two", True),
    ],
)
def test_values_are_compared_by_what_they_mean(warehouse, schema, was, now, differs):
    tap = Mirror(warehouse, {"id": {"type": "integer"}, "v": schema})
    tap.sync([{"id": 1, "v": was}])
    assert tap.verify([{"id": 1, "v": now}]) == (0, 0, differs)


@pytest.mark.parametrize("keys", [["id"], []])
def test_hidden_fields_are_compared_as_stored_and_never_shown(warehouse, keys):
    tap = Mirror(warehouse, FIELDS, keys, exclude=["n"], transforms=[{"field": "name", "type": "HASH", "key": "k"}])
    tap.sync(rows(1, 2))
    assert tap.verify(rows(1, 2, n=77777)) == EQUAL
    assert sum(tap.verify(rows(1, name="secret", n=77777), repair=True))
    assert not [word for word in ("secret", "77777") if word in f"{tap.verification}{stored(warehouse)}"]


def test_a_record_that_the_contract_refuses_is_no_difference(warehouse):
    tap = Mirror(warehouse, FIELDS, contract={"types": "freeze-and-raise", "max_bad": 0})
    tap.sync(rows(1, 2))
    assert tap.verify([*rows(1), *rows(2, 3, n="many")], repair=True) == EQUAL
    assert (tap.found.source_rows, tap.found.kept_aside, tap.found.stored_rows) == (3, 2, 2)
    assert warehouse.rows("select id, n from t where _sdc_deleted_at is null order by 1") == [[1, 1], [2, 2]]


def test_a_repair_does_not_add_a_row_that_a_replay_would_add_again(warehouse):
    tap = Mirror(warehouse, FIELDS, keys=[], contract="freeze-and-discard")
    tap.sync([*rows(1), *rows(2, n="many")])
    tap.settings = {}
    with pytest.raises(ConfigError, match="Replay or dismiss them"):
        tap.verify([*rows(1), *rows(2, n="many")], repair=True)
    assert warehouse.column("select id from t") == [1]


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        (["id"], '{"type":"RECORD","stream":"t","record":{"id":2,"name":"a"b"}}'),
        (["id"], '{"type":"REC'),
        ([], 'RECORD t {"id":2,"n":"many"}'),
    ],
)
def test_a_repair_deletes_no_row_that_a_refused_line_may_be_of(warehouse, keys, line):
    tap = Mirror(warehouse, FIELDS, keys, contract="freeze-and-discard")
    tap.sync(rows(1, 2))
    with pytest.raises(TapgateError, match="its extra rows"):
        tap.verify([line, *rows(1)], repair=True)
    assert warehouse.column("select id from t where _sdc_deleted_at is null order by 1") == [1, 2]
    assert tap.verify(["INFO starting", *rows(1)], repair=True) == (0, 1, 0)


def test_a_repair_does_not_store_what_a_lifted_mask_hid(warehouse):
    tap = Mirror(warehouse, FIELDS, transforms=[{"field": "name", "type": "MASK-HIDDEN"}])
    tap.sync(rows(1))
    tap.settings = {}
    with pytest.raises(ConfigError, match="Sync it, and then repair"):
        tap.verify(rows(1), repair=True)
    assert warehouse.column("select name from t") == ["hidden"]


def test_the_fields_that_a_record_lacks_keep_their_values_under_keep(warehouse):
    tap = Mirror(warehouse, FIELDS, missing_fields="keep")
    tap.sync(rows(1, 2))
    assert tap.verify([{"id": 1, "n": 1}, {"id": 2, "n": 5}, {"id": 3}], repair=True) == (1, 0, 1)
    assert warehouse.rows("select id, name, n from t order by 1") == [
        [1, "name 1", 1],
        [2, "name 2", 5],
        [3, None, None],
    ]


def test_a_row_that_is_yet_to_change_its_table_is_no_extra_one(warehouse):
    tap = Mirror(warehouse, FIELDS, streams={"t": {"replication_key": "name"}}, route={"table": "t_{n}"})
    tap.sync(rows(1, 2), 'STATE {"bookmarks":{"t":{"name":"name 2"}}}')
    assert tap.verify([*rows(2), *rows(1, name="name 3", n=2)]) == EQUAL
    assert tap.found.changed == 2


def test_rows_are_compared_in_the_tables_that_their_routes_give(warehouse):
    tap = Mirror(warehouse, FIELDS, route={"table": "t_{name}"})
    tap.streams = ["t", "u"]
    of_u = ['RECORD u {"id":1,"name":"a"}']
    tap.sync([*rows(1, 2, name="a"), *of_u])
    now = [*rows(1, name="b"), *rows(2, name="a"), *of_u]
    assert tap.verify(now, repair=True) == (1, 1, 0)
    assert tap.verify(now) == EQUAL
    live = "select _tapgate_stream, id from t_{} where _sdc_deleted_at is null order by all"
    assert [warehouse.rows(live.format(name)) for name in "ab"] == [[["t", 2], ["u", 1]], [["t", 1]]]


def test_rows_past_the_bookmark_are_reported_apart_and_left_to_the_next_sync(warehouse):
    tap = Mirror(warehouse, FIELDS, streams={"t": {"replication_key": "n"}})
    state = f"STATE {json.dumps({'bookmarks': {'t': {'replication_key_value': 3}}})}"
    tap.sync(rows(1, 2, 3), state)
    warehouse.execute("delete from raw.t where id = 3")
    assert tap.verify(rows(1, 2, 3), state) == (1, 0, 0)
    assert tap.verify([*rows(1, n=5), *rows(3, 4)], repair=True) == (0, 1, 0)
    assert tap.found.changed == 3
    assert warehouse.rows("select id, n from t where _sdc_deleted_at is null") == [[1, 1]]


def test_repaired_rows_outlive_the_next_activation_of_their_version(warehouse):
    tap = Mirror(warehouse, FIELDS)
    tap.sync(['RECORD t {"id":1} {"version":5}'], "ACTIVATE t 5")
    assert tap.verify([{"id": 1}, {"id": 2}], "ACTIVATE t 6", repair=True) == (1, 0, 0)
    tap.sync([], "ACTIVATE t 5")
    assert warehouse.column("select id from t where _sdc_deleted_at is null order by 1") == [1, 2]


def test_an_appended_table_need_only_hold_the_rows_of_the_source(warehouse):
    tap = Mirror(warehouse, FIELDS, write="append")
    tap.sync([*rows(1, 2), *rows(1, n=5)])
    assert tap.verify([*rows(1, n=5), *rows(3)], repair=True) == (1, 0, 0)
    assert warehouse.column("select id from t order by _tapgate_sequence") == [1, 2, 1, 3]
    assert tap.verify([*rows(1, n=4), *rows(1, n=5)]) == (1, 0, 0)


def test_a_column_whose_field_is_gone_keeps_its_values_and_a_new_one_is_filled(warehouse):
    tap = Mirror(warehouse, FIELDS)
    tap.sync(rows(1, 2))
    tap.fields = {"id": FIELDS["id"], "zone": FIELDS["name"]}
    assert tap.verify([{"id": 1}, {"id": 2, "zone": "north"}], repair=True) == (0, 0, 1)
    assert warehouse.rows("select id, n, zone from t order by 1") == [[1, 1, None], [2, None, "north"]]


def test_nothing_is_compared_or_repaired_after_a_read_that_broke_off(warehouse):
    tap = Mirror(warehouse, FIELDS)
    with pytest.raises(ConfigError, match="Sync it first"):
        tap.verify(rows(1))
    tap.sync(rows(1, 2))
    with pytest.raises(SourceError):
        tap.verify(rows(1), '{"type": "RECORD", "str<CUT>', repair=True)
    assert warehouse.column("select id from t where _sdc_deleted_at is null order by 1") == [1, 2]
