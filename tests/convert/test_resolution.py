"""Reading documents under a read schema."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

import tapgate
from support.documents import MANY, OPTIONAL, element, leaf, record, restricted, xsd

SCHEMA = xsd(
    element(
        "r",
        leaf("n", "int")
        + leaf("big", "long")
        + leaf("f", "double")
        + restricted("price", "decimal", totalDigits=5, fractionDigits=2)
        + restricted("state", "string", enumeration="on")
        + leaf("maybe", more=OPTIONAL)
        + element("tags", leaf("tag", more=MANY)),
    )
)
DOCUMENT = "<r><n>1</n><big>2</big><f>.5</f><price>-1.5</price><state>on</state><tags><tag>a</tag></tags></r>"


def typed(type_, **more):
    return {"type": {"type": type_, **more}}


def decimal(precision, scale):
    return typed("bytes", logicalType="decimal", precision=precision, scale=scale)


@pytest.mark.parametrize("schema", [SCHEMA, None])
def test_aliases_defaults_promotions_and_wrapped_arrays(desk, schema):
    reader = record(
        count={"type": "double", "aliases": ["n"]},
        big=typed("array", items="long"),
        price=typed("fixed", name="P", size=4, logicalType="decimal", precision=6, scale=3),
        state=typed("enum", name="S", symbols=["off", "other"], default="other"),
        tags=typed("array", items="string"),
        f=["null", "boolean", "double"],
        added=typed("long", logicalType="timestamp-millis") | {"default": 1000},
        inner={"type": record("i", x="bytes"), "default": {"x": "\xff"}} if schema else {"type": "int", "default": 0},
    )
    expected = {
        "count": 1.0,
        "big": [2],
        "price": Decimal("-1.500"),
        "state": "other",
        "tags": ["a"],
        "f": 0.5,
        "added": datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC),
        "inner": {"x": b"\xff"} if schema else 0,
    }
    assert desk.convert(DOCUMENT, schema, reader) == [expected]
    files = {"schema": desk.file("schema", schema), "read_schema": desk.folder / "read.avsc"}
    with pytest.warns(UserWarning, match="state: 1 value replaced"):
        assert list(tapgate.read_records(desk.folder / "in", **files)) == [expected]


def test_a_wrapper_stays_where_the_read_schema_has_it(desk):
    reader = record(tags=typed("array", items=record("w", tag=typed("array", items="string"))))
    assert desk.convert(DOCUMENT, SCHEMA, reader) == [{"tags": [{"tag": ["a"]}]}]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"big": "int"}, "`big`, long cannot be read as int"),
        ({"f": "float"}, "`f`, double cannot"),
        ({"f": "string"}, "`f`, double cannot"),
        ({"f": decimal(20, 5)}, "`f`, double cannot"),
        ({"price": decimal(9, 1)}, r"`price`, decimal\(5,2\) cannot"),
        ({"state": typed("enum", name="S", symbols=["off"])}, "`state`, the enum lacks the symbol `on`"),
        ({"maybe": "string"}, "`maybe`, the field may be absent"),
        ({"other": "string"}, "`other`, the documents have no such field"),
        ({"tags": {"type": record("t", tag="string")}}, "`tags.tag`, array cannot"),
        ({"n": "nonsense"}, "not a valid Avro schema"),
    ],
)
def test_refused_before_any_data_is_read(desk, fields, said):
    with pytest.raises(tapgate.TapgateError, match=said):
        desk.convert(desk.folder / "absent.xml", SCHEMA, record(**fields))
    assert not desk.out.exists()


def test_without_a_schema_bytes_need_a_format(desk):
    with pytest.raises(tapgate.TapgateError, match="base16"):
        desk.convert({"b": "4a"}, None, record(b="bytes"))
    assert desk.convert({"b": "4a"}, None, record(b=typed("bytes", format="base16"))) == [{"b": b"J"}]


def test_without_a_schema_each_value_is_judged(desk):
    documents = '{"n": 1}\n{"n": 2147483648}\n{"n": 1.5}\n{"n": null}\n{}\n{"n": true}'
    assert desk.convert(documents, None, record(n="int")) == [{"n": 1}]
    assert desk.places == [(line, "$.n") for line in range(2, 7)]


def test_a_union_takes_the_branch_that_changes_nothing(desk):
    shapes = [record("p", x={"type": "int", "default": 0}), record("q", y="int")]
    document = {"a": 1234567.891, "b": {"y": 1}}
    assert desk.convert(document, None, record(a=["float", "double"], b=shapes)) == [document]
    assert not desk.done.warnings


def test_a_name_wins_over_its_alias(desk):
    assert desk.convert({"a": 1, "b": 2}, None, record(a={"type": "int", "aliases": ["b"]})) == [{"a": 1}]
    assert desk.done.warnings[0].startswith("b: 1 value left out")
