"""Runs on machines that share Dagster's storage and the destination, and no `.tapgate/`."""

import json
import shutil

import dagster as dg
import pytest
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.reconstruct import repository_def_from_target_def

from support.harness import Folder, stream
from support.sensors import Daemon
from tapgate.assets import load_definitions
from tapgate.core.report import Observer
from tapgate.project.project import read_project


@pytest.fixture
def remote():
    """An instance whose launcher is not the local one."""
    launcher = {"module": "dagster._core.test_utils", "class": "MockedRunLauncher"}
    with dg.instance_for_test({"run_launcher": launcher}, set_dagster_home=False) as instance:
        yield instance


def another_machine(project, name):
    """With the project's tap and warehouse."""
    folder = Folder(project.path / name, starts_cold=False)
    folder.path.mkdir()
    settings = json.loads(project.file.read_text())
    settings["destinations"]["warehouse"]["url"] = f"duckdb:///{project.path}/warehouse.duckdb"
    folder.write("tapgate.yaml", json.dumps(settings))
    (folder.path / "script.json").symlink_to(project.path / "script.json")
    return folder


def repository(folder, launched_from=None):
    kind = DefinitionsLoadType.RECONSTRUCTION if launched_from else DefinitionsLoadType.INITIALIZATION
    data = launched_from and launched_from.repository_load_data
    with DefinitionsLoadContext.scoped(DefinitionsLoadContext(kind, data)):
        return repository_def_from_target_def(load_definitions(folder.path))


def keys(repository):
    streams = {node.metadata.get("tapgate/stream"): node.key for node in repository.asset_graph.asset_nodes}
    return {stream: key.path[-1] for stream, key in streams.items() if stream}


def test_a_run_builds_the_assets_that_it_was_launched_with(project, instance):
    project.configure()
    worker = another_machine(project, "worker")
    # The older stream keeps the plain name, which a machine that meets both at once would give to the other.
    for streams in ({"Orders": stream(1)}, {"Orders": stream(1), "orders": stream(2)}):
        project.script(streams)
        read_project(project.file).source("shop").discover(Observer())
    launched = repository(project)
    assert keys(launched)["Orders"] == "orders"

    assert keys(repository(worker)) == {}
    assert keys(repository(worker, launched)) == keys(launched)
    shutil.rmtree(worker.path / ".tapgate")
    read_project(worker.file).source("shop").discover(Observer())
    assert keys(repository(worker))["orders"] == "orders"
    rebuilt = repository(worker, launched)
    assert keys(rebuilt) == keys(launched)

    only = [dg.AssetKey(["shop", "orders"])]
    result = rebuilt.get_job("shop_sync").execute_in_process(instance=instance, asset_selection=only)
    (event,) = result.get_asset_materialization_events()
    assert project.amounts(event.materialization.metadata["dagster/table_name"].value) == [1]


def test_a_discovery_on_one_machine_reaches_the_others(project, remote):
    project.configure()
    control = Daemon(project, remote)
    first, second = (Daemon(another_machine(project, name), remote) for name in ("first", "second"))
    project.script({"orders": stream(1)})
    second.discover()
    project.script({"orders": stream(1), "refunds": stream(2)})
    first.discover()

    assert second.run("shop_sync").success  # whose own catalog lacks the new stream
    assert (project.amounts("shop.orders"), project.amounts("shop.refunds")) == ([1], [2])
    assert [call["discover"] for call in second.project.tap_calls()] == [True, False]
    control.tick("shop_drift")
    assert keys(repository(project)) == {"orders": "orders", "refunds": "refunds"}
    assert project.tap_calls() == []

    assert control.schedule().run_requests
    remote.create_run_for_job(control.definitions().resolve_job_def("shop_sync"))
    assert "still going" in control.schedule().skip_message
