import pytest

from faults.rig import Rig


@pytest.fixture(scope="session")
def rig():
    with Rig() as started:
        yield started
