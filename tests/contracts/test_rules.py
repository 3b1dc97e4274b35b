"""The rules agree with a plain jsonschema validator, and with the JSON Schema test suite where it is at hand."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from support.warehouse import PUBLIC
from tapgate.contracts.rules import Rules
from tapgate.schema.jsonschema.nodes import SchemaError, parse_schema
from tapgate.schema.jsonschema.vocabulary import kind_of
from tapgate.schema.types import Json
from tapgate.schema.values import dump_json, parse_json

NAMES = st.sampled_from(["a", "b", "ab"])
SCALARS = st.booleans() | st.sampled_from([0, 1, 2, 1.0, 2.5, -1, "", "a", "ab", "京都市"])
# No null in a list, and no `additionalProperties: false`: those differ on purpose.
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner | st.none()))
KINDS = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
SIZES = [
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "minContains",
    "maxContains",
]
PLAIN_KEYWORDS = {
    "type": st.lists(KINDS, min_size=1, unique=True),
    "enum": st.lists(VALUES, max_size=3),
    "const": VALUES,
    "pattern": st.sampled_from(["^a", "b$"]),
    "multipleOf": st.sampled_from([2, 0.5]),
    "uniqueItems": st.booleans(),
    "required": st.lists(NAMES, unique=True),
    "dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, unique=True)),
    **dict.fromkeys(SIZES, st.integers(0, 2)),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], st.sampled_from([0, 1, 2.5])),
}


def schemas_of(keywords):
    pairs = st.one_of(*(st.tuples(st.just(keyword), values) for keyword, values in keywords.items()))
    return st.lists(pairs, max_size=4).map(dict)


def with_subschemas(inner):
    single = ["items", "contains", "not", "if", "then", "else", "additionalProperties", "propertyNames"]
    return schemas_of(
        PLAIN_KEYWORDS
        | dict.fromkeys(single, inner)
        | dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3))
        | dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], st.dictionaries(NAMES, inner))
    )


def is_valid(schema, value):
    root = parse_schema(schema).root
    return kind_of(value) in root.kinds and not Rules(root, cast=False).broken_at(root, value, Json(), ("v",))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(schemas_of(PLAIN_KEYWORDS), with_subschemas, max_leaves=6), st.lists(VALUES, min_size=5, max_size=5)
)
def test_verdicts_agree_with_jsonschema(schema, values):
    for value in values:
        ours = is_valid(parse_json(json.dumps(schema)), parse_json(json.dumps(value)))
        assert ours == Draft202012Validator(schema).is_valid(value), value


def has_null_item(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return (isinstance(value, list) and None in value) or any(map(has_null_item, children))


@pytest.mark.parametrize("draft", ["draft4", "draft7", "draft2020-12"])
def test_verdicts_agree_with_the_test_suite(draft):
    files = sorted((PUBLIC / "json-schema-test-suite" / draft).rglob("*.json"))
    if not files:
        pytest.skip("the JSON Schema test suite is not beside this checkout")
    agreed, differing = 0, set()
    for file in files:
        for group in parse_json(file.read_text()):
            try:
                is_unchecked = bool(parse_schema(group["schema"]).ignored)
            except SchemaError as error:
                assert "fetch" in str(error), group["description"]
                continue
            is_closed = re.search('(?:additional|unevaluated)Properties":false', dump_json(group["schema"]))
            for test in group["tests"]:
                is_lenient = is_unchecked or is_closed or has_null_item(test["data"]) or file.parent.name == "format"
                if is_valid(group["schema"], test["data"]) == test["valid"]:
                    agreed += 1
                elif test["valid"] or not is_lenient:
                    differing.add(group["description"])
    # Each of these, and each leniency above, is a row of the table in docs/reference/contracts.md.
    assert differing <= {
        "schema that uses custom metaschema with with no validation vocabulary",
        "ref overrides any sibling keywords",
        "$ref prevents a sibling id from changing the base uri",
        "$ref prevents a sibling $id from changing the base uri",
        "some languages do not distinguish between different types of numeric value",
        "collect annotations inside a 'not', even if collection is disabled",
    }
    assert agreed > 600


@pytest.mark.parametrize(
    ("schema", "value", "messages"),
    [
        ('{"maximum": 0.3}', "0.30000000000000004", ["0.30000000000000004 breaks maximum 0.3"]),
        ('{"multipleOf": 0.01}', "1" + "0" * 40 + ".07", []),
        ('{"minimum": 0, "multipleOf": 1}', "NaN", ["NaN breaks multipleOf 1"]),
        ('{"uniqueItems": true}', "[[1], [true], [1.0]]", ["[[1],[true],[1.0]] breaks uniqueItems"]),
        ('{"oneOf": [{"minimum": 1}, {"minimum": 2}, {}]}', "1.50", ["1.50 matches 2 alternatives of oneOf"]),
        ('{"oneOf": [{"minimum": 1}, {"minimum": 2}]}', "0", ["0 matches no alternative of oneOf"]),
        ('{"not": {"const": 1}}', "1.0", ["1.0 matches the schema under not"]),
        ('{"if": {"required": ["a"]}, "then": {"required": ["b"]}}', '{"a": 1}', ["a required field is missing"]),
        ('{"if": {"minimum": 5}, "else": {"enum": [1, "a"]}}', "2", ['2 breaks enum [1,"a"]']),
    ],
)
def test_numbers_are_exact_and_messages_are_ours(schema, value, messages):
    root = parse_schema(parse_json(schema)).root
    found = Rules(root, cast=False).broken_at(root, parse_json(value), Json(), ("v",))
    assert [broken.message for broken in found] == messages


def test_jsonschema_is_imported_only_when_a_keyword_must_judge_a_value():
    program = """
import sys
from tapgate.contracts.rules import Rules
from tapgate.schema.jsonschema.nodes import parse_schema
fields = {"id": {"type": "integer"}, "n": {"type": ["integer", "null"], "minimum": 0, "enum": [1, None]}}
rules = Rules(parse_schema({"properties": fields, "required": ["id"]}).root, cast=True)
for record in ({"id": None, "n": None}, {"id": 1, "n": 1}):
    print(len(rules.broken(record)), "jsonschema" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["1 False", "0 True"]
