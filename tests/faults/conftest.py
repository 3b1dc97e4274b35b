import pytest

from faults.launcher import launcher
from support.servers.postgres import postgres_server


@pytest.fixture(scope="session")
def runs():
    with launcher() as started:
        yield started


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server
