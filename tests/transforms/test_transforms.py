"""What tests/data/cases/transforms.toml cannot say."""

import hashlib
import hmac
import json

import pytest

from support.played_tap import Source, entry, sends
from support.warehouse import PUBLIC
from tapgate.core.errors import ConfigError

SCHEMA = 'SCHEMA t ["id"] {"id":{"type":"integer"},"v":{"type":"string"},"n":{"type":"integer"}}\n'
HIDE = [{"field": "v", "type": "MASK-HIDDEN"}]


def everything(warehouse, outcome):
    tables = warehouse.column("select table_name from duckdb_tables()")
    return json.dumps([outcome.said, repr(outcome.report), [warehouse.rows(f"from {name}") for name in tables]])


@pytest.mark.parametrize(
    "line",
    [
        'RECORD t {"id":1,"v":"hunter2","n":NaN}',
        'RECORD t {"id":1,"v":"hunter2\\ud800"}',
        'RECORD t {"id":1,"v":"x","v":"hunter2"}',
        'RECORD t {"id":1,"\\u0076":"hunter2"}',
        'RECORD t {"id":null,"v":["hunter2"]}',
        'RECORD t "hunter2"',
        'RECORD t {"id":1,"v":"hunter2","n":"' + "x" * 600 + '"}',
        'RECORD t {"id":1,"v":"hunter2","n":' + "[" * 210 + "]" * 210 + "}",
        '\ufeff{"type":"record","stream":"t","record":{"id":1,"v":"hunter2"}}',
        'RECORD t {"id":1,"o":"{\\"a\\":\\"hunter2\\"}"}',
        'RECORD t {"id":1,"o":[[{"a":"hunter2"}]],"o.a":"hunter2"}',
        "hunter2",
    ],
    ids=lambda line: line[:45],
)
def test_no_spelling_gets_past_a_mask(warehouse, line):
    transforms = [*HIDE, {"field": "o.a", "type": "HASH", "key": False, "when": [{"field": "absent", "equals": 1}]}]
    outcome = warehouse.load(
        SCHEMA + line, transforms=transforms, limits={"message_bytes": 600}, columns={"o.a": "text"}, not_hidden=["o"]
    )
    assert outcome.report.unreadable_lines + outcome.report.streams["t"].read == 1
    assert "hunter2" not in everything(warehouse, outcome)


def test_a_masked_field_loses_its_rules_and_one_that_shares_them_does_not(warehouse):
    more = '{"$defs":{"who":{"type":"object","properties":{"mail":{"type":"string","pattern":"@"}}}}}'
    schema = f'SCHEMA t [] {{"a":{{"$ref":"#/$defs/who"}},"b":{{"$ref":"#/$defs/who"}}}} {more}\n'
    records = 'RECORD t {"a":{"mail":"x@"},"b":{"mail":"y@"}}\nRECORD t {"b":{"mail":"y"}}'
    warehouse.load(schema + records, contract="freeze-and-discard", transforms=[HIDE[0] | {"field": "a.mail"}])
    assert warehouse.rows("select a.mail, b.mail from t") == [["hidden", "y@"]]
    assert warehouse.column("select field from bad") == ["b.mail"]


@pytest.mark.parametrize("reference", ["#/properties/ship", "#/properties/ship/anyOf/0"])
@pytest.mark.parametrize(
    "transform",
    [
        {"field": "ship.zip", "type": "HASH", "key": False},
        {"field": "ship.zip", "type": "DROP"},
        {"field": "ship", "type": "DROP"},
        {"field": "ship", "type": "RENAME", "to": "other"},
    ],
    ids=str,
)
def test_a_field_declared_by_reference_to_a_transformed_one_stays_as_it_is(warehouse, reference, transform):
    address = {"type": "object", "properties": {"zip": {"type": "integer"}}}
    fields = {"ship": {"anyOf": [address, {"type": "null"}]}, "bill": {"$ref": reference}, "home": {"$ref": reference}}
    record = {"ship": {"zip": 1}, "bill": {"zip": 2}, "home": {"zip": 3}}
    transforms = [transform, {"field": "home.zip", "type": "MASK-HIDDEN"}]
    warehouse.load(f"SCHEMA t [] {json.dumps(fields)}\nRECORD t {json.dumps(record)}", transforms=transforms)
    assert warehouse.rows("select bill.zip, typeof(bill.zip), home.zip from t") == [[2, "BIGINT", "hidden"]]


def test_a_nulled_or_zeroed_field_keeps_its_type(warehouse):
    fields = '{"a":{"type":"number","multipleOf":0.01,"minimum":1},"b":{"type":"string","format":"date"}}'
    transforms = [{"field": "a", "type": "MASK-NUMBER"}, {"field": "b", "type": "SET-NULL"}]
    warehouse.load(
        f'SCHEMA t [] {fields}\nRECORD t {{"a":5,"b":"2020-02-02"}}', transforms=transforms, contract="freeze"
    )
    assert warehouse.rows("select a, typeof(a), b, typeof(b) from t") == [["0", "DECIMAL(38,2)", None, "DATE"]]


def test_a_date_is_masked_alike_in_any_zone(warehouse):
    records = 'RECORD t {"v":"2020-12-31T23:00:00-05:00"}\nRECORD t {"v":"2021-01-01 04:00:00Z"}'
    schema = 'SCHEMA t [] {"v":{"type":"string","format":"date-time"}}\n'
    warehouse.load(schema + records, transforms=[{"field": "v", "type": "MASK-DATE"}])
    assert warehouse.column("select distinct v from t") == ["2021-01-01 04:00:00+00:00"]


def test_a_key_may_be_renamed_and_hashed_with_a_secret(warehouse, monkeypatch):
    monkeypatch.setenv("PEPPER", "pepper")
    transforms = [{"field": "id", "type": "HASH", "key": "${PEPPER}"}, {"field": "id", "type": "RENAME", "to": "who"}]
    warehouse.load(SCHEMA + 'RECORD t {"id":1,"n":1}\nRECORD t {"id":1,"n":2}', transforms=transforms)
    assert warehouse.rows("select who, n from t") == [[hmac.new(b"pepper", b"1", "sha256").hexdigest(), 2]]


def test_parsed_json_can_be_masked_and_metadata_set(warehouse):
    transforms = [
        {"field": "v", "type": "PARSE-JSON"},
        {"field": "v.pin", "type": "SET-NULL"},
        {"field": "origin", "type": "SET", "from": "stream"},
    ]
    records = 'RECORD t {"id":1,"v":"{\\"pin\\":1,\\"x\\":1.10}"}\nRECORD t {"id":2,"v":"{pin: 1}"}'
    said = warehouse.load(SCHEMA + records, transforms=transforms).said
    assert warehouse.rows("select v, origin from t order by id") == [['{"pin":null,"x":1.10}', "t"], [None, "t"]]
    assert "that SET-NULL cannot handle became null: 1" in said


@pytest.mark.parametrize("order", [1, -1])
def test_adding_or_removing_the_hash_of_a_loaded_tables_key_is_refused(warehouse, order):
    runs = [{"transforms": [{"field": "id", "type": "HASH", "key": False}]}, {}]
    for config in runs[::order]:
        outcome = warehouse.load(SCHEMA + 'RECORD t {"id":1}', **config)
    assert (outcome.exit, "--full-refresh" in outcome.said) == (2, True)


@pytest.mark.parametrize("change", [{"key": "other-pepper"}, {"type": "HASH-SKIP-FIRST-1"}])
def test_hashing_the_key_in_another_way_is_refused(warehouse, change):
    def load(**change):
        hashed = {"field": "id", "type": "HASH", "key": "pepper"} | change
        return warehouse.load(
            SCHEMA + 'RECORD t {"id":1}', transforms=[hashed, {"field": "id", "type": "RENAME", "to": "who"}]
        )

    assert (load().exit, load().exit) == (0, 0)
    outcome = load(**change)
    assert (outcome.exit, "--full-refresh" in outcome.said) == (2, True)


RENAME_AND_HIDE = [{"field": "v", "type": "RENAME", "to": "w"}, {"field": "w", "type": "HASH", "key": False}]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            {"transforms": [{"field": "vv", "type": "HASH", "key": False}]},
            "No stream has the field `vv` for HASH. Did you mean `v`",
        ),
        (
            {"streams": {"a": {"transforms": [{"field": "v.x", "type": "HASH", "key": False}]}}},
            "`a` has no field `v.x`",
        ),
        ({"streams": {"a": {"replication_key": "v", "transforms": HIDE}}}, "in the state"),
        ({"streams": {"a": {"replication_key": "v", "transforms": RENAME_AND_HIDE}}}, "in the state"),
        ({"exclude": ["v"], "transforms": [{"field": "v", "type": "RENAME", "to": "w"}]}, "which is excluded"),
        ({"transforms": [{"field": "v", "type": "HASH-SKIP-FIRST-n"}]}, "with a number for n"),
        ({"transforms": [{"field": "v", "type": "SET-NULL", "when": [{"field": "v"}]}]}, "`equals` or `matches`"),
    ],
)
def test_transforms_that_do_not_fit_the_catalog(warehouse, config, words):
    source = Source(warehouse)
    source.entries = [entry("a")]
    with pytest.raises(ConfigError, match=words):
        source.sync(sends("a", 1), **config)


@pytest.mark.parametrize("name", ["messages", "streams_with_object"])
def test_the_streams_of_pipelinewise_transform_field(warehouse, name):
    file = PUBLIC / "pipelinewise-transform-field" / "integration" / f"{name}.json"
    if not file.exists():
        pytest.skip("the public test files are absent")
    kinds = {"column_1": "SET-NULL", "column_2": "HASH", "column_5": "MASK-DATE"}
    transforms = [{"field": field, "type": kind} for field, kind in kinds.items()]
    transforms[1]["key"] = False
    outcome = warehouse.load(file.read_bytes(), transforms=transforms)
    sent = [message for line in file.read_text().splitlines() if "record" in (message := json.loads(line))]
    assert sum(report.read for report in outcome.report.streams.values()) == len(sent)
    last = {message["record"]["c_pk"]: message["record"] for message in sent}
    for key, first, second, fifth in warehouse.rows(f"select c_pk, {', '.join(kinds)} from {sent[0]['stream']}"):
        clear = last[key].get("column_2")
        assert (first, second) == (None, clear if clear is None else hashlib.sha256(str(clear).encode()).hexdigest())
        assert fifth is None or fifth[4:10] == "-01-01"
