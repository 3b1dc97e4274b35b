"""Commits to a DuckDB file. tests/destinations has what holds for every destination."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import duckdb
import pytest

from support.warehouse import Warehouse, Warnings, messages
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.destinations.duckdb import file as duckdb_file
from tapgate.destinations.duckdb.session import DuckDBSession
from tapgate.pipeline import stored

SCHEMA = 'SCHEMA t ["id"] {"id":{"type":"integer"}}'
FIRST = f'{SCHEMA}\nRECORD t {{"id":1}}\nSTATE 1'
SECOND = f'{SCHEMA}\nRECORD t {{"id":1,"new":1}}\nRECORD t {{}}\nRECORD u {{"id":1}}\nSTATE 2'
LOAD = [str(Path(sys.executable).with_name("tapgate")), "load", "--to", "duckdb:///w.duckdb", "--dataset", "raw"]


def everything(warehouse):
    names = warehouse.column("select table_name from duckdb_tables() order by all")
    return {name: warehouse.rows(f"from {name}") for name in names}


def test_a_failure_at_any_statement_stores_nothing(warehouse):
    warehouse.load(FIRST)
    before, run = everything(warehouse), DuckDBSession.query
    for failing in range(100):
        statements = []

        def run_or_fail(session, sql, failing=failing, statements=statements):
            if sql == "BEGIN":
                statements.clear()  # it is tried again without the memory limit
            statements.append(sql)
            if "BEGIN" in statements and len(statements) - statements.index("BEGIN") == failing + 1:
                raise duckdb.IOException("No space left on device")
            return run(session, sql)

        with mock.patch.object(DuckDBSession, "query", run_or_fail):
            outcome = warehouse.load(SECOND)
        if outcome.exit == 0:
            break
        assert (outcome.exit, outcome.states, everything(warehouse)) == (1, [], before), statements[-1]
        assert "No space left" in outcome.said
    assert failing > 15
    assert warehouse.rows("select id, new from t") == [[1, 1]]


def test_rows_that_do_not_arrive_refuse_the_load(warehouse):
    warehouse.load(FIRST)
    with mock.patch.object(DuckDBSession, "insertion", return_value="SELECT 1"):
        outcome = warehouse.load(SECOND)
    assert (outcome.exit, outcome.states, warehouse.column("select id from t")) == (1, [], [1])


def test_a_killed_run_needs_no_repair(warehouse):
    def records(numbers):
        return messages("\n".join(f'RECORD t {{"n":{n}}}' + f"\nSTATE {n}" * (n % 100 == 99) for n in numbers))

    (warehouse.folder / "c.json").write_text('{"checkpoint": {"rows": 1}}')
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": warehouse.folder}
    with subprocess.Popen([*LOAD, "--config", "c.json"], **pipes) as load:
        load.stdin.write(records(range(950)))
        load.stdin.flush()
        acknowledged = [json.loads(load.stdout.readline()) for _ in range(2)]
        load.kill()
    committed = json.loads(stored.read_state(warehouse.destination, "raw"))
    assert committed >= acknowledged[-1] == 199
    assert warehouse.load(records(range(committed + 1, 1000))).exit == 0
    assert warehouse.column("select n from t order by n") == list(range(1000))


def test_a_reader_in_another_program_is_waited_for(warehouse):
    warehouse.load(FIRST)
    hold = "import duckdb, sys; db = duckdb.connect('w.duckdb', read_only=True); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": warehouse.folder}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as reader:
        reader.stdout.readline()
        with mock.patch.object(duckdb_file, "WAIT_SECONDS", 0):
            assert "Close it" in warehouse.load(SECOND).said
        told = Warnings()
        told.warning = lambda message: reader.stdin.close()
        warehouse.destination = open_destination(Address("duckdb:///w.duckdb", "raw", warehouse.folder, told))
        assert warehouse.load(SECOND).states == [2]


def test_a_dropped_table_or_column_comes_back(warehouse):
    warehouse.load(SECOND)
    warehouse.execute("drop table raw.u; alter table raw.t drop column new")
    assert "was dropped" in warehouse.load(SECOND, contract="freeze-and-discard").said
    assert (warehouse.column("select id from u"), warehouse.column("select new from t")) == ([1], [1])


@pytest.mark.parametrize("dataset", ["w", "main", 'a "b"; --', "Mixed Case"])
def test_any_name_can_be_a_dataset(tmp_path, dataset):
    warehouse = Warehouse(tmp_path)
    warehouse.destination = open_destination(Address("duckdb:///w.duckdb", dataset, tmp_path))
    assert [warehouse.load(run, source="it's").exit for run in (FIRST, SECOND)] == [0, 0]
    assert stored.read_stream(warehouse.destination, "it's", "t", ["new"]).to_pylist() == [{"new": 1}]


def test_a_file_that_is_no_database_is_left_alone(warehouse):
    warehouse.path.write_text("my notes\n" * 1000)
    assert warehouse.load(FIRST).exit == 1
    assert warehouse.path.read_text() == "my notes\n" * 1000


def test_reset_forgets_versions(warehouse):
    warehouse.load(f'{SCHEMA}\nRECORD t {{"id":1}} {{"version":9}}\nACTIVATE t 9\nSTATE 1', deletes="hard")
    stored.reset_state(warehouse.destination, "raw")
    assert stored.read_state(warehouse.destination, "raw") is None
    warehouse.load(f'{SCHEMA}\nRECORD t {{"id":2}} {{"version":1}}\nACTIVATE t 1', deletes="hard")
    assert warehouse.column("select id from t") == [2]
