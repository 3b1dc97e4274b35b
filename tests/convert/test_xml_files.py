"""Streaming, bad documents, the output file and what is never fetched."""

import gzip
import io
import select
import socket
from decimal import Decimal

import pytest

import tapgate
from support.documents import MANY, SHOP, element, leaf, record, restricted, shop, xsd
from tapgate.formats.text import UnreadableFile
from tapgate.formats.xml.records import XmlRecords
from tapgate.schema.values import Number


def read(desk, document, schema=SHOP, path="order", **options):
    return XmlRecords(desk.file("schema", schema), path, **options).read(io.BytesIO(document.encode()))


def test_records_for_loading(desk):
    good, bad, last = read(desk, shop("+01.50", "1.234", "12345678"))
    assert good[:2] == (3, {"id": 1, "amount": Number("1.50")})
    assert (bad.line, bad.path, "fractionDigits" in bad.cause) == (4, "/shop/order/amount", True)
    assert bad.xml == '<order xmlns="urn:shop" id="2"><amount>1.234</amount></order>'
    amount = XmlRecords(desk.folder / "schema", "/shop/order").json_schema()["properties"]["amount"]
    assert (last.line, amount["format"]) == (5, "decimal(10,2)")


def test_a_decimal_wider_than_any_column_loads_as_text(desk):
    (row,) = read(desk, "<r><n>5</n></r>", xsd(element("r", restricted("n", "integer", totalDigits=50))), None)
    assert row.record == {"n": "5"}


def test_without_an_xsd_values_are_text(desk):
    (row,) = read(desk, '<r><x id="007"><id>1</id><a>1</a><a k="v">2</a><m>b<i/></m></x></r>', None, "x")
    assert row.record == {"id_2": "007", "id": "1", "a": ["1", {"k": "v", "value": "2"}], "m": {"value": "b<i/>"}}
    with pytest.raises(UnreadableFile, match="no element at y, only x"):
        list(read(desk, "<r><x/></r>", None, "y"))


def test_a_long_file_is_never_whole_in_memory_and_its_lines_are_right(desk):
    rows = "".join(f"<other/>\n<x>\n<n>{n * 4 + 3}</n>\n</x>\n" for n in range(20_000))
    count = 0
    for count, row in enumerate(read(desk, f"<r>\n{rows}</r>", None, "x"), 1):
        assert row.line == int(row.record["n"])
        assert count % 500 or len(row.element.getparent()) < 5000
    assert count == 20_000


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (shop(1, 2)[:-3], "line 5: it is not well-formed"),
        (shop(1, opened="never"), "line 2: it breaks its XSD outside the records.*never"),
        (shop(), "outside the records.*order"),
        (shop(1).replace("urn:shop", "urn:v2"), "namespace of /shop is urn:v2"),
        ("<till/>", "root is `till`"),
        ('<!DOCTYPE shop [<!ENTITY e "1">]>' + shop("&e;"), "declares entities"),
    ],
)
def test_a_file_that_is_bad_outside_its_records_gives_none(desk, document, said):
    with pytest.raises(UnreadableFile, match=said):
        next(read(desk, document))


def test_a_file_that_fails_late_is_taken_back(desk):
    unique = '<xs:unique name="u"><xs:selector xpath="x"/><xs:field xpath="."/></xs:unique></xs:element>'
    schema = desk.file("r.xsd", xsd(element("r", leaf("x", "int", MANY)).removesuffix("</xs:element>") + unique))
    texts = {"a": "<r><x>1</x></r>", "b": "<r><x>2</x><x>2</x></r>", "c": gzip.compress(b"<r><x>3</x></r>")}
    done = tapgate.convert_files([desk.file(*named) for named in texts.items()], desk.out, schema=schema, root="x")
    assert (desk.written(), done.records) == ([{"value": 1}, {"value": 3}], 2)
    assert [(problem.file.name, "Duplicate" in problem.cause) for problem in done.problems] == [("b", True)]


def test_the_command_reports_bad_documents_and_writes_the_others(project, desk):
    for name, text in {"shop.xsd": SHOP, "a.xml": shop(1, "x", "12345678", 4), "b.xml": "<shop"}.items():
        project.write(name, text)
    options = ("--schema", "shop.xsd", "--record-path", "shop/order", "--out", str(desk.out))
    said = project.run("convert", "a.xml", "b.xml", "gone.xml", *options, exit=1).stderr.splitlines()
    assert [row["amount"] for row in desk.written()] == [Decimal("1.00"), Decimal("4.00")]
    assert [line.split(": ")[1] for line in said[:4]] == [
        "a.xml, line 4, /shop/order/amount",
        "a.xml, line 5, /shop/order/amount",
        "b.xml, line 1",
        "gone.xml",
    ]
    assert "--numbers decimal" in said[1]


def test_the_output_is_left_alone_unless_it_can_be_replaced_whole(desk, monkeypatch):
    schema, good, bad = desk.file("s", SHOP), desk.file("good", shop(1)), desk.file("bad", shop("x"))
    desk.out.write_text("before")
    assert tapgate.convert_files(bad, desk.out, schema=schema).records == 0
    with pytest.raises(tapgate.TapgateError, match="also read from"):
        tapgate.convert_files(good, good, schema=schema)
    with pytest.raises(tapgate.TapgateError, match="line 3, /shop/order/amount"):
        list(tapgate.read_records([good, bad], schema=schema))

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        tapgate.convert_files(good, desk.out, schema=schema)
    assert desk.out.read_text() == "before"
    assert {file.name for file in desk.folder.iterdir()} == {"s", "good", "bad", "out.avro"}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}/x"
        assert not select.select([server], [], [], 0)[0], "something connected"


@pytest.mark.parametrize(
    ("doctype", "content"),
    [
        ('[<!ENTITY e SYSTEM "{}">]', "private"),
        ('SYSTEM "{}"', '<!ENTITY e "private">'),
        ('[<!ENTITY % p SYSTEM "{}"> %p;]', '<!ENTITY e "private">'),
    ],
)
def test_external_entities_and_dtds_are_never_fetched(desk, listener, doctype, content):
    for place in (desk.file("outside", content).as_uri(), listener):
        assert desk.convert(f"<!DOCTYPE r {doctype.format(place)}><r><x>&e;</x></r>", None, record(x="string")) is None
        assert "never fetched" in desk.done.problems[0].cause


def test_a_document_needs_neither_its_dtd_nor_its_schema_location(desk, listener):
    hint = f'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="{listener}"'
    document = f'<!DOCTYPE r SYSTEM "{listener}" [<!ENTITY e "own">]><r {hint}><x>&e;</x></r>'
    assert desk.convert(document, xsd(element("r", leaf("x")))) == [{"x": "own"}]


def test_remote_schemas_are_refused_by_name(desk, listener):
    desk.file("inner.xsd", xsd(f'<xs:import namespace="urn:b" schemaLocation="{listener}"/>'))
    for schema in (xsd('<xs:include schemaLocation="inner.xsd"/>' + leaf("r")), {"$ref": listener}):
        with pytest.raises(tapgate.TapgateError, match=f"{listener}.*never fetched"):
            desk.schema(schema)


def test_expansion_and_depth_have_limits(desk):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    limits = {
        f'<!DOCTYPE r [<!ENTITY e0 "ha">{entities}]><r><x>&e9;</x></r>': "entities expand past the limit",
        "<x>" * 300 + "</x>" * 300: "limit of 256 levels",
    }
    for document, said in limits.items():
        assert desk.convert(document, None, record(x="string")) is None
        assert said in desk.done.problems[0].cause
