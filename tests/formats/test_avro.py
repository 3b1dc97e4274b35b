import io
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapgate.formats.avro.container import read_avro, write_avro
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_fields
from tapgate.schema.avro.to_avro import avro_name, avro_schema, original_name


def struct(**types):
    return t.Struct(tuple(t.Field(name, type_, name) for name, type_ in types.items()))


@given(st.lists(st.sampled_from(["_", "U", "0041", "é", "😀", "a", "-", "_U00E9_"]), min_size=1).map("".join))
def test_a_name_is_valid_and_gives_back_the_original(name):
    assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", avro_name(name))
    assert original_name(avro_name(name)) == name


def test_values_come_back_from_a_slice_under_a_wider_schema():
    inner = struct(é=t.Numeric(38, 10), at=t.Timestamp(), day=t.Date(), clock=t.Time())
    row = struct(a=struct(b=inner), a__b=t.List(inner), free=t.Json())
    value = {
        "é": Decimal("-9999999999999999999999999999.9999999999"),
        "at": datetime(9999, 12, 31, 23, 59, 59, 999999, UTC),
        "day": date(1, 1, 1),
        "clock": time(23, 59, 59, 999999),
    }
    rows = [{"a": None, "a__b": [], "free": None}, {"a": {"b": value}, "a__b": [None, value], "free": "1.10"}]
    schema, file = pa.schema(arrow_fields(row)), io.BytesIO()
    write_avro(file, avro_schema(row, "long"), [pa.RecordBatch.from_pylist(rows * 2, schema).slice(1)])
    file.seek(0)
    assert next(fastavro.reader(file))["a"]["b"]["at"] == value["at"]
    file.seek(0)
    (found,) = read_avro(file, schema.append(pa.field("new", pa.int64())))
    assert found.to_pylist() == [row | {"new": None} for row in (rows * 2)[1:]]


def test_a_required_field_takes_no_null():
    row = struct(items=t.List(struct(sku=t.Text(), note=t.Text())))
    schema = avro_schema(row, "orders", [("items", "sku")])
    assert fastavro.validate({"items": [{"sku": "a"}]}, schema)
    with pytest.raises(fastavro.validation.ValidationError):
        fastavro.validate({"items": [{"note": "a"}]}, schema)
