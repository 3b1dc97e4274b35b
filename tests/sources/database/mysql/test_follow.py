"""`--follow` on the binlog."""

from support.databases.mysql import LOGGED, Shop
from support.following import changed_during_snapshot, followed
from support.servers.mariadb import mariadb_server


def test_the_binlog_is_followed_through_a_rotation_a_new_column_and_a_truncation(shop):
    shop.follow()
    readers = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'"

    def is_equal(columns="id, v"):
        return lambda: shop.loaded(columns) == shop.run(f"SELECT {columns} FROM t ORDER BY id")

    with followed(shop.source) as follower:
        reader = max(shop.run(readers))
        for change in ("INSERT INTO t VALUES (4, 'd')", "FLUSH BINARY LOGS; DELETE FROM t WHERE id = 1"):
            shop.run(change)
            follower.until(is_equal())
        assert max(shop.run(readers)) == reader
        for change in (
            "ALTER TABLE t ADD n int DEFAULT 7; ALTER TABLE t ALTER n DROP DEFAULT; INSERT INTO t VALUES (5, 'e', 5)",
            "TRUNCATE t; INSERT INTO t VALUES (6, 'f', 6)",
        ):
            shop.run(change)
            follower.until(is_equal("id, v, n"))
    assert follower.report.error is None


def test_changes_are_committed_while_another_table_is_copied(shop):
    shop.follow()
    shop.run("CREATE TABLE big (id int PRIMARY KEY, v int); INSERT INTO big VALUES (1, 1)")
    shop.configure(t=LOGGED, big=LOGGED)

    commits = changed_during_snapshot(shop.source, lambda: shop.run("INSERT INTO t VALUES (4, 'd')"))

    assert commits.index(["shop-t"]) < commits.index(["shop-big"])
    assert shop.sync() == 0
    shop.assert_equal()
    shop.assert_equal(table="big")


def test_a_restarted_server_is_followed_from_the_last_commit(project):
    with mariadb_server() as server:
        shop = Shop(server, project)
        shop.follow()
        with followed(shop.source) as follower:
            shop.run("INSERT INTO t VALUES (4, 'd')")
            follower.until(lambda: len(shop.loaded()) == 4)
            shop.db.close()
            server.stop()
            server.start()
            with server.connect("shop") as db:
                shop.run("INSERT INTO t VALUES (5, 'e')", on=db)
            follower.until(lambda: len(shop.loaded()) == 5)
    assert (follower.report.error, follower.report.streams["shop-t"].read) == (None, 2)
    assert {warning[:12] for warning in follower.warnings} == {"Trying again"}
