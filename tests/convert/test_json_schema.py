"""JSON Schema to Avro, and documents under it."""

from decimal import Decimal

import pytest

from tapgate import TapgateError


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def number(low, high, type_="number", **more):
    return {"type": type_, "minimum": low, "maximum": high, **more}


def spelt(type_):
    return f"{type_['precision']},{type_['scale']}" if "precision" in type_ else type_


@pytest.mark.parametrize(
    ("schema", "floating", "fixed"),
    [
        ({"type": "integer"}, "long", "long"),
        ({"type": "integer", "minimum": 0}, "long", "long"),
        ({"type": "integer", "minimum": 0, "exclusiveMaximum": 2**31}, "int", "int"),
        (number(0, 10**20, "integer"), "21,0", "21,0"),
        ({"type": "number"}, "double", "double"),
        ({"type": "number", "minimum": 0}, "double", "double"),
        (number(0, 100), "float", "12,9"),
        (number(0, 100, multipleOf=0.01), "float", "5,2"),
        (number(0, 2**60), "float", "28,9"),
        (number(0, 2**60 + 1), "double", "28,9"),
        (number(1e-19, 1), "double", "20,19"),
        ({"anyOf": [number(0, 1, "integer"), number(0, 2**40, "integer")]}, "long", "long"),
        ({"allOf": [{"type": "integer", "minimum": 0}, {"maximum": 9}]}, "int", "int"),
        ({"enum": [1, 2]}, "long", "long"),
    ],
)
def test_numbers(desk, schema, floating, fixed):
    assert [spelt(desk.types(holding(n=schema), numbers=it)["n"]) for it in ("float", "decimal")] == [floating, fixed]


def test_a_rounded_value_is_reported_with_the_setting_that_keeps_it(desk):
    schema, document = holding(n=number(0, 10**6)), '[{"n": 0.1}, {"n": 19.99}, {"n": 123456.789}]'
    desk.convert(document, schema, numbers="float")
    assert desk.done.warnings == (
        "n: 1 value rounded to a 32-bit float, such as 123456.789. Use `--numbers decimal` or `--numbers double`.",
    )
    assert desk.convert(document, schema, numbers="decimal")[2] == {"n": Decimal("123456.789")}
    assert desk.convert(document, schema)[2] == {"n": 123456.789}
    assert desk.done.warnings == ()


def test_a_choice_is_one_record(desk):
    card = holding(kind={"const": "card"}, last4={"type": "string"})
    cash = holding(kind={"const": "cash"}, change={"type": "integer"})
    types = desk.types({"oneOf": [card, cash]})
    assert types.pop("kind")["symbols"] == ["card", "cash"]
    assert types == {"last4": ["null", "string"], "change": ["null", "long"]}


def test_a_condition_does_not_narrow_what_is_always_declared(desk):
    schema = holding(size={"enum": ["s", "m"]}) | {"if": {"required": ["x"]}, "then": holding(size={"const": "s"})}
    assert desk.types(schema)["size"]["symbols"] == ["s", "m"]


def test_recursion_free_form_values_and_odd_names(desk):
    properties = {"": {}, "a b": {"additionalProperties": {"type": "integer"}}, "kids": {"items": {"$ref": "#"}}}
    document = '{"": {"x": 1.10}, "kids": [{"a b": {"k": 1}, "surprise": 1}]}'
    kid = {"_U_": None, "a_U0020_b": {"k": 1}, "kids": None}
    assert desk.convert(document, {"properties": properties}) == [
        {"_U_": '{"x":1.10}', "a_U0020_b": None, "kids": [kid]}
    ]
    assert desk.done.warnings == ("kids.surprise: 1 value left out, as no schema declares this field.",)


def test_bad_records_are_placed_and_the_others_kept(desk):
    schema = holding(n={"items": number(0, 9, "integer")}) | {"additionalProperties": False}
    deep = "[" * 200 + "]" * 200
    lines = ['{"n": [1]}', '{"n": [1, 10]}', '{"n": ["1"]}', "{}", '{"n": [], "x": 1}', "{", f'{{"n": {deep}}}']
    assert desk.convert(desk.file("in.jsonl", "\n".join([*lines, '{"n": [2]}'])), schema) == [{"n": [1]}, {"n": [2]}]
    assert desk.places == [(2, "$.n[1]"), (3, "$.n[0]"), (4, "$.n"), (5, "$.x"), (6, None), (7, "$")]


def test_an_empty_file_is_reported_and_an_empty_array_is_not(desk):
    assert desk.convert("\n", holding(n={})) is None
    assert "empty" in desk.done.problems[0].cause
    assert desk.convert("[]", holding(n={})) == []


def test_records_under_a_path(desk):
    schema = holding(data={"type": "array", "items": holding(n={"type": "integer"})})
    assert desk.convert({"data": [{"n": 1}, {"n": 2}]}, schema, record_path="data") == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("schema", [{"type": "null"}, holding(a={"type": "text"}), {"$ref": "other.json"}, "{", "1"])
def test_refused(desk, schema):
    with pytest.raises(TapgateError, match="schema"):
        desk.schema(schema)
