import json
import random

import pytest

from support.seeds import seeds
from support.warehouse import Warehouse

TEXT = {"type": "string"}


def objects(**properties):
    return {"type": "array", "items": {"type": "object", "properties": properties}}


PROPERTIES = {
    "id": {"type": "integer"},
    "note": TEXT,
    "order": {"type": "object", "properties": {"by": TEXT, "items": objects(sku=TEXT, taxes=objects(kind=TEXT))}},
}


def schema(properties=PROPERTIES, keys=("id",), stream="t"):
    return f"SCHEMA {stream} {json.dumps(keys)} {json.dumps(properties)}\n"


def random_run(chance, keys, version):
    def some(make):
        return chance.choice([None, [], [make()], [make(), None, make()]])

    def item():
        return {"sku": str(chance.random()), "taxes": some(lambda: {"kind": str(chance.random())})}

    lines = []
    for number in range(12):
        fields = {"note": str(number), "order": chance.choice([None, {"by": str(number), "items": some(item)}])}
        record = {"id": chance.randrange(5)} | {name: value for name, value in fields.items() if chance.random() < 0.7}
        record |= {"_sdc_deleted_at": "2024-01-01"} if chance.random() < 0.2 else {}
        lines += [f'RECORD t {json.dumps(record)} {{"version":{version}}}', f"STATE {number}"]
    return schema(keys=keys) + "\n".join(lines + [f"ACTIVATE t {version}"] * (chance.random() < 0.3))


@seeds(12)
def test_child_tables_hold_what_the_nested_column_would(tmp_path, seed):
    chance = random.Random(seed)
    config = {
        "deletes": chance.choice(["soft", "hard"]),
        "missing_fields": chance.choice(["clear", "keep"]),
        "write": chance.choice([None, None, None, "replace", "append"]),
        "checkpoint": {"rows": chance.choice([5, 1000])},
    }
    keys = chance.choice([["id"], ["id"], ["id"], []])
    native, tables = Warehouse(tmp_path / "native"), Warehouse(tmp_path / "tables")
    for version in (1, 2):
        run = random_run(chance, keys, version)
        assert native.load(run, **config).exit == tables.load(run, nesting="tables", **config).exit == 0

    gone = "_sdc_deleted_at is not null as gone"
    parent = "_tapgate_parent_id" if keys else "(select id from t where t._tapgate_sequence = c._tapgate_sequence)"
    items = f'select id, generate_subscripts("order".items, 1) - 1 as at1, unnest("order".items) as item, {gone} from t'
    tax = "generate_subscripts(item.taxes, 1) - 1 as at2, unnest(item.taxes) as tax"
    taxes = f"select id, at1, {tax}, gone from ({items})"
    for nested, unnested in [
        (f'select id, note, "order".by, {gone} from t', f"select id, note, order__by, {gone} from t"),
        (
            f"select id, at1, item.sku, gone from ({items})",
            f"select {parent}, _tapgate_position, sku, {gone} from t__order__items as c",
        ),
        (
            f"select id, at1, at2, tax.kind, gone from ({taxes})",
            f"select {parent}, _tapgate_position, _tapgate_position_2, kind, {gone} from t__order__items__taxes as c",
        ),
    ]:
        assert tables.rows(f"{unnested} order by all") == native.rows(f"{nested} order by all")


@pytest.mark.parametrize("first", ["a", "a__b"])
def test_a_flattened_name_and_a_fields_own_never_share_a_column(warehouse, first):
    both = {"id": TEXT, "a": {"type": "object", "properties": {"b": TEXT}}, "a__b": TEXT}
    record = {"id": "1", "a": {"b": "nested"}, "a__b": "own"}
    warehouse.load(schema({"id": TEXT, first: both[first]}), nesting="flatten")
    warehouse.load(schema(both) + f"RECORD t {json.dumps(record)}", nesting="flatten")
    assert warehouse.rows("VALUES t") == [["1", "nested", "own"]]
    assert warehouse.column("select a__b from t") == ["nested" if first == "a" else "own"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_child_table_and_a_stream_never_share_a_name(warehouse, order):
    runs = [
        schema({"id": TEXT, "items": objects(sku=TEXT)}) + 'RECORD t {"id":"1","items":[{"sku":"child"}]}',
        schema({"sku": TEXT}, [], "t__items") + 'RECORD t__items {"sku":"stream"}',
    ]
    for run in runs[::order]:
        assert warehouse.load(run, nesting="tables").exit == 0
    tables = warehouse.rows("TABLES")[1:]
    assert sorted(warehouse.rows(f"VALUES {name}") for name in tables) == [[["child"]], [["stream"]]]


def test_new_fields_and_misfits_get_columns_of_their_own(warehouse):
    records = 'RECORD t {"id":1,"order":{"new":1,"items":[{"sku":"a","new":true}]}}\nRECORD t {"id":2,"order":"none"}'
    warehouse.load(schema(), nesting="tables")
    changes = warehouse.load(schema() + records, nesting="tables").report.streams["t"].changes
    assert changes == ["added order__new integer", "added order__v_string text", "t__order__items: added new boolean"]
    assert warehouse.rows("select order__new, order__v_string from t order by id") == [[1, None], [None, "none"]]
    assert warehouse.rows("select sku, new from t__order__items") == [["a", True]]


def test_a_warning_names_a_variant_as_it_is_stored(warehouse):
    items = '{"type":"array","items":{"type":"object","properties":{"n":{"type":"integer"}}}}'
    declared = 'SCHEMA t [] {"o":{"type":"object","properties":{"n":{"type":"integer"},"l":' + items + "}}}"
    said = warehouse.load(declared + '\nRECORD t {"o":{"n":"x","l":[{"n":"y"}]}}', nesting="tables").said
    assert "stored in o__n__v_string" in said
    assert "stored in t__o__l.n__v_string" in said
    assert warehouse.rows("select o__n__v_string, t__o__l.n__v_string from t, t__o__l") == [["x", "y"]]


def test_a_change_of_nesting_is_refused_with_the_way_out(warehouse):
    warehouse.load(schema() + 'RECORD t {"id":1}')
    outcome = warehouse.load(schema() + 'RECORD t {"id":2}', nesting="flatten")
    assert (outcome.exit, "--full-refresh" in outcome.said) == (2, True)
    assert warehouse.column("select id from t") == [1]


def test_flattened_columns_count_towards_the_limit(warehouse):
    wide = {name: {"type": "object", "properties": {"x": TEXT, "y": TEXT}} for name in "ab"}
    records = 'RECORD t {"a":{"x":"1"}}\nRECORD t {"b":{"x":"1"},"c":"1","d":"1"}'
    warehouse.load(schema(wide, []) + records, nesting="flatten", limits={"columns": 3})
    assert warehouse.rows("COLUMNS t") == ["a__x", "a__y"]
    assert warehouse.column("select reason from bad") == ["limit"]


def test_a_dropped_parent_starts_anew_with_its_children(warehouse):
    for sku in "ab":
        warehouse.load(schema() + f'RECORD t {{"id":1,"order":{{"items":[{{"sku":"{sku}"}}]}}}}', nesting="tables")
        assert warehouse.column("select sku from t__order__items") == [sku]
        warehouse.execute("drop table raw.t")


def test_a_replayed_record_does_not_double_its_children(warehouse):
    run = schema() + 'RECORD t {"id":1,"note":[],"order":{"items":[{"sku":"a"}]}}'
    warehouse.load(run, nesting="tables", contract="freeze-and-trim")
    assert warehouse.replay(nesting="tables").streams["t"].replayed == 1
    assert warehouse.column("select sku from t__order__items") == ["a"]
