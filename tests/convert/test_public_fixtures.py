"""The fixtures of opwvhk/avro-conversions, and ISO 20022 bank statements."""

import json
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

import tapgate
from support.warehouse import PUBLIC

XML, JSON, CAMT = PUBLIC / "avro-conversions/xml", PUBLIC / "avro-conversions/json", PUBLIC / "iso20022-camt053"
XSD, READER, NO_BINARY = (XML / f"resolvingTest{end}" for end in (".xsd", ".avsc", "NoBinary.avsc"))
SCHEMA, FULL = JSON / "TestRecord.schema.json", JSON / "TestRecord-full.json"

pytestmark = pytest.mark.skipif(not (XML.exists() and CAMT.exists()), reason="the public fixtures are absent")


def ours(schema):
    """With fields by name, times in microseconds and no mark of hex or base64."""
    if isinstance(schema, list):
        return [ours(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "format" in schema:
        return "bytes"
    if schema.get("logicalType", "").endswith("millis"):
        return {"type": "long", "logicalType": schema["logicalType"].replace("millis", "micros")}
    return {
        key: {it["name"]: ours(it) for it in value} if key == "fields" else ours(value) for key, value in schema.items()
    }


def test_xsd_to_avro(desk):
    generated = desk.schema(XSD, root="outer")
    assert ours(generated) == ours(json.loads((XML / "resolvingTestWriter.avsc").read_text()))
    assert not re.search("base16|base64|millis", json.dumps(generated))


def test_json_schema_to_avro(desk):
    expected = ours(json.loads((JSON / "TestRecordAll.avsc").read_text()))
    assert ours(desk.schema(SCHEMA, numbers="decimal"))["fields"]["fixedPoint"] == expected["fields"]["fixedPoint"]
    for name in ("doubleFloat", "fixedPoint"):
        expected["fields"][name]["type"] = ["null", "float"]
    assert ours(desk.schema(SCHEMA, numbers="float")) == expected


def test_the_full_xml_document(desk):
    (full,) = desk.convert(XML / "resolvingTestFull.xml", XSD, READER)
    expected = {
        "d": date(2023, 3, 16),
        "dt": datetime(2023, 3, 16, 13, 45, 1, 123000, UTC),
        "dtu": datetime(2023, 3, 16, 12, 45, 1, 123456, UTC),
        "t": time(13, 45, 1, 123000),
        "tu": time(12, 45, 1, 123456),
        "numbers": [1, 2, 4, 8, 16],
        "hexBytes": b"Hello World!\n",
        "b64Bytes": b"Hello World!\n",
        "numberHuge": 2**64,
    }
    assert {name: full["inner"][name] for name in expected} == expected
    assert (full["switch"], full["optionalField"]) == ("broken", "I'm here too")
    assert full["upgrade"] == [{"key": "single", "value": "value"}]


@pytest.mark.parametrize(
    ("name", "validated", "unvalidated"),
    [
        ("Minimal", True, True),
        ("MinimalWithoutNamespace", False, True),
        ("InvalidWithNamespace", False, False),
        ("InvalidWithoutNamespace", False, False),
        ("TooMinimalWithoutNamespace", False, False),
    ],
)
def test_validation(desk, name, validated, unvalidated):
    file = XML / f"resolvingTest{name}.xml"
    assert bool(desk.convert(file, XSD, READER)) == validated
    assert bool(desk.convert(file, XSD, READER, validate=False)) == unvalidated
    assert bool(desk.convert(file, None, NO_BINARY)) == unvalidated


@pytest.mark.parametrize(
    ("name", "type_", "content"),
    [
        ("text", "text", "Hello World!"),
        ("binary", "binary", "SGVsbG8gV29ybGQhCg=="),
        ("xml", "xml", "<strings>two</strings>"),
        ("defaultAndCompactXml", "xml", '<summary language="NL">Een korte omschrijving</summary>'),
    ],
)
def test_payloads(desk, name, type_, content):
    (envelope,) = desk.convert(XML / f"{name}Payload.xml", XML / "payload.xsd", XML / "envelope.avsc", root="envelope")
    assert envelope["payload"]["type"] == type_
    assert content in envelope["payload"]["value"]


@pytest.mark.parametrize(("schema", "reader"), [(SCHEMA, "TestRecord"), (None, "TestRecordProjection")])
def test_the_full_json_document(desk, schema, reader):
    (full,) = desk.convert(FULL, schema, JSON / f"{reader}.avsc")
    assert (full["fixedPoint"], full["hugeInt"]) == (Decimal("12345678901.123456"), 123456789012345678901)
    assert full.get("hexBytes") == full.get("binary") == (schema and b"Hello World!")


@pytest.mark.parametrize(
    "reader",
    "RequiredShortInt NotAnInt TooShortDecimal TooImpreciseDecimal DifferentChoice ChoiceAsInt TooShortInteger "  # noqa: SIM905
    "NonNullableInt BoolToEnum".split(),
)
def test_refused_readers(desk, reader):
    name = json.loads((JSON / f"{reader}.avsc").read_text())["fields"][0]["name"]
    with pytest.raises(tapgate.TapgateError, match=f"at `{name}`"):
        desk.convert(FULL, SCHEMA, JSON / f"{reader}.avsc")


@pytest.mark.parametrize(("reader", "choice"), [("DifferentChoiceWithDefault", "vielleicht"), ("ChoiceAsString", "no")])
def test_enums(desk, reader, choice):
    assert desk.convert(JSON / "TestRecord-minimal.json", SCHEMA, JSON / f"{reader}.avsc") == [{"choice": choice}]


@pytest.mark.parametrize("name", ["invalid", "null"])
def test_refused_schemas(desk, name):
    with pytest.raises(tapgate.TapgateError, match=f"cannot be used.*{name}"):
        desk.schema(JSON / f"{name}.schema.json")


@pytest.mark.parametrize(
    ("root", "fields"),
    [
        ("RepeatedSequence", "array1 array2"),
        ("ExtensionWithElements", "name description field"),
        ("MixedExtensionWithElements", "name description field"),
        ("RestrictionInComplexContent", "name"),
        ("ArbitraryContent", "source value"),
        ("Recursive", "HoleInTheGround Recursive WrappedStringArray WrappedNumberArray"),
    ],
)
def test_structures_of_an_xsd_that_bends_the_rules(desk, root, fields):
    assert list(desk.types(XML / "testCases.xsd", root=root)) == fields.split()


def amounts(value):
    if isinstance(value, dict) and value.keys() == {"Ccy", "value"}:
        return [value["value"]]
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [amount for child in inside for amount in amounts(child)]


@pytest.mark.parametrize("version", "2348")
def test_bank_statements_convert_with_exact_amounts(desk, version):
    files = sorted(CAMT.glob(f"xml/camt053.v{version}*.xml"))
    done = tapgate.convert_files(files, desk.out, schema=CAMT / f"xsd/camt.053.001.0{version}.xsd")
    texts = [file.read_text() for file in files if "wrong" not in file.name]
    expected = [[Decimal(digits) for digits in re.findall(r'Ccy="\w+">([^<]+)<', text)] for text in texts]
    assert all(expected)
    assert [amounts(record) for record in desk.written()] == expected
    wrong = [("camt053.v2.wrong.xml", 3, "/Document/BkToCstmrStmt")] if version == "2" else []
    assert [(problem.file.name, problem.line, problem.path) for problem in done.problems] == wrong
    assert done.warnings == ()
