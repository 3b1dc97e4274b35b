"""A frozen file gives back the stored types, and refuses no record that the stored schema took."""

import json
import random
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.seeds import seeds
from support.streams import AWKWARD, Generator
from support.warehouse import PUBLIC, Warehouse
from tapgate.contracts.drift import StreamOutline, compare
from tapgate.contracts.record_fit import Found, row_fitter
from tapgate.contracts.rules import Rules
from tapgate.core.settings import LoadSettings
from tapgate.project.config.document import parse_document
from tapgate.project.contracts.drafts import Drafter
from tapgate.project.contracts.file import parse_contract
from tapgate.project.contracts.freeze import yaml_text
from tapgate.schema import types as t
from tapgate.schema.evolve import sampled_row
from tapgate.schema.jsonschema.from_row import row_schema
from tapgate.schema.jsonschema.nodes import SchemaError, parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.values import dump_json, parse_json

HEADING = {"version": 1, "contract": "freeze-and-discard"}


def through_file(schema):
    text = yaml_text(HEADING | {"tables": {"s": {"schema": schema}}})
    return parse_contract(parse_document(text, Path("s.yaml"))).tables["s"].schema


def shape(type_):
    if isinstance(type_, t.Struct):
        return {name: shape(field.type) for name, field in type_.base_fields().items()}
    return [shape(type_.item)] if isinstance(type_, t.List) else type_


def frozen(schema, keys=()):
    """The schema after a freeze, with what was said to be left out."""
    root, notes = parse_schema(parse_json(json.dumps(schema))).root, []
    row = declared_row(root, TypeChoices(keys))
    written = through_file(row_schema(row, [root], keys, notes.append))
    assert shape(declared_row(parse_schema(written).root, TypeChoices(keys))) == shape(row)
    return written, notes


def breaks(schema, record):
    return bool(Rules(parse_schema(schema).root, cast=True).broken(record))


@seeds(8)
def test_a_frozen_table_keeps_its_types_and_its_clean_records(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = Generator(seed)
    config = {key: value for key, value in generator.settings().items() if key != "limits"}
    config["contract"] |= {"tables": "evolve", "columns": "evolve"}
    streams = {"keyed": ["id"], "plain": [], "inferred": None}
    earlier, run = generator.run(streams, 1), generator.run(streams, 2)
    warehouse = Warehouse(tmp_path)

    def refused(**more):
        before = set(warehouse.column("select id from bad")) if warehouse.path.exists() else set()
        outcome = warehouse.load(run, **config | more)
        assert outcome.exit == 0, outcome.said
        return {record for id, record in warehouse.rows("select id, record from bad") if id not in before}

    if seed % 2:
        warehouse.load(earlier, **config)
    warehouse.load(run, **config)
    without_file = refused(contract=config["contract"] | {"types": "freeze-and-discard", "rules": "freeze-and-discard"})
    tables = warehouse.destination.read_source("raw").tables
    drafts = Drafter(warehouse.settings(**config), None, lambda _: None).from_stored(tables)

    for draft in drafts:
        choices = TypeChoices(draft.keys or (), text_widths=config.get("text_widths", False))
        read = shape(declared_row(parse_schema(through_file(draft.schema)).root, choices))
        stored = {name: type_ for name, type_ in shape(tables[draft.stream].row).items() if name != "_sdc_lsn"}
        assert read == stored

    (tmp_path / "contracts").mkdir()
    document = HEADING | {"tables": {draft.stream: {"schema": draft.schema} for draft in drafts}}
    (tmp_path / "contracts" / "raw.yaml").write_text(yaml_text(document), encoding="utf-8")
    assert warehouse.settings(**config).agreed
    assert refused() <= without_file


@seeds(60)
def test_a_frozen_catalog_judges_records_alike_and_shows_no_drift(seed):
    messages = [parse_json(line) for line in Generator(seed).run({"s": ["id"]}, 1).decode().splitlines()]
    schema = messages[0]["schema"]
    written, notes = frozen(json.loads(dump_json(schema)))
    assert not notes
    assert (
        compare({"s": StreamOutline(written)}, {"s": StreamOutline(schema)}, LoadSettings(), before_is_contract=True)
        == []
    )
    row = declared_row(parse_schema(schema).root, TypeChoices())
    named = t.Struct(tuple(t.Field(field.source, field.type, field.source) for field in row.fields))
    for record in (message["record"] for message in messages if "record" in message):
        findings = []
        row_fitter(named, True, False)(record, (), findings)
        if not any(finding.what is Found.MISFIT for finding in findings):
            assert breaks(written, record) == breaks(schema, record), record


@seeds(100)
def test_a_contract_made_from_a_sample_takes_all_of_it(seed):
    rng = random.Random(seed)
    values = [parse_json(text) for text in rng.sample(AWKWARD, rng.randint(1, 3))]
    records = [{"top": value, "inner": {"a": value}, "listed": [value]} for value in values]
    row = sampled_row(records, t.Struct(), TypeChoices(decimal_numbers=seed % 4 == 0), lambda _: None)
    schema = through_file(row_schema(row, [], (), pytest.fail))
    fit = row_fitter(declared_row(parse_schema(schema).root, TypeChoices()), False, False)
    for record in records:
        findings = []
        fit(record, (), findings)
        assert {finding.what for finding in findings} <= {Found.UNKNOWN_NULL, Found.BIG_INTEGER}, schema
        assert not breaks(schema, record)


def test_the_json_schema_test_suite_is_never_made_stricter():
    files = sorted((PUBLIC / "json-schema-test-suite").glob("draft*/*.json"))
    if not files:
        pytest.skip("the JSON Schema test suite is not at hand")
    alike = 0
    for group in (group for file in files for group in json.loads(file.read_bytes())):
        schema = {"type": "object", "properties": {"v": group["schema"]}}
        try:
            written, _ = frozen(schema)
        except SchemaError:
            continue
        for case in group["tests"]:
            record = {"v": parse_json(json.dumps(case["data"]))}
            was, now = breaks(parse_json(json.dumps(schema)), record), breaks(written, record)
            assert was or not now, (group, written)
            alike += was and now
    assert alike > 500


def test_references_and_nullable_branches_are_written_out():
    money = {"type": "number", "multipleOf": 0.01, "minimum": 0, "description": "In euros"}
    schema = {
        "$defs": {"money": money},
        "properties": {"total": {"anyOf": [{"$ref": "#/$defs/money"}, {"type": "null"}]}},
    }
    written, _ = frozen(schema)
    assert json.loads(dump_json(written["properties"])) == {
        "total": money | {"type": ["number", "null"], "format": "decimal(38,2)"}
    }
    Draft202012Validator.check_schema(json.loads(dump_json(written)))


@pytest.mark.parametrize(
    "rule", [{"enum": ["a"]}, {"const": "a"}, {"not": {"pattern": "b"}}, {"oneOf": [{"const": "a"}, {"const": "c"}]}]
)
def test_a_rule_beside_a_branch_for_null_still_lets_null_pass(rule):
    written, _ = frozen({"properties": {"f": {"anyOf": [{"type": "string"} | rule, {"type": "null"}]}}})
    assert [breaks(written, {"f": value}) for value in ("a", None, "b")] == [False, False, True]


def test_rules_that_cannot_be_carried_over_are_named():
    recursive = {"$defs": {"n": {"type": "object", "properties": {"next": {"$ref": "#/$defs/n"}}}}}
    _, notes = frozen(recursive | {"properties": {"list": {"$ref": "#/$defs/n"}}})
    assert notes == ["list: rules are left out where its schema refers to itself or grows too long"]

    row, notes = t.Struct((t.Field("code", t.Integer()), t.Field("price", t.Double()))), []
    later = {"code": {"type": "string", "enum": ["1"]}, "price": {"type": "number", "multipleOf": 0.5, "minimum": 1}}
    root = parse_schema(parse_json(json.dumps({"properties": later}))).root
    assert row_schema(row, [root], (), notes.append)["properties"] == {
        "code": {"type": ["integer", "null"]},
        "price": {"type": "number", "minimum": 1},
    }
    assert [note.split(":")[0] for note in notes] == ["code", "price"]


TRAPS = ["no", "On", "null", "~", "", " a", "a ", "1.10", "007", "1e3", "2024-01-01", "12:30", "a: b", "a #b", "a, b"]
TRAPS += ["<<", "=", "*a", "&a", "-", "? a", "it's", '"', "\\d'", "a\nb", "\x85", "\u2028", "\x7f", "é🌲", "x" * 1100]


@pytest.mark.parametrize("text", TRAPS, ids=range(len(TRAPS)))
def test_any_yaml_reader_gets_the_same_text_back(text):
    document = {"properties": {text: {"enum": [text, None, True]}}, "anyOf": [{"properties": {"a": {"const": text}}}]}
    written = yaml_text(document)
    assert parse_document(written, Path("f")).data == yaml.safe_load(written) == document
