"""Tapgate inside someone's own Dagster project."""

import importlib
import textwrap
from importlib.metadata import entry_points

import dagster as dg
import pandas as pd
import pytest

from support.harness import stream
from tapgate.assets import contract_check, load_definitions
from tapgate.core.errors import ConfigError
from tapgate.core.report import Observer
from tapgate.project.project import read_project
from tapgate.resources import DuckDBIOManager


@pytest.fixture
def discovered(project):
    project.configure(contract="freeze-and-discard")
    project.script({"orders": stream(5, "x"), "refunds": stream(1)})
    read_project(project.file).source("shop").discover(Observer())
    return project


def keys_of(events):
    return [event.asset_key.to_user_string() for event in events]


def test_a_translation_changes_specs_and_everything_follows_its_keys(discovered):
    def translation(spec):
        spec = spec.replace_attributes(
            key=["raw", spec.key.path[-1]], owners=["team:data"], metadata={"was": spec.metadata["tapgate/source"]}
        )
        return spec.merge_attributes(deps=[["raw", "refunds"], "theirs"]) if spec.key.path[-1] == "orders" else spec

    @dg.asset
    def theirs() -> None:
        pass

    @dg.asset(ins={"orders": dg.AssetIn(["raw", "orders"])})
    def total(orders: pd.DataFrame) -> int:
        return int(orders["amount"].sum())

    ours = load_definitions(discovered.path, translation=translation)
    definitions = dg.Definitions.merge(ours, dg.Definitions([theirs, total]))
    dg.Definitions.validate_loadable(definitions)
    orders = definitions.resolve_asset_graph().get(dg.AssetKey(["raw", "orders"]))
    assert (orders.owners, orders.metadata["was"], orders.kinds) == (["team:data"], "shop", {"singer", "duckdb"})
    assert {key.to_user_string() for key in orders.parent_keys} == {"raw/_catalog", "raw/refunds", "theirs"}

    everything = definitions.resolve_implicit_global_asset_job_def()
    result = everything.execute_in_process()
    assert result.output_for_node("total") == 5
    assert {"raw/_catalog", "raw/orders", "raw/refunds"} < set(keys_of(result.get_asset_materialization_events()))
    assert {key.split("/")[0] for key in keys_of(result.get_asset_check_evaluations())} == {"raw"}
    assert discovered.amounts("shop.orders") == [5]
    alone = everything.execute_in_process(asset_selection=[orders.key])
    assert keys_of(alone.get_asset_materialization_events()) == ["raw/orders"]


@pytest.mark.parametrize(
    ("translation", "said"),
    [
        (lambda spec: None, "returned NoneType"),
        (lambda spec: spec.replace_attributes(key="one"), "gave one to the catalog and to stream 'orders'"),
        (lambda spec: spec.replace_attributes(partitions_def=dg.StaticPartitionsDefinition(["a"])), "no partitions"),
        (lambda spec: spec.with_io_manager_key("other"), "Set `destination`"),
        (lambda spec: spec.merge_attributes(deps=[["shop", "orders"]]), "form a circle"),
    ],
)
def test_a_translation_that_cannot_work_is_refused(discovered, translation, said):
    with pytest.raises(ConfigError, match=said):
        load_definitions(discovered.path, translation=translation)


def test_the_component_loads_from_defs_yaml(discovered, monkeypatch):
    folder = discovered.path / "their_project" / "defs" / "ingest"
    folder.mkdir(parents=True)
    text = """
        type: tapgate.assets.TapgateComponent
        attributes:
          path: ../../../tapgate.yaml
          translation:
            key_prefix: raw
            group_name: "from_{{ spec.metadata['tapgate/source'] }}"
    """
    (folder / "defs.yaml").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(discovered.path)
    (folder.parent / "__init__.py").touch()
    tree = dg.ComponentTree.from_module(importlib.import_module("their_project.defs"), discovered.path)
    definitions = tree.build_defs()
    assert {spec.group_name for spec in definitions.resolve_all_asset_specs()} == {"from_shop"}
    result = definitions.resolve_job_def("shop_sync").execute_in_process()
    assert sorted(keys_of(result.get_asset_materialization_events())) == ["raw/shop/orders", "raw/shop/refunds"]
    assert discovered.amounts("shop.orders") == [5]
    assert "tapgate.assets" in {each.value for each in entry_points(group="dagster_dg_cli.registry_modules")}


@pytest.fixture
def load_frame(project, instance):
    """Runs an asset of those rows, its check and an asset downstream. Gives the result and the check's evaluation."""

    def run(rows, contract, **more):
        @dg.asset(key_prefix="crm", metadata={"tapgate": {"keys": ["id"], "contract": contract, **more}})
        def leads() -> pd.DataFrame:
            return pd.DataFrame(rows)

        @dg.asset(deps=[leads])
        def after() -> None:
            pass

        result = dg.materialize(
            [leads, contract_check(leads), after],
            resources={"io_manager": DuckDBIOManager(f"duckdb:///{project.path / 'warehouse.duckdb'}")},
            instance=instance,
            raise_on_error=False,
        )
        [latest] = instance.event_log_storage.get_asset_check_execution_history(
            dg.AssetCheckKey(leads.key, "contract"), limit=1
        )
        return keys_of(result.get_asset_materialization_events()), latest.evaluation

    return run


def test_an_own_asset_gets_the_contract_check(project, load_frame):
    good, wider = {"id": [1], "amount": [5]}, {"id": [1, 2], "amount": [6, 7], "surprise": [None, "x"]}
    assert load_frame(good, "freeze-and-discard")[1].passed

    made, check = load_frame(wider, "freeze-and-discard")
    assert (made, check.passed, check.severity.value) == (["crm/leads", "after"], False, "WARN")
    assert "| `surprise` | columns | 1 | freeze-and-discard |" in check.metadata["report"].value
    assert project.amounts("crm.leads") == [6]
    assert load_frame(good, "freeze-and-discard")[1].passed

    made, check = load_frame(wider, "freeze-and-raise")
    assert (made, check.passed, check.severity.value) == ([], False, "ERROR")
    assert "surprise" in check.description
    assert project.amounts("crm.leads") == [5]


def test_an_own_asset_that_merges_stays_failed_until_its_row_is_mended(project, load_frame):
    contract = {"columns": "freeze-and-discard", "max_bad": 0}
    load_frame({"id": [1]}, contract, write="merge")
    load_frame({"id": [2], "surprise": ["x"]}, contract, write="merge")
    made, check = load_frame({"id": [3]}, contract, write="merge")
    assert (made, check.passed, check.severity.value) == ([], False, "ERROR")
    assert "surprise" in check.description and "dismiss asset:crm/leads --to URL --dataset crm" in check.description
    assert project.rows("select id from crm.leads order by id") == [(1,), (3,)]
    assert load_frame({"id": [2]}, contract, write="merge")[1].passed


def test_the_check_refuses_an_asset_of_another_io_manager():
    @dg.asset
    def pickled() -> int:
        return 1

    with pytest.raises(dg.Failure, match="`io_manager` is not Tapgate's"):
        dg.materialize([pickled, contract_check(pickled)])
