"""What `workers` refuses. tests/end_to_end/test_workers.py runs it."""

import json
import sys
from io import StringIO

import pytest

from support.harness import free_port
from tapgate.assets import load_definitions
from tapgate.cli.worker import become_worker
from tapgate.cli.worker_home import dagster_environment
from tapgate.core.errors import ConfigError, TapgateError
from tapgate.project.project import read_project


def configure(project, url="postgresql://127.0.0.1/warehouse", **workers):
    closed = f"user:s3cret-word@127.0.0.1:{free_port()}"
    settings = {
        "workers": {"broker": f"redis://{closed}", "storage": f"postgresql://{closed}/dagster", **workers},
        "destinations": {"warehouse": {"url": url}},
        "sources": {"shop": {"tap": {"command": "tap-shop"}}},
    }
    project.write("tapgate.yaml", json.dumps(settings, indent=1))
    return read_project(project.file)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"broker": "amqp://127.0.0.1"}, r"tapgate.yaml:3: workers.broker: must start with redis://"),
        ({"storage": "${NO_SUCH}"}, r"tapgate.yaml:4: workers.storage: the variable NO_SUCH is not set"),
        ({"url": "${IN_A_FILE}"}, r"destinations.warehouse.url: workers cannot share a DuckDB file"),
        ({"url": "file://./lake"}, r"destinations.warehouse.url: a relative path is another folder on each worker"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, error):
    project.write(".env", "IN_A_FILE=duckdb:///warehouse.duckdb")
    with pytest.raises(ConfigError, match=error):
        dagster_environment(configure(project, **settings))


def test_definitions_load_without_the_variables(project):
    configure(project, broker="${NO_SUCH}", storage="${NO_SUCH}")
    assert load_definitions(project.path).resolve_job_def("shop_sync").name == "shop_sync"


def test_a_missing_extra_names_the_install_command(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "dagster_celery", None)
    with pytest.raises(ConfigError, match=r'workers: needs the module dagster_celery.*pip install "\.\[celery\]"'):
        dagster_environment(configure(project))


def test_a_storage_of_the_users_own_is_not_silently_replaced(project):
    (project.path / "dagster_home").mkdir()
    project.write("dagster_home/dagster.yaml", "nux: {enabled: false}\nstorage: {sqlite: {base_dir: runs}}\n")
    with pytest.raises(ConfigError, match=r"dagster.yaml:2: storage: is set by `workers`"):
        dagster_environment(configure(project))


@pytest.mark.parametrize("settings", [{}, {"storage": "postgresql://user:s3cret%zz@127.0.0.1/dagster"}])
def test_a_server_that_cannot_be_reached_is_named_without_its_password(project, settings):
    with pytest.raises(TapgateError, match=r"workers.storage: cannot connect") as raised:
        dagster_environment(configure(project, **settings))
    assert "s3cret" not in str(raised.value)


def test_a_commands_own_run_does_without_the_broker(project, monkeypatch):
    monkeypatch.setattr("psycopg2.connect", lambda *_, **__: StringIO())
    assert dagster_environment(configure(project), needs_broker=False)
    with pytest.raises(TapgateError, match=r"workers\.broker: cannot connect"):
        dagster_environment(configure(project))


def test_a_worker_needs_the_setting(project, monkeypatch):
    project.configure()
    monkeypatch.chdir(project.path)
    with pytest.raises(ConfigError, match="has no `workers`"):
        become_worker(1)
