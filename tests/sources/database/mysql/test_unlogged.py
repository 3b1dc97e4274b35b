"""Changes that the binlog does not show reach the copy, and no more is read than may have changed."""

from pathlib import Path

import pytest

from support.databases.mysql import LOGGED, only_mariadb

READ_ANEW = "read anew"
FAMILY = (
    "CREATE TABLE top (id int unsigned PRIMARY KEY, note text)",
    "CREATE TABLE mid (id int PRIMARY KEY, v int unsigned, FOREIGN KEY (v) REFERENCES top (id) {})",
    "CREATE TABLE t (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES mid (id) ON DELETE CASCADE)",
    "INSERT INTO top VALUES (4000000000, ''), (2, ''); INSERT INTO mid VALUES (10, 4000000000), (20, 2), (21, 2)",
    "INSERT INTO t VALUES (100, 10), (200, 20)",
)


def follow_family(shop, actions, **tables):
    shop.run("; ".join(FAMILY).format(actions))
    shop.configure(**tables or {"mid": LOGGED, "t": LOGGED})
    shop.sync()


@pytest.mark.parametrize(
    ("actions", "change", "read"),
    [
        ("ON DELETE SET NULL", "DELETE FROM top WHERE id > 2", 1),
        ("ON UPDATE CASCADE", "UPDATE top SET id = 7 WHERE id > 2", 1),
        ("ON UPDATE SET NULL", "UPDATE top SET id = 7 WHERE id > 2", 1),
        ("ON DELETE CASCADE", "DELETE FROM top WHERE id > 2", 1),  # of `t`, which is two steps away
        ("ON DELETE CASCADE", "REPLACE INTO top VALUES (4000000000, 'again')", 1),
        ("ON DELETE CASCADE", "DELETE FROM mid WHERE id = 10", 1),
        ("ON DELETE CASCADE ON UPDATE CASCADE", "UPDATE top SET note = 'x'; INSERT INTO top VALUES (3, '')", 0),
    ],
)
def test_what_a_foreign_key_does_is_loaded(shop, actions, change, read):
    follow_family(shop, actions)
    shop.run(change)
    assert shop.sync() == read
    shop.assert_equal(table="mid")
    shop.assert_equal()
    assert shop.sync() == 0


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO mid VALUES (22, 2); DELETE FROM top WHERE id = 2",
        "SET foreign_key_checks = 0; DELETE FROM top WHERE id = 2",
        "DELETE FROM top WHERE id = 2; ALTER TABLE mid DROP FOREIGN KEY mid_ibfk_1",
        "SET binlog_row_image = MINIMAL; DELETE FROM top WHERE id = 2",
        "DELETE FROM top WHERE id = 2; RENAME TABLE top TO summit",
        "DELETE FROM top WHERE id = 2; ALTER TABLE top RENAME COLUMN id TO number",
    ],
)
def test_a_cascade_among_other_changes(shop, change):
    follow_family(shop, "ON DELETE CASCADE")
    shop.run(change)
    shop.sync()
    shop.assert_equal(table="mid")
    shop.assert_equal()


@pytest.mark.parametrize(
    ("columns", "change"),
    [
        ("v int, FOREIGN KEY (v) REFERENCES t (id) ON DELETE CASCADE", "DELETE FROM t WHERE id = 1"),
        ("v int, FOREIGN KEY (v) REFERENCES t (id) ON DELETE SET NULL", "DELETE FROM t WHERE id = 1"),
        ("v char(1), FOREIGN KEY (v) REFERENCES `a``(` (`on`) ON UPDATE CASCADE", "UPDATE `a``(` SET `on` = `on` + 4"),
    ],
)
def test_a_table_that_refers_to_itself_or_by_text(shop, columns, change):
    shop.run("CREATE TABLE `a``(` (`on` char(1) PRIMARY KEY); INSERT INTO `a``(` VALUES (1), (2)")
    shop.run(
        f"CREATE TABLE t (id int PRIMARY KEY, {columns}); INSERT INTO t VALUES (1, NULL), (2, 1), (3, 2), (4, NULL)"
    )
    shop.configure(t=LOGGED)
    shop.sync()
    shop.run(change)
    shop.sync()
    shop.assert_equal()


@only_mariadb
def test_a_parent_in_a_database_that_the_user_may_not_read(shop):
    shop.run("CREATE OR REPLACE DATABASE hidden; CREATE TABLE hidden.top (id int PRIMARY KEY)")
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v int, FOREIGN KEY (v) REFERENCES hidden.top (id) ON DELETE CASCADE)")
    shop.run("INSERT INTO hidden.top VALUES (1), (2); INSERT INTO t VALUES (1, 1), (2, 2)")
    shop.configure(t=LOGGED | {"deletes": "soft"})
    shop.sync()
    shop.run("DELETE FROM hidden.top WHERE id = 1")
    assert shop.sync() == 0
    assert shop.loaded("id, _sdc_deleted_at is null") == [(1, False), (2, True)]
    assert "Grant SELECT" in shop.warnings[-1]


@only_mariadb
def test_a_cascade_does_not_double_an_appended_table(shop):
    follow_family(shop, "ON DELETE CASCADE", mid={"replication": "log_based", "write": "append"})
    shop.run("DELETE FROM top WHERE id = 2")
    assert shop.sync() == 0
    assert "no row shows that" in shop.warnings[-1]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("SET binlog_format = STATEMENT; UPDATE t SET v = 'secret'", "as a statement"),
        (
            "CREATE TABLE u (id int); CREATE TRIGGER g AFTER INSERT ON u FOR EACH ROW DELETE FROM t WHERE id = 1; "
            "SET binlog_format = STATEMENT; INSERT INTO u VALUES (1)",
            "a trigger",
        ),
        ("SET binlog_row_image = MINIMAL; UPDATE t SET v = 'x'", "binlog_row_image=FULL"),
        ("SET GLOBAL binlog_row_metadata = MINIMAL; DELETE FROM t; SET GLOBAL binlog_row_metadata = FULL", "metadata"),
        (
            "CREATE TABLE _t_gho LIKE t; INSERT INTO _t_gho SELECT id, 'new' FROM t WHERE id > 1; "
            "rename /* gh-ost */ table `shop`.`t` to `shop`.`_t_del`, `shop`.`_t_gho` to `shop`.`t`",
            "swapped",
        ),
        ("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v varchar(50)); INSERT INTO t VALUES (7, 'x')", "dropped"),
        ("ALTER TABLE t RENAME COLUMN v TO w; UPDATE t SET w = 'x'; ALTER TABLE t RENAME COLUMN w TO v", "ALTER"),
    ],
)
def test_what_the_log_cannot_tell_has_the_table_read_anew(shop, script, cause):
    shop.follow()
    shop.run(script)
    shop.sync()
    shop.assert_equal()
    (warning,) = shop.warnings
    assert cause in warning and READ_ANEW in warning and "secret" not in warning
    assert shop.sync() == 0


def test_a_renamed_label_and_a_default_that_came_under_another_name(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v enum('a', 'b')); INSERT INTO t VALUES (1, 'a')")
    shop.configure(t=LOGGED)
    shop.sync()
    shop.run("ALTER TABLE t MODIFY v enum('a', 'c'); UPDATE t SET v = 'c'; ALTER TABLE t MODIFY v enum('a', 'b', 'c')")
    shop.sync()
    shop.run(
        "ALTER TABLE t ADD x int DEFAULT 5; ALTER TABLE t RENAME COLUMN x TO n; ALTER TABLE t ALTER n DROP DEFAULT"
    )
    shop.sync()
    shop.assert_equal("id, v, n")


def test_a_new_partition_has_nothing_read_anew_and_one_that_came_and_went_leaves_no_rows(shop):
    shop.follow("PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (5))")
    add = "ALTER TABLE t ADD PARTITION (PARTITION p{0} VALUES LESS THAN ({0})); INSERT INTO t VALUES ({0} - 1, 'x')"
    shop.run(add.format(10))
    assert shop.sync() == 1
    shop.run(add.format(20), "ALTER TABLE t DROP PARTITION p20")
    shop.sync()
    shop.assert_equal()


def test_a_statement_about_another_table_of_the_same_name_changes_nothing(shop):
    shop.follow()
    shop.run("DROP DATABASE IF EXISTS other; CREATE DATABASE other; CREATE TABLE other.t LIKE t; TRUNCATE other.t")
    shop.run("USE other; TRUNCATE t; ALTER TABLE t DROP v; RENAME TABLE t TO u; DROP DATABASE other; USE shop")
    shop.run("SET binlog_format = STATEMENT; CREATE TEMPORARY TABLE t (id int, v int); INSERT INTO t VALUES (1, 1)")
    shop.run("ALTER TABLE t DROP v; TRUNCATE t")
    assert (shop.sync(), shop.warnings) == (0, [])
    shop.run("TRUNCATE t; DROP TABLE t")  # the next run has not seen it made
    shop.sync()
    shop.assert_equal()


def test_a_damaged_byte_of_the_binlog_does_not_block_it(shop):
    shop.follow()
    shop.run("INSERT INTO t VALUES (4, 'to be damaged'); DELETE FROM t WHERE id = 1; FLUSH BINARY LOGS")
    file = Path(shop.run("SELECT @@datadir")[0][0], shop.bookmark()["log_file"])
    with file.open("r+b") as log:
        log.seek(log.read().rindex(b"to be damaged"))
        log.write(b"\xff")
    shop.sync()
    shop.assert_equal()
    assert READ_ANEW in shop.warnings[-1]
    assert shop.sync() == 0


@pytest.mark.parametrize("charset", ["ascii", "sjis", "utf8mb4"])
def test_a_byte_that_is_no_character_does_not_block_the_log(shop, charset):
    shop.follow(f"CHARACTER SET {charset}")
    shop.run(f"SET sql_mode = ''; INSERT INTO t VALUES (4, x'41ff'), (5, 'e'); SET NAMES {charset}")
    with shop.db.cursor() as cursor:
        cursor.execute(b"CREATE TABLE u (b binary(1) DEFAULT _binary'\xff')")
    shop.sync()
    shop.assert_equal("id")
    assert shop.sync() == 0
