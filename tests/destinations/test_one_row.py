"""One live row for each key: after a switch from `append` to `merge`, among routed tables, and after a hard delete."""

import json

import pytest

from support.warehouse import Warehouse
from tapgate.core.bad_records import BadRecordFilter
from tapgate.pipeline.stored import dismiss

ITEMS = {"type": ["array", "null"], "items": {"type": "object", "properties": {"sku": {"type": "string"}}}}
FIELDS = {"id": {"type": "integer"}, "kind": {"type": ["string", "null"]}, "n": {"type": ["integer", "null"]}}
GONE = {"_sdc_deleted_at": "2025-01-01T00:00:00Z"}
LIVE = "_sdc_deleted_at is null"
BY_KIND = {"table": "t_{kind}"}


def run(*records, stream="t"):
    schema = f'SCHEMA {stream} ["id"] {json.dumps(FIELDS | {"items": ITEMS})}'
    return "\n".join([schema, *(f"RECORD {stream} {json.dumps(record)}" for record in records)]) + "\n"


def items(*skus):
    return {"items": [{"sku": sku} for sku in skus]}


def as_the_release_left_it(warehouse: Warehouse):
    """It noted neither how a table was written nor what its keys meant."""
    pattern = ',"(appended|key_scope)":[^,}]+|"key_scope":"\\w+",?'
    warehouse.execute(f"update raw._tapgate_tables set definition = regexp_replace(definition, '{pattern}', '', 'g')")


@pytest.mark.parametrize(
    ("config", "rows", "skus"),
    [
        ({}, [[1, None, 2, True], [2, "a", 3, False], [3, None, 5, True], [4, None, None, False]], ["y"]),
        ({"deletes": "hard", "missing_fields": "keep"}, [[1, "a", 2, True], [3, "c", 5, True]], []),
    ],
)
def test_a_switch_from_append_to_merge_leaves_each_keys_latest_row(dataset, config, rows, skus):
    config |= {"nesting": "tables"}
    history = [{"id": 1, "kind": "a", "n": 1, **items("x")}, {"id": 1, "n": 2, **items()}]
    history += [{"id": 2, "kind": "a", "n": 3, **items("y")}, {"id": 2, **GONE}, {"id": 4, **GONE}]
    dataset.load(run(*history, {"id": 3, "kind": "b"}, {"id": 3, "kind": "c"}), write="append", **config)
    report = dataset.load(run({"id": 3, "n": 5}), **config).report.streams["t"]
    assert dataset.rows(f"select id, kind, n, {LIVE} from t order by id") == rows
    assert dataset.column("select sku from t__items") == skus
    assert (report.written, report.superseded) == (1, 0)


def test_a_switch_merges_routed_tables_within_and_across_them(dataset):
    history = [{"id": 1, "kind": kind, "n": n} for n, kind in enumerate("aba")] + [{"id": 2, "kind": "a"}]
    dataset.load(run(*history, {"id": 2, "kind": "b"}), write="append", route=BY_KIND)
    assert dataset.load(run(), route=BY_KIND, deletes="hard").exit == 0
    assert (dataset.rows("select id, n from t_a"), dataset.column("select id from t_b")) == ([[1, 2]], [2])


def test_repeats_that_the_release_left_after_a_switch_are_merged_when_the_user_says_so(warehouse):
    warehouse.load(run({"id": 1, "n": 1}, {"id": 1, "n": 2}), write="append")
    as_the_release_left_it(warehouse)
    asked = warehouse.load(run() + run({"id": 1}, stream="other"))
    assert (asked.exit, "holds 1 earlier" in asked.said) == (2, True)
    assert warehouse.rows("select count(*), (select count(*) from other) from t") == [[2, 1]]
    warehouse.load(run(), write="merge")
    assert warehouse.rows("select id, n from t") == [[1, 2]]


@pytest.mark.parametrize("deletes", ["soft", "hard"])
def test_a_row_leaves_its_old_table_and_a_delete_finds_it(dataset, deletes):
    config = {"route": BY_KIND, "deletes": deletes, "nesting": "tables"}
    first = [{"id": id, "kind": "a", **items(f"old {id}")} for id in (1, 2, 3)] + [{"id": 4, "kind": "b"}]
    dataset.load(run(*first) + run({"id": 1, "kind": "a"}, stream="other"), **config)
    moves = [{"id": 1, "kind": "b", **items("new")}, {"id": 2, "kind": "b"}, {"id": 2, "kind": "a"}]
    moves += [{"id": 5, "kind": "a"}, {"id": 5, "kind": "c"}, {"id": 4, **GONE}, {"id": 9, **GONE}]
    report = dataset.load(run(*moves), **config).report.streams["t"]

    def ids(table, where=LIVE):
        return dataset.column(f"select id from {table} where _tapgate_stream = 't' and {where} order by id")

    assert [ids(table) for table in ("t_a", "t_b", "t_c")] == [[2, 3], [1], [5]]
    assert [ids(table, f"not {LIVE}") for table in ("t_a", "t_b")] == (
        [[1, 5], [2, 4]] if deletes == "soft" else [[], []]
    )
    assert dataset.column(f"select sku from t_a__items where {LIVE}") == ["old 3"]
    assert dataset.column(f"select id from t_a where _tapgate_stream = 'other' and {LIVE}") == [1]
    assert (report.written, report.superseded, report.kept_aside) == (5, 2, 0)


def test_the_earlier_rows_of_each_key_are_counted(dataset):
    dataset.load(run({"id": 1}, {"id": 2}, {"id": 1}, {"id": 1}), write="append")
    assert dataset.destination.count_earlier_rows(dataset.destination.read_source("raw").tables["t"]) == 2


def test_a_hard_delete_leaves_only_the_key_in_its_bad_records(dataset):
    config = {"deletes": "hard", "contract": {"types": "freeze-and-discard"}}
    dataset.load(run({"id": 1, "n": "secret"}, {"id": 1, "n": 1}, {"id": 2, "n": "other"}), **config)
    dataset.load(run({"id": 1, "n": "secret"}, {"id": 1, **GONE}), **config)
    assert dataset.rows("select status, record from bad order by _tapgate_sequence") == [
        ["superseded", '{"id":1}'],
        ["kept", '{"id":2,"n":"other"}'],
        ["superseded", '{"id":1}'],
    ]
    assert "secret" not in str(dataset.rows("from bad"))


def test_so_does_a_swap_that_removes_a_key(dataset):
    config = {"deletes": "hard", "contract": {"types": "freeze-and-discard"}}
    dataset.load(run({"id": 1, "n": "secret"}, {"id": 1}, {"id": 2, "n": "other"}), **config)
    dataset.load(run({"id": 2}, {"id": 3, "n": "new"}), write="replace", **config)
    assert dataset.column("select record ->> 'n' from bad order by _tapgate_sequence") == [None, "other", "new"]


def test_a_dismissed_record_keeps_its_values_only_while_the_source_has_its_key(dataset):
    config = {"write": "replace", "deletes": "hard", "contract": {"types": "freeze-and-discard"}}
    dataset.load(run({"id": 1}, {"id": 2, "n": "secret"}, {"id": 3, "n": "still"}), **config)
    dismiss(dataset.destination, "raw", BadRecordFilter(), False)
    dataset.load(run({"id": 1}, {"id": 3, "n": "still"}), **config)
    dismissed = "select record ->> 'n' from bad where status = 'dismissed' order by _tapgate_sequence"
    assert dataset.column(dismissed) == [None, "still"]
