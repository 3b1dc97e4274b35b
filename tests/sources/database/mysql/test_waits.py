"""A slow server is waited for, whatever its own timeouts. One that is away or silent ends the run."""

import os
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from support.databases.mysql import LOGGED, only_mariadb
from support.harness import free_port
from support.servers.mariadb import PASSWORD
from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError
from tapgate.sources.database.base import DatabaseSettings
from tapgate.sources.database.mysql.session import connect

OURS = "SELECT ID FROM information_schema.PROCESSLIST WHERE USER = 'tapgate' AND STATE LIKE 'Waiting%'"


def sync_behind_a_lock(shop, once_told):
    """Sync `a` and `t`, and call back when the run says that it waits for the lock on `t`."""
    shop.run("CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE t LIKE a; INSERT INTO t VALUES (1, 1)")
    shop.database = {"timeout_seconds": 2}
    shop.configure(a={}, t={})
    shop.source.discover(shop)

    def warning(message):
        shop.warnings.append(message)
        if "metadata lock" in message:
            once_told()

    shop.warning = warning
    shop.run("LOCK TABLES t WRITE")
    shop.sync()


def test_a_wait_for_a_lock_is_told_and_outlasts_the_servers_timeout(shop, request):
    shop.run("SET GLOBAL lock_wait_timeout = 1")
    request.addfinalizer(lambda: shop.run("SET GLOBAL lock_wait_timeout = DEFAULT"))
    sync_behind_a_lock(shop, lambda: shop.run("UNLOCK TABLES"))
    assert "waiting for table metadata lock" in shop.warnings[0]
    shop.assert_equal()


def test_a_slow_query_is_no_silence_and_outlasts_the_servers_timeouts(shop, request):
    shop.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    shop.run("CREATE VIEW slow AS SELECT id, SLEEP(3) AS v FROM t")
    shop.database = {"timeout_seconds": 2}
    shop.configure(slow={}, t=LOGGED)
    limits = ["wait_timeout", "net_write_timeout", "net_read_timeout"]
    if shop.server.is_mysql:
        limits += ["max_execution_time"]
    else:
        limits += ["max_statement_time", "idle_transaction_timeout", "idle_readonly_transaction_timeout"]
    request.addfinalizer(lambda: shop.run(*(f"SET GLOBAL {name} = DEFAULT" for name in limits)))
    shop.run(*(f"SET GLOBAL {name} = 1" for name in limits))
    shop.sync()
    assert (shop.loaded(table="slow"), shop.warnings) == ([(1, 0)], [])


def test_a_killed_connection_fails_the_source_as_unavailable(shop):
    with pytest.raises(SourceUnavailableError):
        sync_behind_a_lock(shop, lambda: shop.run(f"KILL {shop.run(OURS)[0][0]}"))


@only_mariadb
def test_a_server_that_freezes_ends_the_run(shop):
    try:
        with pytest.raises(SourceUnavailableError, match="does not answer another connection either"):
            sync_behind_a_lock(shop, lambda: os.kill(shop.server.pid, signal.SIGSTOP))
    finally:
        os.kill(shop.server.pid, signal.SIGCONT)


@only_mariadb
def test_closing_does_not_wait_for_a_frozen_server(shop):
    with connect(DatabaseSettings(shop.url, timeout_seconds=3600), shop) as session, ThreadPoolExecutor() as pool:
        os.kill(shop.server.pid, signal.SIGSTOP)
        try:
            query = pool.submit(session.tables)
            session.interrupt()
            assert isinstance(query.exception(timeout=60), SourceUnavailableError)
        finally:
            os.kill(shop.server.pid, signal.SIGCONT)


@contextmanager
def relay(port, swallowed):
    """Give a port that passes all on, until the server sends those bytes: then that connection stays open and mute."""

    def serve(client):
        with client, socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(2**16)):
                    return
                if sender is server and swallowed in data:
                    client.recv(1)
                    return
                (server if sender is client else client).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@only_mariadb
def test_a_binlog_that_stops_arriving_ends_the_run_and_nothing_is_lost(shop):
    shop.follow()
    shop.run("INSERT INTO t VALUES (4, 'swallowed')")
    direct, shop.database = shop.url, {"timeout_seconds": 2}
    with relay(shop.server.port, b"swallowed") as port:
        shop.url = direct.replace(str(shop.server.port), str(port))
        shop.configure(t=LOGGED)
        with pytest.raises(SourceUnavailableError, match="nothing arrives on this one"):
            shop.sync()
    shop.url = direct
    shop.configure(t=LOGGED)
    assert shop.sync() == 1


@only_mariadb
def test_only_a_server_that_is_away_is_worth_another_try(shop):
    good = shop.url
    for url, is_worth_it in {
        good.replace(str(shop.server.port), str(free_port())): True,
        good.replace(PASSWORD, "wrong"): False,
    }.items():
        shop.url = url
        shop.configure()
        with pytest.raises(SourceError) as caught:
            shop.sync()
        assert isinstance(caught.value, SourceUnavailableError) is is_worth_it


@only_mariadb
@pytest.mark.parametrize("name", ["publication", "slot"])
def test_the_settings_for_postgres_are_refused(shop, name):
    shop.database = {name: "ours"}
    shop.configure()
    with pytest.raises(ConfigError, match=f"`database.{name}` is only for Postgres"):
        shop.sync()
