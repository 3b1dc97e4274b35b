"""Incremental streams, read by a user who may only select."""

import json
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import psycopg
import pytest

from support.databases.replica import Replica
from support.destinations.target import SCRIPTED_TARGET, received
from support.harness import wait_until
from support.servers.mariadb import mariadb_server
from support.servers.postgres import PASSWORD, postgres_server
from tapgate.core.errors import SourceError
from tapgate.pipeline.stored import reset_state, set_state
from tapgate.sources.database.sent_rows import MOST_ROWS

only_postgres = pytest.mark.parametrize("build", ["postgres-18"])
only_mariadb = pytest.mark.parametrize("build", ["mariadb"])
one_of_each = pytest.mark.parametrize("build", ["postgres-18", "mariadb"])
MODES = {"merged": ("primary key", {}), "keyless": ("", {}), "appended": ("primary key", {"write": "append"})}


class Database:
    """One with a table `t`, which is the source's only stream."""

    def __init__(self, server, build, folder, connections):
        self.server, self.is_postgres, self._connections = server, build.startswith("postgres"), connections
        self.name = name = f"test_{secrets.token_hex(4)}"
        self.schema = "public" if self.is_postgres else name
        self.run = self.session("postgres" if self.is_postgres else None)
        self.run(f"create database {name}")
        self.run = self.session(name)
        if self.is_postgres:
            self.run(f"create user {name} password '{PASSWORD}'")
            self.run(f"alter default privileges grant select on tables to {name}")
        else:
            self.run(f"create user {name}@'127.0.0.1' identified by '{PASSWORD}'; set sql_mode = 'ALLOW_INVALID_DATES'")
            self.run(f"grant select on {name}.* to {name}@'127.0.0.1'")
        self.replica = Replica(folder, server.url(name, name, PASSWORD))
        self.stream = f"{self.schema}-t"

    def session(self, name):
        url = self.server.url(name)
        connection = psycopg.connect(url, autocommit=True) if self.is_postgres else self.server.connect(name)
        cursor = self._connections.enter_context(connection).cursor()

        def run(script):
            for sql in script.split("; "):
                cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else []

        return run

    def begin(self, script="select 1"):
        run = self.session(self.name)
        run(f"begin; {script}")
        return run

    def fill(self, count, row):
        numbers = f"generate_series(1, {count}) seq" if self.is_postgres else f"seq_1_to_{count}"
        self.run(f"insert into t select {row} from {numbers}")

    def configure(self, key, **settings):
        self.replica.configure(streams={self.stream: {"replication_key": key, **settings}})

    def sync(self, **options):
        """Give the number of rows read."""
        return self.replica.sync(**options).streams[self.stream].read

    @property
    def bookmark(self):
        return self.replica.state()["bookmarks"][self.stream]

    def set_bookmark(self, bookmark):
        set_state(self.replica.destination, "db", json.dumps({"bookmarks": {self.stream: bookmark}}))

    def let_hours_pass(self):
        bookmark = self.bookmark
        for span in bookmark.get("unsettled_keys", []):
            span |= {"waits_until": 1} if "waits_until" in span else {}
        self.set_bookmark(bookmark)

    def as_the_last_release_left_it(self, value, rows):
        kept = {name: self.bookmark[name] for name in ("replication", "replication_key", "version")}
        self.set_bookmark(kept | {"replication_key_value": value, "rows_at_value": rows})

    def loaded(self, column="id"):
        return [value for (value,) in self.replica.live(f"{self.schema}_t", column)]

    def assert_equal(self, column="id"):
        assert self.loaded(column) == sorted(value for (value,) in self.run(f"select {column} from t"))
        assert not self.replica.told.warnings


@pytest.fixture(params=["postgres-13", "postgres-18", "mariadb", "mysql-8.4"])
def build(request):
    return request.param


@pytest.fixture
def db(running, build, tmp_path):
    start = (postgres_server, build) if "postgres" in build else (mariadb_server, build, "--default-time-zone=+05:30")
    with ExitStack() as connections:
        yield Database(running(*start), build, tmp_path, connections)


@pytest.mark.parametrize(("mode", "key"), [("merged", "id"), ("keyless", "at"), ("appended", "at")])
def test_a_row_that_commits_late_arrives_however_long_that_takes(db, mode, key):
    primary_key, settings = MODES[mode]
    db.run(f"create table t (id int {primary_key}, at timestamp(6) default current_timestamp(6))")
    db.configure(key, **settings)
    slow = db.begin("insert into t (id) values (1)")
    for id in range(2, 8):
        db.run(f"insert into t (id) values ({id})")
        assert db.sync() <= 2
    db.let_hours_pass()
    assert db.sync() == db.sync() == 0
    slow("commit")
    db.sync()
    db.assert_equal()
    assert "unsettled_keys" not in db.bookmark
    assert db.sync() == 0


@one_of_each
def test_a_transaction_that_took_its_time_before_a_sync_may_write_after_it(db):
    db.run("create table t (id int primary key, at timestamp(6) default current_timestamp(6))")
    db.run("insert into t values (1, '2020-01-01'), (2, '2020-01-02')")
    db.configure("at")
    db.sync()
    slow = db.begin("select 1" if db.is_postgres else "set @began = now(6)")
    db.run("insert into t (id) values (3)")
    db.sync()
    db.sync()
    slow(f"update t set at = {'now()' if db.is_postgres else '@began'} where id = 2; commit")
    assert db.sync() == 2
    assert db.replica.live(f"{db.schema}_t", 'id, year("at") > 2020') == [(1, False), (2, True), (3, True)]


@one_of_each
def test_an_open_transaction_at_the_first_sync_does_not_have_the_table_read_again(db):
    db.run("create table t (id int primary key, at timestamp(6) null)")
    db.fill(500, "seq, '2020-01-01'")
    db.run("insert into t values (501, '2021-01-01')")
    db.configure("at")
    db.begin()
    db.sync()
    db.run("update t set at = '2022-01-01' where id = 7")
    assert db.sync() == 1


@one_of_each
@pytest.mark.parametrize("late", [1, MOST_ROWS])
def test_a_late_row_arrives_wherever_it_lies_in_a_large_first_sync(db, late):
    db.run("create table t (id int primary key)")
    db.fill(MOST_ROWS + 5, "seq")
    db.run(f"delete from t where id = {late}")
    slow = db.begin(f"insert into t values ({late})")
    db.configure("id")
    db.sync()
    slow("commit")
    assert db.sync() <= (MOST_ROWS + 5 if late == 1 else MOST_ROWS // 2 + 2)
    db.assert_equal()


def test_a_transaction_that_is_prepared_after_a_sync_is_still_waited_for(tmp_path):
    with postgres_server("max_prepared_transactions=1") as server, ExitStack() as connections:
        db = Database(server, "postgres", tmp_path, connections)
        db.run("create table t (id int primary key); insert into t values (2)")
        db.configure("id")
        slow = db.begin("insert into t values (1)")
        for step in ("prepare transaction 'x'", "commit prepared 'x'"):
            db.sync()
            slow(step)
        db.sync()
        db.assert_equal()


def test_a_postgres_replica_waits_for_the_transactions_of_its_primary(tmp_path):
    with postgres_server() as primary, postgres_server() as standby, ExitStack() as connections:
        db = Database(primary, "postgres", tmp_path, connections)
        db.run("create table t (id int primary key)")
        with psycopg.connect(standby.url()) as connection:
            (folder,) = connection.execute("show data_directory").fetchone()
        standby.stop()
        shutil.rmtree(folder)
        backup = [standby.program("pg_basebackup"), "-d", primary.url(), "-D", folder, "-R", "-N", "-c", "fast"]
        subprocess.run(backup, user=standby.user, cwd="/", check=True)
        standby.start()
        db.replica.url = standby.url(db.name, db.name, PASSWORD)
        db.configure("id")

        def sync():
            replayed = "select 1 from pg_stat_replication where replay_lsn >= '{}'"
            [(end,)] = db.run("select pg_current_wal_lsn()")
            wait_until(lambda: db.run(replayed.format(end)), "the replica has caught up")
            return db.sync()

        slow = db.begin()
        db.run("insert into t values (2)")
        sync()
        slow("insert into t values (1)")
        db.run("insert into t values (3)")
        db.let_hours_pass()
        assert (sync(), sync()) == (1, 0)
        db.let_hours_pass()
        slow("commit")
        sync()
        db.assert_equal()
        assert "unsettled_keys" not in db.bookmark


@one_of_each
@pytest.mark.parametrize(
    ("type_", "settings"),
    [
        ("date", {}),
        ("date", {"lookback": "1d"}),
        ("date", {"write": "append"}),
        ("date", {"write": "append", "lookback": "1d"}),
        ("date", {"route": [{"table": "{page}"}]}),
        ("varchar(10)", {}),
    ],
)
def test_rows_without_keys_are_not_doubled(db, type_, settings):
    db.run(f"create table t (page varchar(9), day {type_})")
    db.run("insert into t values ('a', '2025-04-01'), ('a', '2025-05-01'), ('a', null), ('a', '2999-01-01')")
    db.configure("day", **settings)
    db.sync()
    for count, day in enumerate(("'2025-05-01'", "null", "'2025-05-02'"), 5):
        db.run(f"insert into t values ('a', {day})")
        db.sync()
        assert len(db.replica.live("a" if "route" in settings else f"{db.schema}_t")) == count
        assert not db.replica.told.warnings


@only_postgres
def test_rows_without_keys_are_replaced_from_the_bookmark_on_and_all_after_a_state_reset(db):
    db.run("create table t (id int, n int); insert into t values (1, 1), (2, 2), (3, 2)")
    db.configure("n")
    db.sync()
    db.run("delete from t where id < 3")
    db.sync()
    assert db.loaded() == [1, 3]
    reset_state(db.replica.destination, "db")
    db.sync()
    db.assert_equal()


@only_mariadb
def test_rows_that_the_source_deletes_behind_the_bookmark_stay(db):
    db.run("create table t (id int); insert into t values (1), (2), (3)")
    db.configure("id")
    db.sync()
    db.run("delete from t where id = 1; insert into t values (4)")
    db.sync()
    assert db.loaded() == [1, 2, 3, 4]


def test_a_date_that_its_column_cannot_hold_is_neither_lost_nor_doubled(db):
    odd = ("infinity", "-infinity", "0044-03-15 BC") if db.is_postgres else ("0000-00-00", "2020-00-15", "2021-02-30")
    db.run("create table t (id int, day date); insert into t values (0, '2025-01-01')")
    db.run("insert into t values (1, '{}'), (2, '{}'), (3, '{}')".format(*odd))
    db.configure("day")
    db.sync()
    db.run("insert into t values (4, '2025-01-02')")
    db.sync()
    assert db.loaded() == [0, 1, 2, 3, 4]


@only_mariadb
def test_a_masked_value_leaves_no_trace_in_the_bookmark(db):
    db.run("create table t (id int, pin int); insert into t values (1, 1234)")
    db.configure("id", write="append", transforms=[{"field": "pin", "type": "SET_NULL"}])
    db.sync()
    before = db.bookmark
    db.run("update t set pin = 4321")
    db.sync(full_refresh=True)
    assert all(db.bookmark[entry] == before[entry] for entry in ("sent_rows", "rows_at_key"))


@only_postgres
def test_a_singer_target_gets_each_row_without_keys_once(db, tmp_path):
    db.run("create table t (id int, n int); insert into t values (1, 1)")
    db.configure("n")
    project = json.loads((tmp_path / "tapgate.yaml").read_text())
    project["destinations"]["warehouse"]["target"] = {"command": SCRIPTED_TARGET}
    (tmp_path / "tapgate.yaml").write_text(json.dumps(project))
    db.sync()
    db.run("insert into t values (2, 1)")
    db.sync()
    assert [message["record"]["id"] for message in received(tmp_path, "RECORD")] == [1, 2]


@only_postgres
def test_many_appended_rows_from_a_clock_that_is_ahead_are_not_doubled(db):
    db.run("create table t (id int, at timestamp)")
    db.fill(MOST_ROWS + 1, "seq, now() + interval '1 day' + seq * interval '1 ms'")
    db.configure("at", write="append")
    db.sync()
    db.run("insert into t values (0, now() + interval '25 hours')")
    assert (db.sync(), db.replica.told.warnings) == (1, [])


@only_mariadb
def test_a_column_that_comes_or_goes_doubles_no_appended_row(db):
    db.run("create table t (id int, old int); insert into t values (1, 1), (2, 2)")
    db.configure("id", write="append")
    db.sync()
    for id, change in ((3, "add extra int default 5"), (4, "drop old")):
        db.run(f"alter table t {change}; insert into t (id) values ({id})")
        db.sync()
        db.assert_equal()


@only_postgres
def test_more_appended_rows_at_the_bookmark_than_are_remembered(db):
    db.run("create table t (id int, n int)")
    db.fill(MOST_ROWS + 1, "seq, 1")
    db.configure("n", write="append")
    db.sync()
    assert (db.sync(), db.replica.told.warnings) == (0, [])
    db.run("insert into t values (0, 1)")
    db.sync()
    assert db.loaded()[0] == 0
    assert "twice" in db.replica.told.warnings[0]


@only_postgres
@pytest.mark.parametrize("settings", [{}, {"write": "append"}])
def test_a_bookmark_of_the_last_release_goes_on(db, settings):
    db.run("create table t (id int); insert into t values (1), (2), (null)")
    db.configure("id", **settings)
    db.sync()
    db.as_the_last_release_left_it("2", 2)
    db.run("delete from t where id = 1; insert into t values (3)")
    db.sync()
    assert (db.loaded(), db.replica.told.warnings) == ([1, 2, 3, None], [])


@only_postgres
@pytest.mark.parametrize(("day", "change"), [("2025-01-01", "delete from t"), ("2999-01-01", "select 1")])
def test_rows_of_the_last_release_are_not_dropped_unasked(db, day, change):
    db.run(f"create table t (id int, day date); insert into t values (1, '{day}')")
    db.configure("day")
    db.sync()
    db.as_the_last_release_left_it(day, 1)
    db.run(f"{change}; insert into t values (2, current_date)")
    with pytest.raises(SourceError, match=r"(?=.*--full-refresh)(?=.*write: append)"):
        db.sync()
    db.configure("day", write="append")
    db.sync()
    assert set(db.loaded()) == {1, 2}


@pytest.mark.parametrize("build", ["mariadb", "mysql-8.4"])
def test_a_change_at_the_bookmark_is_noticed_in_a_column_of_any_type(db):
    changes = {
        "point": ("point(1, 1)", "point(1, 2)"),
        "json": ("'[1]'", "'[2]'"),
        "float": ("1.0000001", "1.0000002"),
        "bit(9)": ("1", "2"),
        "blob": ("null", "''"),
        "text charset utf16": ("'a'", "'A'"),
        "enum('a', 'b') charset latin1": ("'a'", "'b'"),
    }
    db.run(f"create table t (id int primary key, {', '.join(f'c{n} {type_}' for n, type_ in enumerate(changes))})")
    db.run(f"insert into t values (1, {', '.join(old for old, _ in changes.values())})")
    db.configure("id")
    db.sync()
    for number, (_, new) in enumerate(changes.values()):
        db.run(f"update t set c{number} = {new}")
        assert db.sync() == 1, new
    assert db.sync() == 0
