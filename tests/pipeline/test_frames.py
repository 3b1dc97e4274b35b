"""An asset's Arrow table loads whatever its layout."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from support.warehouse import Warnings
from tapgate.pipeline.frames import load_arrow

AB = ["a", None, "b"]
SMALL_DICTIONARY = pa.dictionary(pa.int8(), pa.string())
LAYOUTS = {
    "string_view": (pa.array(AB, pa.string_view()), AB),
    "as Polars nests": (
        pa.array([[{"k": "a"}], None], pa.large_list(pa.struct({"k": pa.string_view()}))),
        [[{"k": "a"}], None],
    ),
    "binary_view": (pa.array([b"a", None], pa.binary_view()), ["YQ==", None]),
    "run-end encoded": (pc.run_end_encode(pa.array(AB)), ['"a"', None, '"b"']),
    "a null in a dictionary": (pa.chunked_array([pa.array(AB).dictionary_encode(null_encoding="encode")] * 2), AB * 2),
    "dictionaries too many for one": (
        pa.chunked_array(pa.array([f"{k}{n}" for n in range(100)]).cast(SMALL_DICTIONARY) for k in "ab"),
        [f"{k}{n}" for k in "ab" for n in range(100)],
    ),
    "invalid JSON in a struct": (
        pa.StructArray.from_arrays([pa.array(["{bad", '"a"b"'], pa.json_(pa.large_string()))], ["k"]),
        [{"k": '"{bad"'}, {"k": r'"\"a\"b\""'}],
    ),
    "a time past midnight": (pa.array([86400, 1], pa.int32()).view(pa.time32("s")), [None, "00:00:01"]),
}


def load(warehouse, column):
    return load_arrow(pa.table({"v": column}), warehouse.destination, "raw", "t", warehouse.settings(), Warnings())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_loads(warehouse, layout):
    column, stored = LAYOUTS[layout]
    assert load(warehouse, column).error is None
    assert warehouse.column("select v from t order by _tapgate_sequence") == stored


def test_text_that_is_not_utf8_is_refused(warehouse):
    assert "The data for t cannot be loaded" in str(load(warehouse, pa.array([b"\xff"]).view(pa.string())).error)
