import shutil
import subprocess

import pytest

from support.databases.mysql import LOGGED, Shop
from support.harness import free_port, lacking
from support.servers.mariadb import PASSWORD, mariadb_server
from tapgate.core.scopes import parse_range
from tapgate.sources.database.base import DatabaseSettings, TableName
from tapgate.sources.database.mysql import connection as mysql_connection
from tapgate.sources.database.mysql import snapshot
from tapgate.sources.database.mysql.session import connect


def test_discovery_and_whole_tables_from_the_command_line(shop):
    shop.run("CREATE TABLE t (v decimal(6,2), id int, `100% a``b` json, PRIMARY KEY (id, v))")
    shop.run("INSERT INTO t VALUES (1.5, 1, '[1]'), (2, 2, NULL); ANALYZE TABLE t; CREATE VIEW w AS SELECT id FROM t")
    shop.configure()
    shop.folder.run("sync")
    shop.assert_equal()
    shop.assert_equal("id", "w")
    table, view = shop.source.known_catalog().streams.values()
    about = table.metadata()
    assert (about.schema_name, list(about.table_key_properties), about.row_count) == ("shop", ["id", "v"], 2)
    assert (about.is_view, view.metadata().is_view) == (False, True)
    assert table.metadata(("properties", "100% a`b")).sql_datatype == "json"
    shop.run("DELETE FROM t WHERE id = 1")
    shop.sync()
    shop.assert_equal()


def test_a_snapshot_is_of_one_moment_and_comes_in_batches(shop, monkeypatch):
    monkeypatch.setattr(mysql_connection, "_BATCH_ROWS", 2)
    shop.run("CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2), (3)")
    with connect(DatabaseSettings(shop.url), shop) as session:
        session.snapshot([TableName("shop", "t")])
        shop.run("DELETE FROM t")
        [table] = session.tables()
        assert [batch["id"].to_pylist() for batch in session.rows(table, table.columns, None)] == [[1, 2], [3]]


def test_a_snapshot_starts_again_when_a_table_is_rebuilt_under_it(shop, monkeypatch):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'old')")
    begin, scripts = snapshot._begin, iter(["TRUNCATE t; INSERT INTO t VALUES (2, 'new')", "DO 0"])
    monkeypatch.setattr(snapshot, "_begin", lambda connection: begin(connection) or shop.run(next(scripts)))
    shop.configure(t=LOGGED)
    shop.sync()
    assert shop.loaded() == [(2, "new")]


def test_a_new_row_with_a_zero_date_is_not_lost_below_the_bookmark(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v timestamp NULL); INSERT INTO t VALUES (1, '2024-01-01')")
    shop.configure(t={"replication": "incremental", "replication_key": "v"})
    shop.sync()
    shop.run("SET sql_mode = ''; INSERT INTO t VALUES (2, 0)")
    shop.sync()
    shop.assert_equal("id")


def test_a_query_that_dies_half_way_replaces_nothing(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    shop.run("CREATE VIEW w AS SELECT id, (SELECT u.id FROM t u WHERE u.id > 1 AND u.id <= t.id) v FROM t")
    shop.configure(w={})
    shop.sync()
    shop.run("INSERT INTO t VALUES (3)")
    assert "more than 1 row" in shop.failure()
    assert shop.loaded(table="w") == [(1, None), (2, 2)]


@pytest.mark.parametrize(
    ("type_", "low", "edge", "high"),
    [
        ("timestamp(6) NULL", "'2024-01-01'", "'2024-01-02 00:00:00.000001'", "'2024-01-02 00:00:00.000002'"),
        ("decimal(30,0)", 10**25 - 1, 10**25, 10**25 + 1),
        ("varchar(9)", "'a'", r"'b\\''%'", "'c'"),
    ],
)
def test_incremental(shop, type_, low, edge, high):
    shop.run(f"CREATE TABLE t (id int PRIMARY KEY, v {type_}); INSERT INTO t VALUES (1, {low}), (2, {edge})")
    shop.configure(t={"replication": "incremental", "replication_key": "v"})
    shop.sync()
    shop.run(f"INSERT INTO t VALUES (3, {edge}), (4, {high})")
    assert shop.sync() == 3
    assert shop.sync() == 0
    shop.assert_equal("id")


@pytest.mark.parametrize(
    ("type_", "values", "ends"),
    [
        ("float", (1, 1.1, 1.2, 1.3, 2), "1.1..1.3"),
        (
            "timestamp NULL",
            [f"'2024-01-01 0{hour}:30:00'" for hour in range(5, 10)],
            "2024-01-01T01:00Z..2024-01-01T03:00Z",
        ),
        (
            "datetime(6)",
            ["'2023-12-31'", "'2024-01-01'", "'2024-01-02 12:00'", "'2024-01-02 23:59:59.999999'", "'2024-01-03'"],
            "2024-01-01..2024-01-02",
        ),
    ],
)
def test_a_range_is_made_equal_and_the_rest_left(shop, type_, values, ends):
    shop.run(f"CREATE TABLE t (id int PRIMARY KEY, k {type_}, v text)")
    shop.run(*(f"INSERT INTO t VALUES ({id}, {value}, 'old')" for id, value in enumerate(values)))
    shop.configure(t=LOGGED)
    shop.sync()
    before = shop.bookmark()
    shop.run("UPDATE t SET v = 'new'; DELETE FROM t WHERE id = 2")
    shop.sync(streams=["shop-t"], within=parse_range(f"k={ends}"))
    assert shop.loaded() == [(0, "old"), (1, "new"), (3, "new"), (4, "old")]
    assert shop.bookmark() == before


def test_failures_to_get_in_name_the_next_step(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY)")
    shop.run("CREATE USER IF NOT EXISTS reader@'127.0.0.1' IDENTIFIED BY 'pä@ss'")
    shop.run("GRANT SELECT ON shop.* TO reader@'127.0.0.1'")
    good = shop.url
    for url, advice in {
        good.replace(PASSWORD, f"{PASSWORD}-not"): "Check the user and password",
        good.replace(PASSWORD, f"1/{PASSWORD}"): "percent-encode",
        good.replace(str(shop.server.port), str(free_port())): "that the server is running",
        shop.server.url("shop", "reader", "p%C3%A4%40ss"): "GRANT REPLICATION SLAVE, REPLICATION CLIENT",
        f"{good}_not": "Grant the user SELECT",
        f"{good}?sslmode=require": "takes only the parameters ssl-mode",
    }.items():
        shop.url = url
        shop.configure(t=LOGGED)
        assert advice in shop.failure()


def test_tls_and_a_server_that_folds_names_and_filters_its_log(project, build):
    if not shutil.which("openssl"):
        lacking("openssl")
    for name in ("ours", "other"):
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run(["openssl", *request.split()], cwd=project.path, check=True, capture_output=True)
    ours, other = project.path / "ours", project.path / "other"
    options = f"--ssl-cert={ours}.pem", f"--ssl-key={ours}.key", "--binlog-ignore-db=unlogged"
    with mariadb_server(*options, folds_names=True, build=build) as server:
        shop = Shop(server, project)
        shop.run("ALTER USER tapgate@'127.0.0.1' REQUIRE SSL")
        plain = shop.url
        shop.url = f"{plain}?ssl-ca={ours}.pem"
        shop.follow()
        shop.run("TRUNCATE SHOP.T; INSERT INTO T VALUES (4, 'd')")
        shop.sync()
        assert shop.loaded() == [(4, "d")]
        for query, cause in {
            f"ssl-ca={other}.pem": "certificate verify failed",
            f"ssl-ca={ours}.pem&ssl-mode=verify_identity": "mismatch",
            "ssl-mode=disabled": "demands TLS",
        }.items():
            shop.url = f"{plain}?{query}"
            shop.configure(t=LOGGED)
            assert cause in shop.failure()

        shop.run("CREATE DATABASE unlogged; CREATE TABLE unlogged.t (id int PRIMARY KEY)")
        shop.url = server.url("unlogged")
        shop.configure({"streams": {"unlogged-t": LOGGED}})
        assert "leaves out the database unlogged" in shop.failure()
