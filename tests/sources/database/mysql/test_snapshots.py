"""Snapshots on several connections, and those that go on after a break."""

import threading

import pytest

from support.databases.mysql import LOGGED, only_mariadb
from support.databases.snapshots import Watcher, break_off, rows_sent, sync_watched
from support.harness import wait_until
from support.servers.mariadb import PASSWORD

ROWS = 4000
SPLIT = {"checkpoint": {"rows": 5000}}


def fill(shop, name="t", key="id int", value="n"):
    names = ", ".join(column.split()[0] for column in key.split(", "))
    digits = "(SELECT 0 d" + "".join(f" UNION SELECT {digit}" for digit in range(1, 20)) + ")"
    numbers = (
        f"(SELECT 1 + a.d + 20 * b.d + 400 * c.d n FROM {digits} a, {digits} b, {digits} c WHERE c.d < 10) numbers"
    )
    shop.run(f"CREATE TABLE {name} ({key}, v int, PRIMARY KEY ({names}))")
    shop.run(f"INSERT INTO {name} SELECT {value}, n FROM {numbers}", f"ANALYZE TABLE {name}")


def connections(shop, user="tapgate"):
    return shop.run(f"SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE USER = '{user}' AND DB = 'shop'")[0][0]


def rows_visited(shop):
    return sum(int(count) for _, count in shop.run("SHOW GLOBAL STATUS LIKE 'Handler_read%next'"))


def test_tables_with_any_key_are_read_on_four_connections_as_of_one_moment(shop):
    keys = {
        "sparse": ("id bigint unsigned", "18446744073709551615 - n * n * n"),
        "texts": ("id varchar(30) CHARACTER SET latin1", "CONCAT(ELT(n % 3 + 1, 'a', 'B', 'é'), '''\\\\%', n)"),
        "bytes": ("id binary(16)", "UNHEX(MD5(n))"),
        "skewed": (
            "day date, id int, kind enum('b','a')",
            "'2020-01-01' + INTERVAL n DIV 3900 DAY, n DIV 2, n % 2 + 1",
        ),
    }
    for name, (key, value) in keys.items():
        fill(shop, name, key, value)
    shop.configure(SPLIT, sparse=LOGGED, texts={}, bytes={}, skewed={})
    watcher = Watcher(lambda: [shop.run(f"DELETE FROM {t} WHERE v % 2 = 0") for t in keys], lambda: connections(shop))

    before = rows_visited(shop)

    assert set(sync_watched(shop.source, watcher).values()) == {ROWS}

    assert rows_visited(shop) - before < 6 * ROWS * len(keys)  # each split is a range of the index
    assert watcher.seen[1] == 4
    for name in keys:
        assert sorted(shop.loaded("v", name)) == [(n,) for n in range(1, ROWS + 1)]


def test_the_connections_share_one_moment_while_a_writer_runs(shop):
    fill(shop)
    shop.configure(SPLIT, t={})
    is_done = threading.Event()

    def write():
        with shop.server.connect() as writer:
            while not is_done.wait(0.002):
                shop.run("UPDATE shop.t SET v = v + 1 WHERE id IN (1, 600, 1100, 1600)", on=writer)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(3):
            shop.sync()
            assert len({v - id for id, v in shop.loaded() if id in (1, 600, 1100, 1600)}) == 1
    finally:
        is_done.set()
        writer.join()


@only_mariadb
@pytest.mark.parametrize(("rights", "limit", "used"), [("USAGE", 0, 1), ("REPLICATION CLIENT", 2, 2)])
def test_few_rights_or_a_limit_only_mean_fewer_connections(shop, rights, limit, used):
    fill(shop)
    user = f"reader{limit}"
    shop.run(
        f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}' WITH MAX_USER_CONNECTIONS {limit}",
        f"GRANT SELECT ON shop.* TO {user}@'127.0.0.1'; GRANT {rights} ON *.* TO {user}@'127.0.0.1'",
    )
    shop.url = shop.server.url("shop", user, PASSWORD)
    shop.configure(SPLIT, t={})
    watcher = Watcher(look=lambda: connections(shop, user))
    sync_watched(shop.source, watcher)
    assert watcher.seen[0] == used
    shop.assert_equal()


@only_mariadb
def test_no_helper_waits_behind_an_alter_that_waits_for_the_snapshot(shop):
    fill(shop)
    shop.configure(SPLIT, t={})
    with shop.server.connect() as other:
        alter = threading.Thread(target=shop.run, args=["ALTER TABLE shop.t ADD w int"], kwargs={"on": other})

        def queue_it():
            alter.start()
            waiting = "SELECT 1 FROM information_schema.PROCESSLIST WHERE STATE LIKE 'Waiting for table metadata%'"
            wait_until(lambda: shop.run(waiting), "the ALTER waits")

        sync_watched(shop.source, Watcher(queue_it))
        alter.join()
    shop.assert_equal()


def test_a_resumed_snapshot_reads_only_the_rest_and_the_parts_that_have_changed(shop):
    fill(shop)
    shop.configure({"checkpoint": {"rows": 1000}}, t={})
    break_off(shop.source, commits=3)
    shop.run("UPDATE t SET v = -v WHERE id = 1500")

    assert rows_sent(shop.source) == 2000

    shop.assert_equal()


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_resumed_log_based_snapshot_replays_the_binlog_if_the_server_still_has_it(shop, is_purged):
    fill(shop)
    shop.configure({"checkpoint": {"rows": 1000}}, t=LOGGED)
    break_off(shop.source, commits=2)
    shop.run(
        "UPDATE t SET v = -v WHERE id IN (5, 3500); DELETE FROM t WHERE id IN (6, 3600)",
        "UPDATE t SET id = 9000 WHERE id = 7; UPDATE t SET id = -1 WHERE id = 3700",
    )
    if is_purged:
        shop.run("FLUSH BINARY LOGS")
        newest = shop.run("SHOW BINARY LOGS")[-1][0]
        wait_until(lambda: len(shop.run(f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")) == 1, "it is purged")

    assert rows_sent(shop.source) == (ROWS - 2 if is_purged else 1999)

    shop.assert_equal()
