"""Every release opens and continues what earlier ones stored. Mend the code when this fails, never the kept files."""

import gzip
import json
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from release.shop import kept_folder, parted_source, plans, set_up
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.report import Observer
from tapgate.core.stored import FORMAT_VERSION
from tapgate.project.config.options import parse_run_contract
from tapgate.project.drift_review import review_catalog
from tapgate.project.project import read_project


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def opened(request, project):
    """Gives a source and its destination, in a copy of the warehouse on the day after it was kept."""
    kept = kept_folder(request.param)
    (project.path / "warehouse.duckdb").write_bytes(gzip.decompress((kept / "warehouse.duckdb.gz").read_bytes()))
    (project.path / "contracts").mkdir()
    shutil.copy(kept / "shop.yaml", project.path / "contracts")
    set_up(project, days=3)

    def source_and_destination(name):
        source = read_project(project.file).source(name)
        return source, source.store.open(source.dataset)

    return source_and_destination


def rows(destination, table, columns):
    found = destination.scan(table, columns.split()).to_table().to_pylist()
    return sorted((tuple(row.values()) for row in found), key=str)


def bad_records(destination):
    found = [row for batch in destination.bad_records("shop", BadRecordFilter()) for row in batch.to_pylist()]
    return [(json.loads(row["record"])["id"], row["reason"], row["status"]) for row in found]


def test_everything_is_read_back(opened):
    source, shop = opened("shop")
    assert rows(shop, "orders", "id status total placed_at units units__v_string") == [
        (1, "paid", Decimal("19.90"), datetime(2025, 1, 2, 3, 4, 5, 678_000, UTC), 2, None),
        (2, "paid", None, None, None, "a few"),
    ]
    assert rows(shop, "events", "id day") == [(1, date(2025, 1, 1)), (1, date(2025, 1, 2))]
    assert rows(shop, "carts", "id address lines") == [(1, {"city": "Köln"}, [{"sku": "a"}, {"sku": "b"}])]
    assert rows(shop, "parcels", "id address__city") == [(1, "Köln"), (2, "Oslo")]
    assert rows(shop, "parcels__lines", "_tapgate_parent_id sku") == [(1, "a"), (1, "b"), (2, "c")]
    assert rows(opened("sheets")[1], "prices", "sku price") == [("a", 1.5), ("b", 2.5)]
    assert bad_records(shop) == [(3, "rules", "kept"), (2, "types", "kept"), (4, "rules", "kept")]
    assert json.loads(shop.read_source("shop").state)["bookmarks"]["orders"] == {"sent": 5}
    assert [(tally.read, tally.kept_aside) for tally in shop.last_run("shop", "orders")] == [(2, 2)]
    assert len(shop.notes("shop", "catalog")) == 1
    assert review_catalog(source, shop, source.discover(Observer()), None, accept=False).finding is None


def test_the_sync_goes_on_and_bad_records_replay(opened):
    source, shop = opened("shop")
    report = source.sync(shop, Observer())
    assert not report.error
    assert [report.streams[name].read for name in ("orders", "events", "carts", "parcels")] == [3, 1, 1, 1]
    assert rows(shop, "orders", "id status") == [(1, "shipped"), (2, "paid"), (4, "paid")]
    assert [day.day for _, day in rows(shop, "events", "id day")] == [1, 2, 3]
    assert rows(shop, "carts", "id address lines") == [(1, {"city": "Bonn"}, [{"sku": "z"}])]
    assert rows(shop, "parcels__lines", "_tapgate_parent_id sku") == [(1, "z"), (2, "c")]

    which = BadRecordFilter(streams=["orders"])
    source.replay(shop, Observer(), which, parse_run_contract(["types=evolve"], "--contract"))
    assert rows(shop, "orders", "id status units__v_string") == [
        (1, "shipped", None),
        (2, "shipped", "many"),
        (4, "paid", None),
    ]
    assert bad_records(shop) == [
        (3, "rules", "kept"),
        (2, "types", "replayed"),
        (4, "rules", "superseded"),
        (5, "rules", "kept"),
    ]


def test_the_kept_contract_file_still_binds(opened, project):
    source, shop = opened("shop")
    script = json.loads((project.path / "script.json").read_text())["streams"]
    script["orders"]["properties"]["status"]["enum"].append("lost")
    project.script(script)
    assert source.sync(shop, Observer()).streams["orders"].kept_aside == 1


def test_a_file_that_has_grown_is_read_from_its_bookmark(opened):
    source, sheets = opened("sheets")
    assert not source.sync(sheets, Observer()).error
    assert rows(sheets, "prices", "sku price") == [("a", 1.5), ("b", 2.5), ("c", 3.5)]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_history_goes_on_and_an_unfinished_snapshot_is_finished(warehouse, version):
    warehouse.path.write_bytes(gzip.decompress((kept_folder(version) / "history.duckdb.gz").read_bytes()))
    assert warehouse.load(plans("pro", 3), source="plans", write="history").exit == 0
    versions = "select plan, day(_tapgate_valid_from), day(_tapgate_valid_to) from plans order by 2"
    assert warehouse.rows(versions) == [["free", 1, 2], ["team", 2, 3], ["pro", 3, None]]
    assert len(warehouse.destination.read_source("raw").shadows) == 1
    parted_source(warehouse).sync()
    assert warehouse.rows("select id, n from t order by id") == [[1, 1], [2, 2]]
    assert not warehouse.destination.read_source("raw").shadows
