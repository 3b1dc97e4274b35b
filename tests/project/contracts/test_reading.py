from decimal import Decimal

import pytest

from support.harness import REPOSITORY
from tapgate.core.errors import ConfigError
from tapgate.project.config.options import LoadOptions, parse_run_contract
from tapgate.project.contracts.file import contract_path, settings_under_contract
from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row

# Version 1 as users have it in their repositories. Never change this text.
VERSION_1 = """\
version: 1
contract: {columns: freeze-and-trim, types: freeze-and-trim, rules: freeze-and-trim, max_bad: 1%}
tables:
  orders:
    stream: public-orders
    keys: [id]
    contract: {rules: freeze-and-raise}
    schema:
      type: object
      required: [id]
      properties:
        id: {type: integer}
        country: {type: [string, null], enum: [no, se, 2024-01-01, 007, "1.10", null]}
        total: {type: number, format: "decimal(12,2)", maximum: 12345678901234567890.10, minimum: 1e2}
        extra: {type: string, x-undeclared: true}
"""
WITH_FIELD = "version: 1\ntables:\n  t:\n    schema:\n      type: object\n      properties:\n        f: {}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, run=(), **options):
        path = contract_path(tmp_path, "shop")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        chosen = parse_run_contract(run, "--contract") if run else None
        return settings_under_contract(LoadOptions.model_validate(options), tmp_path, "shop", chosen)

    return read


def test_version_1_keeps_its_meaning(read):
    settings = read(VERSION_1)
    own, agreed = settings.of("public-orders"), settings.agreed["public-orders"]
    assert (agreed.name, own.keys, str(own.contract.max_bad)) == ("orders", ("id",), "1%")
    root = parse_schema(agreed.schema).root
    assert declared_row(root, TypeChoices()).base_fields()["total"].type == t.Numeric(12, 2)
    assert root.properties["total"].limits == {"minimum": 100, "maximum": Decimal("12345678901234567890.10")}
    assert root.properties["country"].limits["enum"] == ["no", "se", "2024-01-01", "007", "1.10", None]
    assert root.properties["country"].kinds == {"string", "null"}


def test_the_manuals_example_is_valid(read):
    example = (REPOSITORY / "docs/reference/contract-files.md").read_text().split("```yaml\n")[1].split("```")[0]
    assert read(example).agreed["public-orders"].name == "orders"


def test_the_order_of_modes(read):
    def modes(settings, stream="public-orders"):
        return [mode.removeprefix("freeze-and-") for mode in settings.of(stream).contract.modes.values()]

    assert modes(read(VERSION_1)) == ["discard", "trim", "trim", "raise"]
    assert modes(read(VERSION_1, contract="evolve")) == ["evolve", "trim", "trim", "raise"]
    streams = {"public-orders": {"contract": {"types": "evolve", "rules": "evolve"}}}
    assert modes(read(VERSION_1, streams=streams)) == ["discard", "trim", "evolve", "raise"]
    for_run = read(VERSION_1, run=["rules=evolve"])
    assert modes(for_run) == modes(for_run, "another") == ["discard", "trim", "trim", "evolve"]


def test_without_a_file_nothing_is_frozen_but_a_misnamed_one_is_refused(tmp_path):
    assert settings_under_contract(LoadOptions(), tmp_path, "shop", None) == LoadOptions().settings()
    (tmp_path / "contracts").mkdir()
    (tmp_path / "contracts" / "shop.yml").write_text(VERSION_1)
    with pytest.raises(ConfigError, match=r"Rename it to shop\.yaml"):
        settings_under_contract(LoadOptions(), tmp_path, "shop", None)


@pytest.mark.parametrize(
    ("field", "said"),
    [
        ("{type: strng}", "Did you mean `string`?"),
        ("{type: timestamp}", "format: date-time"),
        ("{type: string, maxlength: 3}", "Did you mean `maxLength`?"),
        ("{type: string, nullable: true}", 'Add "null"'),
        ("{type: string, required: true}", "list of field names"),
        ("{type: string, format: datetime}", "Did you mean `date-time`?"),
        ("{format: date}", "Add `type: string`"),
        ("{type: number, format: decimal(12,2)}", "in quotes"),
        ("{type: number, format: 'decimal(40,2)'}", "from 1 to 38"),
        ("{type: string, enum: [a, 1.10]}", "1.10 is read as number"),
        ("{type: integer, enum: [01]}", '"01" is read as string'),
        ("{type: string, const: true}", "Put quotes around it"),
        ("{type: string, minimum: 0}", "no effect"),
        ("{type: number, maximum: 1_000}", "plain digits"),
        ("{type: string, pattern: '('}", "not a regular expression"),
        ('{type: string, pattern: "\\bword"}', "single quotes"),
        ("{description: Net, in euros}", "put quotes around that text"),
        ("{type: object, required: [nam], properties: {name: {}}}", "Did you mean `name`?"),
        ("{unevaluatedItems: false}", "cannot check"),
        ("string", "{type: string}"),
    ],
)
def test_a_slip_in_a_schema_is_an_error_with_its_line(read, field, said):
    with pytest.raises(ConfigError, match=r"shop\.yaml:7: tables\.t\.schema\.properties\.f") as error:
        read(WITH_FIELD.replace("{}", field))
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("version: 2\nfuture: {}", ":1: version: this file is of version 2"),
        ("", "does not start with `version: 1`"),
        ("version: 1", "tables: is required"),
        (
            VERSION_1.replace("    schema:", "    shema:"),
            ":8: tables.orders.shema: unknown key. Did you mean `schema`?",
        ),
        (VERSION_1.replace("keys: [id]", "keys: [ID]"), ":6: tables.orders.keys: `ID` is not among"),
        (VERSION_1 + "  again: {stream: public-orders, schema: {}}", "already has the table `orders`"),
        (WITH_FIELD.replace("{}", "{$ref: other.json}"), ":4: tables.t.schema: cannot be used"),
    ],
)
def test_a_slip_in_the_file_is_an_error(read, text, said):
    with pytest.raises(ConfigError) as error:
        read(text)
    assert said in str(error.value)


@pytest.mark.parametrize("setting", [{"keys": ["total"]}, {"table": "sales"}])
def test_a_setting_may_not_contradict_the_file(read, setting):
    with pytest.raises(ConfigError, match="Make them agree"):
        read(VERSION_1, streams={"public-orders": setting})
