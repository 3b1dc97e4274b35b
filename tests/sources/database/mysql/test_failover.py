"""Bookmarks are GTIDs, and go on at a promoted replica. Where they cannot, the table is read anew or the run stops."""

import json
import time

import pytest

from support.databases.mysql import LOGGED, Shop, only_mariadb, only_mysql
from support.harness import wait_until
from support.servers.mariadb import PASSWORD, mariadb_server
from tapgate.pipeline.stored import set_state

APPENDED = {"replication": "log_based", "write": "append"}  # so that a change that comes twice shows


class Pair:
    """A primary and its replica, both with empty logs. `shop` stays the primary's until `promote`."""

    def __init__(self, primary, replica, folder):
        self.replica, self.is_mysql = replica, primary.is_mysql
        self.reset = "RESET BINARY LOGS AND GTIDS" if self.is_mysql else "RESET MASTER"
        self.standby = Shop(replica, folder)
        self.on_replica = self.standby.run
        self.on_replica("STOP REPLICA; RESET REPLICA ALL")
        self.shop = Shop(primary, folder)
        self.old_db = self.shop.db
        self.shop.run(self.reset)
        self.on_replica(self.reset, "FLUSH BINARY LOGS; FLUSH BINARY LOGS")
        if self.is_mysql:
            source = f"SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {primary.port}, SOURCE_USER = 'root'"
            self.on_replica(f"CHANGE REPLICATION SOURCE TO {source}, SOURCE_AUTO_POSITION = 1, SOURCE_SSL = 1")
        else:
            source = f"MASTER_HOST = '127.0.0.1', MASTER_PORT = {primary.port}, MASTER_USER = 'root'"
            self.on_replica(f"SET GLOBAL gtid_slave_pos = ''; CHANGE MASTER TO {source}, MASTER_USE_GTID = slave_pos")

    def replicate(self):
        """Bring the replica up to date, and then leave it behind."""
        [(gtids,)] = self.shop.run("SELECT @@gtid_executed" if self.is_mysql else "SELECT @@gtid_binlog_pos")
        wait = "WAIT_FOR_EXECUTED_GTID_SET" if self.is_mysql else "MASTER_GTID_WAIT"
        assert self.on_replica(f"START REPLICA; SELECT {wait}('{gtids}', 60)") == [(0,)]
        self.on_replica("STOP REPLICA")

    def promote(self):
        self.on_replica("RESET REPLICA ALL")
        shop, file = self.shop, self.shop.folder.file
        url = self.replica.url("shop", "tapgate", PASSWORD)
        file.write_text(file.read_text().replace(shop.url, url))
        shop.server, shop.url, shop.db = self.replica, url, self.standby.db

    def purge_replica(self):
        def is_purged():  # not before the server is sure of the files' commits
            self.on_replica(f"PURGE BINARY LOGS TO '{self.on_replica('SHOW BINARY LOGS')[-1][0]}'")
            return len(self.on_replica("SHOW BINARY LOGS")) == 1

        self.on_replica("FLUSH BINARY LOGS")
        wait_until(is_purged, "the files are purged")


@pytest.fixture
def pair(running, build, project):
    gtids = ("--gtid-mode=ON", "--enforce-gtid-consistency=ON") if build != "mariadb" else ()
    primary = running(mariadb_server, build, *gtids, "--server-id=11")
    replica = running(mariadb_server, build, *gtids, "--server-id=12", "--log-bin=other", "--log-slave-updates")
    pair = Pair(primary, replica, project)
    with pair.old_db, pair.standby.db:
        yield pair


def next_second():
    second = int(time.time())
    wait_until(lambda: time.time() > second + 1.05, "the next second")


def in_another_series(pair, sql):
    """Run it under a tagged GTID, or in a second domain."""
    if pair.is_mysql:
        pair.shop.run("SET gtid_next = 'AUTOMATIC:batch'", sql, "SET gtid_next = 'AUTOMATIC'")
    else:
        pair.shop.run("SET gtid_domain_id = 7", sql, "SET gtid_domain_id = 0")


def test_streams_at_different_places_go_on_at_the_promoted_replica(pair):
    shop = pair.shop
    shop.run("CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE t LIKE a; INSERT INTO a VALUES (1, 1)")
    shop.configure(a=LOGGED, t=APPENDED)
    shop.sync()
    shop.run("INSERT INTO a VALUES (2, 2)")
    in_another_series(pair, "; ".join(f"INSERT INTO t VALUES ({id}, 0)" for id in range(100, 240)))
    shop.run("ALTER TABLE a DROP PRIMARY KEY, ADD PRIMARY KEY (id, v)")
    shop.failure()  # so `a` stays behind
    shop.warnings.clear()
    shop.run("ALTER TABLE a DROP PRIMARY KEY, ADD PRIMARY KEY (id)")
    in_another_series(pair, "INSERT INTO t VALUES (3, 3)")
    next_second()  # a replica that applies them later keeps their times
    pair.replicate()
    pair.promote()
    shop.run("INSERT INTO t VALUES (4, 4); FLUSH BINARY LOGS; INSERT INTO a VALUES (4, 4)")
    assert (shop.sync(), shop.warnings) == (4, [])
    shop.assert_equal()
    shop.assert_equal(table="a")
    [(gtids,)] = shop.run("SELECT @@gtid_executed" if pair.is_mysql else "SELECT @@gtid_binlog_state")
    assert shop.bookmark()["log_file"].startswith("other")
    if pair.is_mysql:
        ours = shop.bookmark()["gtids"]
        assert shop.run(f"SELECT GTID_SUBSET('{ours}', '{gtids}'), GTID_SUBSET('{gtids}', '{ours}')") == [(1, 1)]
    else:
        assert set(shop.bookmark()["gtids"].split(",")) == set(gtids.split(","))
    assert shop.sync() == 0


def test_a_bookmark_without_gtids_gets_them(pair):
    shop = pair.shop
    shop.follow(**APPENDED)
    released = {name: value for name, value in shop.bookmark().items() if not name.startswith("gtids")}
    set_state(shop.source.store.open("shop"), "shop", json.dumps({"bookmarks": {"shop-t": released}}))
    shop.run("INSERT INTO t VALUES (4, 'd')")
    assert shop.sync() == 1
    shop.run("INSERT INTO t VALUES (5, 'e')")
    pair.replicate()
    pair.promote()
    assert (shop.sync(), shop.warnings) == (1, [])
    shop.assert_equal()


def test_a_replica_that_lacks_loaded_transactions_stops_the_stream(pair):
    shop = pair.shop
    shop.follow()
    pair.replicate()
    shop.run("INSERT INTO t VALUES (4, 'lost')")
    shop.sync()
    pair.promote()
    shop.run("INSERT INTO t VALUES (5, 'e'); INSERT INTO t VALUES (6, 'f')")  # MariaDB's numbers pass ours
    assert "lacks transactions that were loaded" in shop.failure()
    assert shop.loaded()[3:] == [(4, "lost")]
    shop.sync(full_refresh=True)
    shop.assert_equal()


@pytest.mark.parametrize(("change", "read"), [("INSERT INTO u VALUES (9, 'own')", 2), ("UPDATE t SET v = 'own'", 4)])
def test_a_replica_with_a_transaction_of_its_own_among_those_that_were_loaded(pair, change, read):
    shop = pair.shop
    shop.run("CREATE TABLE u (id int PRIMARY KEY, v text)")
    shop.follow()
    shop.configure(t=LOGGED, u=APPENDED)
    shop.source.discover(shop)
    pair.replicate()
    pair.on_replica("SET gtid_domain_id = 5" if not pair.is_mysql else "DO 0", change)
    shop.run("INSERT INTO t VALUES (4, 'd')")
    shop.sync()
    shop.run("INSERT INTO u VALUES (1, 'a')" if read == 2 else "DO 0")
    pair.replicate()
    pair.promote()
    assert shop.sync() == read
    shop.assert_equal()
    shop.assert_equal(table="u")
    assert ["another order" in warning for warning in shop.warnings] == [True] * (read == 4)


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_purged_log_has_the_table_read_anew_only_if_it_was_needed(pair, is_needed):
    shop = pair.shop
    shop.follow()
    shop.run("DELETE FROM t WHERE id = 1" if is_needed else "DO 0")
    pair.replicate()
    pair.purge_replica()
    pair.promote()
    shop.run("INSERT INTO t VALUES (4, 'd')")
    assert shop.sync() == (3 if is_needed else 1)
    shop.assert_equal()
    assert ["binlog_expire_logs_seconds" in warning for warning in shop.warnings] == [True] * is_needed


def test_what_a_replica_did_not_log_has_the_table_read_anew(pair):
    shop = pair.shop
    shop.follow()
    pair.replicate()
    shop.run("DELETE FROM t WHERE id = 1")
    pair.replica.stop()
    pair.replica.start("--log-slave-updates=OFF", "--skip-slave-start")
    pair.standby.db.connect()
    try:
        pair.replicate()
    finally:
        pair.replica.stop()
        pair.replica.start("--skip-slave-start")
        pair.standby.db.connect()
    pair.promote()
    shop.run("USE shop; INSERT INTO t VALUES (4, 'd')")
    shop.sync()
    shop.assert_equal()
    assert "log_slave_updates=ON" in shop.warnings[-1]


@only_mariadb
def test_gtids_that_a_reset_primary_gave_again_are_not_taken_for_loaded(pair):
    shop = pair.shop
    shop.follow()
    next_second()
    shop.run("DROP TABLE t", pair.reset, "CREATE TABLE t (id int PRIMARY KEY, v varchar(50))")
    shop.run("INSERT INTO t VALUES (7, 'x'); INSERT INTO t VALUES (8, 'y')")
    assert "it was reset or restored" in shop.failure()
    pair.replicate()
    pair.promote()
    shop.sync()
    shop.assert_equal()
    assert "as after a restore" in shop.warnings[-1]


@only_mysql
@pytest.mark.parametrize("syncs_meanwhile", [True, False])
def test_gtids_that_were_off_for_a_while(pair, syncs_meanwhile):
    def switch(*modes):
        for mode in modes:
            pair.shop.run(f"SET GLOBAL gtid_mode = {mode}")
            pair.on_replica(f"SET GLOBAL gtid_mode = {mode}")

    shop = pair.shop
    shop.follow()
    pair.replicate()
    switch("ON_PERMISSIVE", "OFF_PERMISSIVE")
    try:
        shop.run("DELETE FROM t WHERE id = 1")
        pair.on_replica("DELETE FROM t WHERE id = 1")  # as replication by offsets would
        if syncs_meanwhile:
            assert (shop.sync(), shop.bookmark()["gtids"]) == (1, None)
    finally:
        switch("ON_PERMISSIVE", "ON")
    shop.run("INSERT INTO t VALUES (4, 'd')")
    if syncs_meanwhile:
        assert shop.sync() == 1
    pair.replicate()
    pair.promote()
    assert shop.sync() == (0 if syncs_meanwhile else 3)
    shop.assert_equal()
