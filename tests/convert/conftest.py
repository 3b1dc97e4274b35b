import pytest

from support.documents import Desk


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)
