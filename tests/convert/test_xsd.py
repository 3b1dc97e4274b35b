"""XSD to Avro, and documents under it."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from support.documents import MANY, OPTIONAL, element, leaf, restricted, xsd
from tapgate import TapgateError
from tapgate.schema.avro.to_avro import original_name

XSI = 'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"'


def decimal(precision, scale):
    return {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}


SCALARS = [
    ("boolean", "1", "boolean", True),
    ("byte", "-8", "int", -8),
    ("int", " +010 ", "int", 10),
    ("unsignedShort", "65535", "int", 65535),
    ("unsignedInt", "4294967295", "long", 4294967295),
    ("nonNegativeInteger", "4294967296", "long", 2**32),
    ("negativeInteger", "-4294967296", "long", -(2**32)),
    ("unsignedLong", "18446744073709551615", decimal(20, 0), 2**64 - 1),
    ("decimal", ".5", "double", 0.5),
    ("float", "-INF", "float", float("-inf")),
    ("double", "1.E3", "double", 1000),
    ("string", " a  b ", "string", " a  b "),
    ("string", "", "string", ""),
    ("token", " a \n b ", "string", "a b"),
    ("normalizedString", "a\tb", "string", "a b"),
    ("gYearMonth", "2024-02", "string", "2024-02"),
    ("duration", "P1Y2D", "string", "P1Y2D"),
    ("QName", "a", "string", "a"),
    ("NMTOKENS", "a b", "string", "a b"),
    ("hexBinary", "4a4B", "bytes", b"JK"),
    ("base64Binary", "SGVs\nbG8=", "bytes", b"Hello"),
    ("date", "2024-02-29Z", "date", date(2024, 2, 29)),
    ("time", "00:30:00.000001+01:00", "time-micros", time(23, 30, 0, 1)),
    ("dateTime", "2024-12-31T24:00:00", "timestamp-micros", datetime(2025, 1, 1, tzinfo=UTC)),
    ("dateTime", "1900-01-01T01:00:00.000001+01:00", "timestamp-micros", datetime(1900, 1, 1, 0, 0, 0, 1, UTC)),
]


def test_scalars(desk):
    schema = xsd(element("r", "".join(leaf(f"f{n}", scalar[0]) for n, scalar in enumerate(SCALARS))))
    document = "".join(f"<f{n}>{scalar[1]}</f{n}>" for n, scalar in enumerate(SCALARS))
    types = [
        it["logicalType"] if isinstance(it, dict) and "scale" not in it else it for it in desk.types(schema).values()
    ]
    assert types == [scalar[2] for scalar in SCALARS]
    assert list(desk.convert(f"<r>{document}</r>", schema)[0].values()) == [scalar[3] for scalar in SCALARS]
    assert desk.done.warnings == ()


@pytest.mark.parametrize(
    ("base", "facets", "expected", "exact"),
    [
        ("integer", {"minInclusive": 0}, "long", "long"),
        ("integer", {"minExclusive": -1, "maxExclusive": 2**31}, "int", "int"),
        ("integer", {"totalDigits": 20}, decimal(20, 0), decimal(20, 0)),
        ("decimal", {}, "double", decimal(38, 9)),
        ("decimal", {"totalDigits": 6}, "double", decimal(12, 6)),
        ("decimal", {"fractionDigits": 2, "minInclusive": 0}, "double", decimal(38, 2)),
        ("decimal", {"fractionDigits": 2, "minInclusive": 0, "maxExclusive": 100}, decimal(4, 2), decimal(4, 2)),
        ("decimal", {"fractionDigits": 5, "totalDigits": 18}, decimal(18, 5), decimal(23, 5)),
        ("decimal", {"fractionDigits": 17, "totalDigits": 18}, decimal(35, 17), decimal(35, 17)),
    ],
)
def test_limits_size_a_number(desk, base, facets, expected, exact):
    schema = xsd(element("r", restricted("n", base, **facets)))
    assert (desk.types(schema)["n"], desk.types(schema, numbers="decimal")["n"]) == (expected, exact)


def test_what_a_type_cannot_keep_is_reported(desk):
    schema = xsd(element("r", leaf("n", "decimal") + leaf("at", "dateTime") + leaf("on", "date")))
    document = "<r><n>1234567890.123456789</n><at>2024-01-01T00:00:00.0000001</at><on>2024-01-01+05:00</on></r>"
    assert desk.convert(document, schema)[0]["on"] == date(2024, 1, 1)
    assert [line.split(":")[0] for line in desk.done.warnings] == ["n", "at", "on"]
    assert "--numbers decimal" in desk.done.warnings[0]
    assert desk.convert(document, schema, numbers="decimal")[0]["n"] == Decimal("1234567890.123456789")
    assert desk.convert(document.replace("789<", "7891<"), schema, numbers="decimal") is None
    assert desk.places == [(1, "/r/n")]


def test_choices_defaults_nil_and_repeats(desk):
    children = f"<xs:choice>{leaf('a')}<xs:sequence>{leaf('b')}{leaf('c', 'int')}</xs:sequence></xs:choice>"
    children += leaf("d", "int", 'default="7"') + leaf("e", "int", f'nillable="true" {MANY}') + leaf("d", "int")
    schema = xsd(element("r", children, '<xs:attribute name="on" type="xs:date" default="1970-01-03"/>'))
    document = f'<r {XSI}><a>x</a><d/><e xsi:nil="true"/><e>1</e><d>2</d></r>'
    assert desk.convert(document, schema) == [
        {"on": date(1970, 1, 3), "a": "x", "b": None, "c": None, "d": [7, 2], "e": [None, 1]}
    ]
    assert desk.schema(schema)["fields"][0]["default"] == 2


def test_content_beside_attributes_is_one_value_even_when_repeated(desk):
    extension = '<xs:extension base="xs:int"><xs:attribute name="value" type="xs:string"/></xs:extension>'
    content = f"<xs:complexType><xs:simpleContent>{extension}</xs:simpleContent></xs:complexType>"
    schema = xsd(element("r", f'<xs:element name="p" nillable="true" {MANY}>{content}</xs:element>'))
    document = f'<r {XSI}><p value="a">1</p><p value="b" xsi:nil="1"/></r>'
    assert desk.convert(document, schema) == [{"p": [{"value_2": "a", "value": 1}, {"value_2": "b", "value": None}]}]
    assert desk.types(schema)["p"]["items"][1]["fields"][0]["originalName"] == "@value"


def test_mixed_and_open_content_keeps_its_markup(desk):
    bold = element("b", attributes='<xs:attribute name="q"/>')
    mixed = f'<xs:complexType mixed="true"><xs:sequence>{bold}</xs:sequence></xs:complexType>'
    anything = element("any", '<xs:any processContents="skip"/>', '<xs:anyAttribute processContents="skip"/>')
    schema = xsd(element("r", f'<xs:element name="text">{mixed}</xs:element>{anything}'))
    markup = 'a &lt; <b q="&quot;&amp;&lt;"/> z'
    assert desk.convert(f'<r><text>{markup}</text><any k="v"><x>1</x></any></r>', schema) == [
        {"text": markup, "any": {"other_attributes": {"k": "v"}, "value": "<x>1</x>"}}
    ]


def test_extensions_substitutes_and_recursion(desk):
    base = f'<xs:sequence>{leaf("name")}<xs:element name="part" type="Part" {OPTIONAL}/></xs:sequence>'
    more = f'<xs:extension base="Part"><xs:sequence>{leaf("volts", "int")}</xs:sequence></xs:extension>'
    schema = xsd(
        f'<xs:complexType name="Part">{base}</xs:complexType>'
        f'<xs:complexType name="Motor"><xs:complexContent>{more}</xs:complexContent></xs:complexType>'
        + leaf("label")
        + leaf("tag", more='substitutionGroup="label"')
        + element("r", '<xs:element name="part" type="Part"/><xs:element ref="label"/>')
    )
    motor = '<part xsi:type="Motor"><name>m</name><volts>12</volts></part>'
    inner = {"xsi_type": "Motor", "name": "m", "part": None, "volts": 12}
    assert desk.convert(f"<r {XSI}><part><name>car</name>{motor}</part><tag>t</tag></r>", schema) == [
        {"part": {"xsi_type": None, "name": "car", "part": inner, "volts": None}, "label": None, "tag": "t"}
    ]


def test_names_become_valid_and_distinct_and_can_be_recovered(desk):
    nested = element("string", element("string", leaf("x")))
    schema = xsd(element("r", restricted("café-1", "string", enumeration="2 a") + nested))
    types = desk.types(schema)
    assert [original_name(name) for name in types] == ["café-1", "string"]
    assert [types["string"]["name"], types["string"]["fields"][0]["type"]["name"]] == ["string2", "string3"]
    (written,) = desk.convert("<r><café-1>2 a</café-1><string><string><x/></string></string></r>", schema)
    assert original_name(written["caf_U00E9__U002D_1"]) == "2 a"


def test_imports_and_includes_are_read_from_local_files(desk):
    (desk.folder / "the parts").mkdir()
    desk.file("the parts/b.xsd", xsd(leaf("id", "int"), 'targetNamespace="urn:b"'))
    row = element("row", leaf("id") + '<xs:element ref="b:id"/>', occurs=MANY)
    imports = '<xs:import namespace="urn:b" schemaLocation="b.xsd"/>'
    rows = f'<xs:complexType name="Rows"><xs:sequence>{row}</xs:sequence></xs:complexType>'
    desk.file("the parts/rows.xsd", xsd(imports + rows, 'xmlns:b="urn:b"'))
    schema = xsd('<xs:include schemaLocation="the parts/rows.xsd"/><xs:element name="r" type="Rows"/>')
    document = '<r xmlns:q="urn:b"><row><id>a</id><q:id>1</q:id></row>\n<row><id>b</id>\n<q:id>x</q:id></row></r>'
    assert desk.convert(document, schema, record_path="r/row") == [{"id": "a", "id_2": 1}]
    assert desk.places == [(3, "/r/row/id")]


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (xsd(leaf("a") + leaf("b")), "--root.*a, b"),
        (xsd(leaf("a", "strnig")), "strnig"),
        (xsd('<xs:include schemaLocation="gone.xsd"/>'), "gone.xsd: No such file"),
        ("<a/>", "not an XSD"),
        ("<a>", "not well-formed"),
    ],
)
def test_a_schema_that_cannot_be_used_says_why(desk, schema, said):
    with pytest.raises(TapgateError, match=said):
        desk.schema(schema)


def test_a_recursive_document_converts_down_to_the_depth_limit(desk):
    schema = xsd(element("r", f'<xs:element ref="r" {OPTIONAL} {MANY}/>'))
    depth, level = 0, desk.convert("<r>" * 200 + "</r>" * 200, schema)
    while level:
        depth, level = depth + 1, level[0]["r"]
    assert depth == 200


def extension(name, type_):
    added = f'<xs:sequence>{leaf("x", type_)}</xs:sequence><xs:attribute name="k" type="xs:{type_}"/>'
    content = f'<xs:complexContent><xs:extension base="Base">{added}</xs:extension></xs:complexContent>'
    return f'<xs:complexType name="{name}">{content}</xs:complexType>'


def test_records_keep_their_xsi_type_and_its_values_beside_a_bad_one(desk):
    types = '<xs:complexType name="Base"/>' + extension("Count", "int") + extension("Code", "string")
    schema = xsd(types + element("r", f'<xs:element name="i" type="Base" {MANY}/>'))
    records = '<i xsi:type="Count"><x>no</x></i>\n<i xsi:type="Code" k="01"><x>007</x></i>\n'
    found = desk.convert(f"<r {XSI}>{records}</r>", schema, record_path="i")
    assert (found, desk.places) == ([{"k": "01", "xsi_type": "Code", "x": "007"}], [(1, "/r/i/x")])
    assert desk.convert(f"<r {XSI}>{records}<j/></r>", schema, record_path="i") is None
    assert "line 3: it breaks its XSD outside the records" in str(desk.done.problems[0])
