"""The check names all that a sync lacks at once, and its SQL is enough."""

import re

import pytest

from support.databases.mysql import LOGGED, only_mariadb
from support.servers.mariadb import PASSWORD
from tapgate.assets.status import source_status
from tapgate.project.check import SourceCheck
from tapgate.sources.database.base import DatabaseSettings
from tapgate.sources.database.mysql.session import connect

ODD = "`o'd``d@x`@`127.0.0.%`"


@pytest.fixture
def odd(shop):
    """Have the shop read by a user without rights, whose name needs quoting."""
    shop.run(f"CREATE USER {ODD} IDENTIFIED BY '{PASSWORD}'")
    shop.url = shop.server.url("shop", "o'd`d%40x", PASSWORD)
    yield
    shop.run(f"DROP USER {ODD}")


def problems(shop, replication="log_based", positions=()):
    with connect(DatabaseSettings(shop.url), shop) as session:
        found = session.check(lambda name: None if name.name == "top" else replication, "shop", positions)
        return {finding.subject: finding for finding in found if finding.status != "ok"}


@pytest.mark.usefixtures("odd")
def test_the_printed_sql_is_all_that_a_sync_needs(shop, request):
    shop.run("CREATE TABLE top (id int PRIMARY KEY); CREATE TABLE `a.b` (id int PRIMARY KEY)")
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES top (id) ON DELETE CASCADE)")
    shop.run("INSERT INTO t VALUES (1, NULL)")
    shop.run(f"GRANT SELECT ON t TO {ODD}; GRANT INSERT ON `a.b` TO {ODD}")
    shop.run("SET GLOBAL binlog_format = MIXED, GLOBAL binlog_row_metadata = MINIMAL")
    shop.run("SET GLOBAL binlog_expire_logs_seconds = 3600")
    mended = "SET GLOBAL binlog_format = ROW, GLOBAL binlog_row_metadata = FULL"
    request.addfinalizer(lambda: shop.run(mended, "RESET PERSIST" if shop.server.is_mysql else "DO 0"))
    assert list(problems(shop, "full_table")) == ["SELECT on 2 tables"]

    found = problems(shop)
    assert {subject: finding.status for subject, finding in found.items()} == {
        "SELECT on 2 tables": "failed",
        "SELECT on the tables that foreign keys refer to": "warning",
        "binlog_format": "failed",
        "binlog_row_metadata": "failed",
        "the right " + ("REPLICATION CLIENT" if shop.server.is_mysql else "BINLOG MONITOR"): "failed",
        "the right REPLICATION SLAVE": "failed",
        "binlog_expire_logs_seconds": "warning",
        **({"GTIDs": "warning"} if shop.server.is_mysql else {}),
    }
    assert problems(shop) == found  # it has changed nothing
    shop.run(*(sql for finding in found.values() for sql in finding.sql))
    assert list(problems(shop)) == ["GTIDs"] * shop.server.is_mysql
    shop.configure(t=LOGGED, **{"a.b": LOGGED})
    shop.sync()
    shop.run("INSERT INTO t VALUES (2, NULL)")
    assert (shop.sync(), shop.warnings) == (1, [])
    shop.assert_equal()


@only_mariadb
@pytest.mark.usefixtures("odd")
def test_a_user_without_the_database_is_given_a_grant_of_that_one_alone(shop):
    shop.run("CREATE OR REPLACE DATABASE a_b; CREATE OR REPLACE DATABASE axb; CREATE TABLE a_b.t (id int)")
    shop.url = shop.url.replace("/shop", "/a_b")
    shop.configure()
    shop.run(re.search("GRANT SELECT ON .*;", shop.failure())[0])
    assert problems(shop, "full_table") == {}
    shop.url = shop.url.replace("/a_b", "/axb")
    shop.configure()
    assert "Access denied" in shop.failure()


@only_mariadb
def test_what_no_sql_mends_is_named_too(shop):
    shop.follow()
    shop.run("CREATE TABLE u (id int); CREATE VIEW broken AS SELECT id FROM u; DROP TABLE u")
    shop.run("CREATE TABLE versioned (id int PRIMARY KEY) WITH SYSTEM VERSIONING")
    found = problems(shop, positions=[shop.bookmark() | {"log_pos": 2**31}])
    assert "system-versioned" in found["reading shop.versioned"].message
    assert "invalid table" in found["reading shop.broken"].message
    assert "--full-refresh" in found["the bookmarks"].message


@only_mariadb
@pytest.mark.usefixtures("odd")
def test_a_user_without_any_right_gets_all_the_sql_at_once(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY)")
    shop.configure({"replication": "log_based"})
    shop.run(*(sql for finding in SourceCheck(shop.source).source() for sql in finding.sql))
    assert {finding.status for finding in SourceCheck(shop.source).source()} == {"ok"}


@only_mariadb
def test_the_lag_spans_binlog_files(shop):
    shop.follow()
    for first in (10, 5000):
        shop.run(f"INSERT INTO t SELECT seq, md5(seq) FROM seq_{first}_to_{first + 999}; FLUSH BINARY LOGS")
    assert 70_000 < source_status(shop.source, None).streams[0].lag_bytes < 100_000
