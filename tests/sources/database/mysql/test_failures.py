"""A stream fails alone. A log-based one keeps its place, and loses and doubles nothing once it is mended."""

from support.databases.mysql import LOGGED, only_mariadb

APPENDED = {"replication": "log_based", "write": "append"}  # so that a change that comes twice shows


def create(shop, *tables):
    for table in tables:
        shop.run(f"CREATE TABLE {table} (id int PRIMARY KEY, v int); INSERT INTO {table} VALUES (1, 1)")


def test_a_table_that_is_gone_fails_alone(shop):
    create(shop, "a", "t")
    shop.configure(a=LOGGED, t=LOGGED)
    shop.sync()
    before = shop.bookmark("a")
    shop.run("INSERT INTO a VALUES (2, 2); INSERT INTO t VALUES (2, 2); DROP TABLE a; INSERT INTO t VALUES (3, 3)")
    assert "shop.a is gone" in shop.failure()
    shop.assert_equal()
    assert (shop.loaded(table="a"), shop.bookmark("a")) == ([(1, 1)], before)


@only_mariadb
def test_a_mended_stream_catches_up_and_the_others_get_nothing_twice(shop):
    create(shop, "a", "t")
    shop.configure(a=LOGGED, t=APPENDED)
    shop.sync()
    shop.run("INSERT INTO a VALUES (2, 2); INSERT INTO t VALUES (2, 2)")
    shop.run("ALTER TABLE a DROP PRIMARY KEY, ADD PRIMARY KEY (id, v)")
    assert "The other streams are loaded" in shop.failure()
    shop.assert_equal()
    shop.run("ALTER TABLE a DROP PRIMARY KEY, ADD PRIMARY KEY (id)")
    shop.run("INSERT INTO a VALUES (3, 3); INSERT INTO t VALUES (3, 3)")
    shop.sync()
    shop.assert_equal()
    shop.assert_equal(table="a")


def test_a_failing_query_leaves_the_snapshot_to_the_other_tables(shop):
    create(shop, "t")
    shop.run("CREATE VIEW a AS SELECT id, (SELECT v FROM t) AS v FROM t")
    shop.configure()
    shop.sync()
    shop.run("INSERT INTO t VALUES (2, 2)")
    assert "more than 1 row" in shop.failure()
    shop.assert_equal()
    assert shop.loaded(table="a") == [(1, 1)]
