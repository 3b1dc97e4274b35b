import pytest

from support.harness import ID_AND_AMOUNT, Folder, stream


@pytest.fixture
def shop(tmp_path):
    return Folder(tmp_path, starts_cold=False)


def test_it_reports_and_commits_nothing(shop):
    shop.configure(contract={"rules": "freeze-and-discard"}, checkpoint={"rows": 1})
    shop.script({"orders": stream(1)})
    shop.run("sync", "--dry-run")
    assert not (shop.path / "warehouse.duckdb").exists()

    shop.run("sync")
    stored = (shop.path / "warehouse.duckdb").read_bytes()
    shop.script({"orders": stream(1, -2, 3, properties=ID_AND_AMOUNT | {"note": {"type": "string"}})})
    said = shop.run("sync", "shop/orders", "--dry-run", "--full-refresh").stdout
    assert ["orders", "3", "2", "1", "1"] in [line.split()[:5] for line in said.splitlines()]
    assert "orders: added note text" in said
    assert 'orders {"id":2}: amount: -2 breaks minimum 0' in said

    said = shop.run("sync", "--dry-run", "--full-refresh", "--contract", "freeze-and-raise", exit=3).stderr
    assert "A sync would stop here" in said
    assert (shop.path / "warehouse.duckdb").read_bytes() == stored


def test_it_refuses_a_change_log(shop):
    shop.configure(streams={"orders": {"replication": "log_based"}})
    shop.script({"orders": stream(1)})
    assert "--dry-run refuses orders" in shop.run("sync", "--dry-run", exit=2).stderr


def test_a_validator_may_use_pandas(shop):
    shop.write("checks.py", "import pandas\ndef odd(row): assert pandas.Series(['a']).size == row['amount'] % 2")
    shop.configure(contract={"rules": "freeze-and-discard", "validators": ["checks:odd"]})
    shop.script({"orders": stream(1, 2)})
    assert "checks:odd raised AssertionError" in shop.run("sync", "--dry-run").stdout


def test_a_misspelt_stream_in_the_contract_file_is_named(shop):
    shop.configure()
    shop.script({"orders": stream(1)})
    (shop.path / "contracts").mkdir()
    shop.write("contracts/shop.yaml", "{version: 1, tables: {oders: {schema: {properties: {id: {type: integer}}}}}}")
    said = shop.run("sync", "--dry-run")
    assert "`oders` that the catalog lacks. Did you mean `orders`" in said.stderr
    assert "the contract file has no table for this stream" in said.stdout
