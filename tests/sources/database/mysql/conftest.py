import pytest

from support.databases.mysql import Shop
from support.servers.mariadb import mariadb_server


@pytest.fixture(params=["mariadb", "mysql-8.4"])
def build(request):
    return request.param


@pytest.fixture
def shop(running, build, project):
    shop = Shop(running(mariadb_server, build, "--default-time-zone=+05:30"), project)
    with shop.db:
        yield shop
