"""A column of numbers follows its source in every destination, and keeps what it holds."""

import json

import pytest

from support.destinations.backend import Dataset
from support.destinations.faults import failing_at_the_end
from support.destinations.target import ScriptedTarget, received

INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
BIG = 2**53 + 1
SQL = pytest.mark.parametrize("dataset", ["duckdb", "postgres", "bigquery", "snowflake"], indirect=True)
ONCE = pytest.mark.parametrize("dataset", ["duckdb"], indirect=True)


def decimal(precision, scale):
    return {"type": "number", "format": f"decimal({precision},{scale})"}


def of(**fields):
    return {"type": "object", "properties": fields}


def run(fields, *records):
    schema = f'SCHEMA t ["id"] {json.dumps({"id": INTEGER} | fields)}'
    return "\n".join([schema, *(f"RECORD t {json.dumps(record)}" for record in records)])


def load(dataset, given, **config):
    outcome = dataset.load(given, **config)
    assert outcome.exit == 0, outcome.said
    return outcome.report.streams["t"]


def test_declared_columns_and_keys_widen(dataset):
    cents, finer = ({"type": "number", "multipleOf": step} for step in (0.01, 0.0001))
    narrow = {"a": INTEGER, "b": INTEGER, "c": decimal(12, 2), "d": cents, "big": INTEGER}
    wide = {"id": decimal(9, 1), "a": NUMBER, "b": decimal(9, 1), "c": decimal(14, 4), "d": finer, "big": NUMBER}
    first = {"id": 1, "a": 1, "b": 2, "c": 4.25, "d": 0.07, "big": -BIG}
    load(dataset, run(narrow, first, {"id": 2}))
    second = {"id": 2, "a": 1.5, "b": 2.5, "c": 0.0125, "d": 0.0001, "big": 0.5}
    report = load(dataset, run(wide, second, {"id": 2.5}))
    assert report.changes == [
        "changed id from integer to decimal(20,1)",
        "changed a from integer to double",
        "changed b from integer to decimal(20,1)",
        "changed c from decimal(12,2) to decimal(14,4)",
        "changed d from decimal(38,2) to decimal(38,4)",
        "changed big from integer to decimal(38,18)",
    ]
    assert dataset.rows("select id, a, b, c, d, big from t order by id") == [
        ["1", 1.0, "2", "4.25", "0.07", str(-BIG)],
        ["2", 1.5, "2.5", "0.0125", "0.0001", "0.5"],
        ["2.5", None, None, None, None, None],
    ]


@pytest.mark.parametrize("nesting", ["native", "tables"])
def test_fields_and_items_widen(dataset, nesting):
    def fields(number):
        items = {"type": "array", "items": of(n=number, big=number)}
        return {"o": of(n=number, s={"type": "string"}), "l": {"type": "array", "items": number}, "items": items}

    first = {"id": 1, "o": {"n": 1, "s": "a"}, "l": [3, 1, 2], "items": [{"n": 1, "big": BIG}, {"n": 2}]}
    load(dataset, run(fields(INTEGER), first, {"id": 3, "l": [0], "items": []}), nesting=nesting)
    second = {"id": 2, "o": {"n": 1.5}, "l": [0.5], "items": [{"n": 2.5, "big": 0.5}]}
    load(dataset, run(fields(NUMBER), second), nesting=nesting)
    own, items = "o.n, o.s", "(select unnest(items, recursive := true) from t)"
    if nesting == "tables":
        own, items = "o__n, o__s", "t__items"
    assert dataset.rows(f"select {own}, l from t order by id") == [
        [1.0, "a", [3.0, 1.0, 2.0]],
        [1.5, None, [0.5]],
        [None, None, [0.0]],
    ]
    assert dataset.rows(f"select n, big from {items} order by n") == [[1.0, str(BIG)], [2.0, None], [2.5, "0.5"]]


@SQL
@pytest.mark.parametrize("then", [INTEGER, NUMBER, decimal(9, 1)], ids=["integer", "double", "decimal"])
def test_a_widening_that_failed_leaves_nothing_to_repair(dataset, then):
    def fields(number):
        return {"v": number, "o": of(n=number)} if then == NUMBER else {"v": number}

    load(dataset, run(fields(INTEGER), {"id": 1, "v": 1}))
    with failing_at_the_end(dataset):
        assert dataset.load(run(fields(NUMBER), {"id": 2, "v": 1.5})).exit == 1
    assert dataset.rows("select id, v from t") == [[1, 1]]
    load(dataset, run(fields(then), {"id": 2, "v": 2}))
    assert dataset.rows("select id, v::double from t order by id") == [[1, 1.0], [2, 2.0]]
    assert [name for name in dataset.backend.table_names(dataset.destination) if "_new_" in name] == []


@SQL
def test_numbers_that_went_to_a_variant_come_back_when_their_column_widens(dataset):
    records = [{"id": 1, "a": 1, "b": 1}, {"id": 2, "a": 1.1, "b": 1.1}, {"id": 3, "b": 0.126}, {"id": 4, "b": 1e30}]
    load(dataset, run({"a": INTEGER, "b": INTEGER}, *records))
    load(dataset, run({"a": NUMBER, "b": decimal(9, 2)}))
    assert dataset.rows("select a, a__v_double, b, b__v_double from t order by id") == [
        [1.0, None, "1", None],
        [1.1, None, "1.1", None],
        [None, None, "0.13", 0.126],
        [None, None, None, 1e30],
    ]


@pytest.mark.parametrize("dataset", ["bigquery", "snowflake"], indirect=True)
def test_a_table_that_is_copied_to_widen_keeps_a_column_that_was_added_by_hand(dataset):
    is_bigquery = dataset.backend.url.startswith("bigquery")
    table, sql = "{}.t" if is_bigquery else "{schema}.t", dataset.backend.run
    load(dataset, run({"v": INTEGER, "o": of(n=INTEGER)}, {"id": 1}))
    sql(dataset.destination, f"alter table {table} add column mine string")
    sql(dataset.destination, f"update {table} set mine = 'kept' where true")
    load(dataset, run({"v": NUMBER, "o": of(n=NUMBER)}, {"id": 2, "v": 0.5}))
    assert sql(dataset.destination, f"select mine from {table} where id = 1") in (["kept"], [("kept",)])


def test_a_target_is_told_the_wider_type_and_gets_fractions_in_a_variant_too(tmp_path):
    target = Dataset(tmp_path, ScriptedTarget())
    load(target, run({"v": INTEGER}, {"id": 1, "v": 1}))
    load(target, run({"v": NUMBER}, {"id": 2, "v": 1.5}, {"id": 3, "v": 3}))
    assert received(tmp_path, "SCHEMA")[-1]["schema"]["properties"]["v"]["type"] == ["number", "null"]
    assert target.rows("select v, v__v_double from t order by id") == [[1.0, None], [1.5, 1.5], [3.0, None]]


@ONCE
def test_a_longer_scale_takes_no_digit_that_a_staged_or_stored_value_uses(dataset):
    cents, finer = ({"type": "number", "multipleOf": step} for step in (0.01, 0.000001))
    load(dataset, run({"a": cents, "b": cents}, {"id": 1, "a": 10**34}))
    given = [run({"a": cents, "b": cents}, {"id": 2, "b": 10**33}), run({"a": finer, "b": finer})]
    assert load(dataset, "\n".join(given)).changes == [
        "changed a from decimal(38,2) to decimal(38,3)",
        "changed b from decimal(38,2) to decimal(38,4)",
    ]
    assert dataset.rows("select a, b from t order by id") == [[str(10**34), None], [None, str(10**33)]]


@ONCE
def test_staged_integers_take_a_scale_that_leaves_few_whole_digits(dataset):
    def fields(number):
        return {"v": number, "l": {"type": "array", "items": of(n=number)}}

    load(dataset, "\n".join([run(fields(INTEGER), {"id": 1, "v": 7, "l": [{"n": 8}]}), run(fields(decimal(32, 30)))]))
    assert dataset.rows("select v, l[1].n, typeof(v) from t") == [["7", "8", "DECIMAL(38,30)"]]


@ONCE
def test_a_replay_widens_the_key_that_its_record_needs(dataset):
    load(dataset, run({}, {"id": 1}, {"id": 2.5}))
    dataset.replay(columns={"id": "decimal(20,1)"})
    assert dataset.column("select id from t order by id") == ["1", "2.5"]


@ONCE
@pytest.mark.parametrize("holder", ["types", "columns", "contract file"])
def test_what_the_user_has_fixed_does_not_follow_the_source(dataset, holder):
    config = {"types": {"contract": {"types": "freeze-and-discard"}}, "columns": {"columns": {"v": "integer"}}}
    if holder == "contract file":
        table = {"keys": ["id"], "schema": of(id=INTEGER, v=INTEGER)}
        dataset.agree(f"version: 1\ntables: {json.dumps({'t': table})}")
    load(dataset, run({"v": INTEGER}, {"id": 1, "v": 1}), **config.get(holder, {}))
    load(dataset, run({"v": NUMBER}, {"id": 2, "v": 1.5}, {"id": 3, "v": 3}), **config.get(holder, {}))
    assert dataset.rows("select sum(v)::int, any_value(typeof(v)) from t") == [[4, "BIGINT"]]


@ONCE
def test_a_wider_type_under_columns_widens_a_frozen_column(dataset):
    frozen = {"contract": "freeze-and-discard"}
    load(dataset, run({"v": INTEGER}, {"id": 1, "v": 1}), **frozen)
    load(dataset, run({"v": NUMBER}, {"id": 2, "v": 1.25}), columns={"v": "decimal(30,2)"}, **frozen)
    assert dataset.column("select v from t order by id") == ["1", "1.25"]


@ONCE
@pytest.mark.parametrize(
    ("values", "scale"), [([0.25], 14), ([10**30, 0.25], 7), ([0.25, 10**30], 7), ([10**37, 0.25], 0)]
)
def test_an_inferred_column_of_long_integers_gives_a_fraction_its_free_digits(dataset, values, scale):
    load(dataset, run({}, {"id": 0, "v": 10**23}))
    load(dataset, run({}, *({"id": id, "v": v} for id, v in enumerate(values, 1))))
    assert dataset.column("select distinct typeof(v) from t") == [f"DECIMAL(38,{scale})"]
    stored = [str(v if scale else round(v)) for v in (10**23, *values)]
    assert dataset.column("select v from t order by id") == stored


@pytest.mark.parametrize("dataset", ["postgres"], indirect=True)
@pytest.mark.parametrize("config", [{"checkpoint": {"rows": 1}}, {"streams": {"t": {"route": {"table": "t"}}}}])
def test_a_view_on_a_column_that_must_widen_stops_only_its_stream(dataset, config):
    def given(v):
        own = run({"v": NUMBER if v % 1 else INTEGER}, {"id": 1, "v": v})
        return "\n".join([own, own.replace(" t ", " u "), f"STATE {json.dumps({'bookmarks': {'t': v, 'u': v}})}"])

    load(dataset, given(1), **config)
    schema = dataset.destination.dataset
    with dataset.destination.connect(write=True) as session:
        session.commit([f"create view {schema}.mine as select v from {schema}.t"])
    outcome = dataset.load(given(1.5), **config)
    assert (outcome.exit, f"view {schema}.mine" in outcome.said) == (1, True), outcome.said
    assert dataset.rows("select t.v, u.v from t, u") == [[1, 1.5]]
    assert outcome.states[-1] == {"bookmarks": {"t": 1, "u": 1.5}}
