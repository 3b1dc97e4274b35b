from support.databases.mysql import LOGGED


def test_tables_come_and_go_under_a_source_wide_log(shop):
    shop.run("CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (1, 1)")
    shop.configure(LOGGED)
    shop.sync()
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1); DROP TABLE a")
    assert "shop.a is gone, as it was dropped" in shop.failure()
    shop.run("INSERT INTO t VALUES (2, 2)")
    assert shop.sync() == 1
    shop.assert_equal()


def test_check_prints_the_grant_of_a_database_that_the_user_cannot_enter(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY); REVOKE SELECT ON shop.* FROM tapgate@'127.0.0.1'")
    shop.configure(LOGGED)
    said = shop.folder.run("check", exit=1).stdout
    shop.run(said.partition("on the source shop:\n")[2].strip())
    shop.folder.run("check")
    shop.sync()
    assert '"lag_bytes": 0' in shop.folder.run("status", "--format", "json").stdout
