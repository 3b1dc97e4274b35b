"""Each source of Tapgate's own into each destination: a first sync, then changes, with a mask on the way."""

import hashlib
import json

import psycopg
import pytest

from support.destinations.backend import BACKENDS, Dataset
from support.destinations.target import ScriptedTarget
from support.servers.mariadb import mariadb_server
from support.servers.postgres import postgres_server
from tapgate.project.project import read_project

TABLE = "create table t (id bigint primary key, amount decimal(38,10), day date, mail varchar(20))"
BIG = "1234567890123456789012345678.0123456789"
FIRST = f"insert into t values (1, {BIG}, '2024-02-29', 'a@b'), (2, null, null, null), (3, 3, null, 'c@d')"
CHANGES = ["update t set amount = 2.5 where id = 2", "update t set id = 4 where id = 3"]
SETTINGS = {"table": "t", "transforms": [{"field": "mail", "type": "HASH", "key": False}]}


@pytest.fixture(params=[*BACKENDS, "target"])
def dataset(request, backends, tmp_path):
    dataset = Dataset(tmp_path, ScriptedTarget() if request.param == "target" else backends(request.param))
    yield dataset
    dataset.backend.clean_up(dataset.destination)


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server, psycopg.connect(server.url(), autocommit=True) as db:
        yield server.url(), "public-t", db.execute


@pytest.fixture(scope="module")
def mysql():
    with mariadb_server() as server, server.connect() as db, db.cursor() as cursor:
        cursor.execute("create database shop")
        cursor.execute("use shop")
        yield server.url("shop"), "shop-t", cursor.execute


def sync(dataset, **source):
    file = dataset.folder / "tapgate.yaml"
    file.write_text(json.dumps({"destinations": {"unused": {"url": "duckdb:///unused"}}, "sources": {"raw": source}}))
    dataset.forget_copy()
    assert read_project(file).source("raw").sync(dataset.destination, dataset.told).error is None


def check_rows(dataset):
    first, last = (hashlib.sha256(mail).hexdigest() for mail in (b"a@b", b"c@d"))
    assert dataset.rows("select id, amount, day, mail from t where _sdc_deleted_at is null order by id") == [
        [1, BIG, "2024-02-29", first],
        [2, "2.5", None, None],
        [4, "3", None, last],
    ]


@pytest.mark.parametrize("engine", ["postgres", "mysql"])
def test_a_snapshot_and_a_change_log(request, dataset, engine):
    url, stream, run = request.getfixturevalue(engine)
    for statements in (["drop table if exists t", TABLE, FIRST], CHANGES):
        for statement in statements:
            run(statement)
        sync(dataset, database={"url": url}, streams={stream: SETTINGS | {"replication": "log_based"}})
    check_rows(dataset)
    if engine == "postgres":
        run("select pg_drop_replication_slot(slot_name) from pg_replication_slots")


def test_files(dataset):
    types = {"id": {"type": "integer"}, "amount": {"type": ["number", "null"], "format": "decimal(38,10)"}}
    types |= {"day": {"type": ["string", "null"], "format": "date"}, "mail": {"type": ["string", "null"]}}
    files = {"t": {"path": "[0-9].jsonl", "keys": ["id"], "schema": {"properties": types}}}
    first = f'{{"id":1,"amount":{BIG},"day":"2024-02-29","mail":"a@b"}}\n{{"id":2}}\n'
    for name, text in {
        "1.jsonl": first,
        "2.jsonl": '{"id":2,"amount":2.5}\n{"id":4,"amount":3,"mail":"c@d"}\n',
    }.items():
        (dataset.folder / name).write_text(text)
        sync(dataset, files=files, **SETTINGS)
    check_rows(dataset)
