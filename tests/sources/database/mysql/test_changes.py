"""Changes of values, keys and tables that are easy to copy wrongly."""

import pytest

from support.databases.mysql import LOGGED


def test_a_change_to_one_part_of_a_key_leaves_no_old_row(shop):
    shop.run("CREATE TABLE t (id int, v int, PRIMARY KEY (id, v)); INSERT INTO t VALUES (1, 1), (2, 2)")
    shop.configure(t=LOGGED)
    shop.sync()
    shop.run("UPDATE t SET v = 8 WHERE id = 2")
    shop.sync()
    assert shop.loaded() == [(1, 1), (2, 8)]


def test_a_renamed_column_has_the_values_of_old_rows(shop):
    shop.follow()
    shop.run("ALTER TABLE t RENAME COLUMN v TO w; INSERT INTO t VALUES (4, 'd')")
    shop.sync()
    shop.assert_equal("id, w")


def test_an_explicit_null_does_not_become_the_default(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v int DEFAULT 12)")
    shop.configure(t=LOGGED)
    for id in (1, 2):
        shop.run(f"INSERT INTO t VALUES ({id}, NULL)")
        shop.sync()
    assert shop.loaded() == [(1, None), (2, None)]


def test_a_zero_date_in_a_primary_key_loses_no_row(shop):
    shop.run("SET sql_mode = ''; CREATE TABLE t (id int, since date, PRIMARY KEY (id, since))")
    shop.run("INSERT INTO t VALUES (1, '0000-00-00'), (1, '2031-01-01')")
    shop.configure(t=LOGGED)
    shop.sync()
    kept = shop.folder.rows("select 1 from shop._tapgate_bad_records where contains(record, '0000-00-00')")
    assert len(shop.loaded("id")) + len(kept) == 2


@pytest.mark.parametrize(
    "steps",
    [
        ["DROP v", "sync", "ADD v text"],
        ["RENAME COLUMN v TO w", "update", "RENAME COLUMN w TO v"],
        ["RENAME COLUMN v TO w", "sync", "update", "RENAME COLUMN w TO v"],
    ],
    ids=", ".join,
)
def test_a_column_that_goes_and_comes_back_has_no_old_values(shop, steps):
    shop.follow()
    for step in steps:
        if step == "sync":
            shop.sync()
            assert shop.loaded("v") == [(None,)] * 3
        else:
            shop.run("UPDATE t SET w = 'new' WHERE id = 1" if step == "update" else f"ALTER TABLE t {step}")
    shop.sync()
    shop.assert_equal()
