import dagster as dg
import pytest

from tapgate.assets import load_definitions
from tapgate.core.report import Observer
from tapgate.project.project import read_project


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def materialize(project, instance):
    """Discovers, then runs a selection of the project's assets and of any others given."""

    def run(selection=None, *assets, **config):
        source = read_project(project.file).source("shop")
        if source.known_catalog() is None:
            source.discover(Observer())
        job = dg.define_asset_job(
            "test", selection or dg.AssetSelection.all() - dg.AssetSelection.assets("shop/_catalog")
        )
        definitions = dg.Definitions.merge(load_definitions(project.path), dg.Definitions(assets, jobs=[job]))
        return definitions.resolve_job_def("test").execute_in_process(
            run_config={"ops": {"shop_streams": {"config": config}}} if config else None,
            instance=instance,
            raise_on_error=False,
        )

    return run
