"""Whatever Arrow reads of a column, it reads as the scalar readers do."""

import json
from itertools import product

import pyarrow as pa
import pytest

from support.streams import AWKWARD
from tapgate.contracts.casts import cast_column, spelling_of
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_type
from tapgate.schema.scalars import MISFIT, reader_for
from tapgate.schema.values import parse_json

DAYS = ["0000-12-31", "0001-01-01", "2023-02-29", "2024-02-29", "9999-12-31"]
CLOCKS = ["", "T12", " 12:30", "T23:59:60", "T24:00:00", "T23:59:59", "T00:00:00.", "T00:00:00.5", "T00:00:00.1234567"]
ZONES = ["", "Z", "+05", "-0530", "+05:30", "+24:00", "-05:60", "+5"]
TOKENS = [*AWKWARD, *(json.dumps("".join(parts)) for parts in product(DAYS, CLOCKS, ZONES))]
TYPES = [t.Integer(), t.Double(), t.Numeric(10, 2), t.Boolean(), t.Text(), t.Date(), t.Time(), t.Timestamp()]


@pytest.mark.parametrize("cast", [True, False])
@pytest.mark.parametrize("type_", TYPES, ids=t.describe)
def test_a_value_is_left_in_doubt_or_read_alike(type_, cast):
    read, proved = reader_for(type_, cast), 0
    for token in TOKENS if isinstance(type_, t.Date | t.Timestamp) else AWKWARD:
        column = pa.array([token], pa.json_())  # alone, so that the casts of a whole column take it
        result = cast_column(column, spelling_of(column), type_, cast)
        if not result.null_count:
            expected = read(parse_json(token))
            assert expected is not MISFIT, token
            assert result.equals(pa.array([expected], arrow_type(type_))), token
            proved += 1
    assert proved
