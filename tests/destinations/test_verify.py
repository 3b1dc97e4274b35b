"""Every destination gives its rows back as they were sent, and takes a repair."""

import pytest

from support.destinations.backend import backends_with
from support.verifying import Mirror

ITEM = {"type": "object", "properties": {"sku": {"type": "string"}, "extra": {}}}
FIELDS = {
    "id": {"type": "integer"},
    "amount": {"type": ["number", "null"], "multipleOf": 0.01},
    "ratio": {"type": ["number", "null"]},
    "at": {"type": ["string", "null"], "format": "date-time"},
    "free": {},
    "tags": {"type": ["array", "null"], "items": {"type": "string"}},
    "items": {"type": ["array", "null"], "items": ITEM},
}


def row(id, **changed):
    items = [{"sku": "a", "extra": {"z": 1, "a": 1e2}}, {"sku": "b"}]
    values = {"amount": 0, "ratio": 0.1, "at": "2024-02-29T10:00:00.5+01:00", "free": {"zz": 1.50, "a": [None]}}
    return {"id": id, **values, "tags": None, "items": items} | changed


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
@pytest.mark.parametrize(("keys", "nesting"), [(["id"], "tables"), ([], "native")])
def test_a_repair_writes_only_the_rows_that_differ(dataset, keys, nesting):
    tap = Mirror(dataset, FIELDS, keys, nesting=nesting)
    tap.sync([row(1), row(2), row(3), row(4)])
    now = [row(1), row(3, amount=-0.01), row(4, items=[{"sku": "b"}]), row(5)]
    expected = (1, 1, 2) if keys else (3, 3, 0)
    assert tap.verify(now, repair=True) == expected
    assert tap.verify(now) == (0, 0, 0)

    rows = dataset.rows("select id, amount, _tapgate_sequence > 4 from t where _sdc_deleted_at is null order by id")
    assert rows == [[1, "0", False], [3, "-0.01", True], [4, "0", True], [5, "0", True]]
    if keys:
        items = "select _tapgate_parent_id, count(*) from t__items where _sdc_deleted_at is null group by 1 order by 1"
        assert dataset.rows(items) == [[1, 2], [3, 2], [4, 1], [5, 2]]
