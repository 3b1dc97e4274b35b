import dagster as dg
import pytest

from support.sensors import Daemon, slack


@pytest.fixture
def daemon(project, monkeypatch):
    with dg.DagsterInstance.ephemeral() as instance:
        daemon = Daemon(project, instance)
        monkeypatch.setattr("tapgate.assets.sensors.ticks.now", daemon.now)
        yield daemon


@pytest.fixture
def webhook(project, monkeypatch):
    """Its URL is the project's variable HOOK."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with slack() as server:
        project.write(".env", f"HOOK={server.url}")
        yield server
