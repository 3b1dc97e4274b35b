"""What is particular to Postgres, against a real server."""

import json
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal
from unittest import mock
from uuid import uuid4

import dagster as dg
import pandas as pd
import psycopg
import pytest

from destinations.test_commits import FIRST, RETYPED, SCHEMA, refresh
from support.harness import BIN, free_port, wait_until
from support.servers.postgres import PASSWORD, frozen
from support.warehouse import Warehouse, messages
from tapgate.core.errors import ConfigError, DestinationBusyError, TransientError
from tapgate.destinations import open_destination, retry
from tapgate.destinations.address import Address
from tapgate.destinations.postgres.session import PostgresSession
from tapgate.resources import PostgresIOManager
from tapgate.schema.values import dump_json

pytestmark = pytest.mark.parametrize("dataset", ["postgres"], indirect=True)

MOMENT = {"type": "string", "format": "date-time"}
SECRET = "s3cret-word"
WAITING = "select pid from pg_stat_activity where application_name = 'tapgate' and wait_event_type = 'Lock'"


def sql(dataset, text):
    return dataset.backend.run(dataset.destination, text)


def types(dataset, table="t"):
    return dict(
        sql(
            dataset,
            "select attname, format_type(atttypid, atttypmod) from pg_attribute "
            f"where attrelid = '{table}'::regclass and attnum > 0 and attname ~ '^[a-z]'",
        )
    )


def point(dataset, url=None, name=None, **more):
    address = Address(
        url or dataset.backend.url, name or dataset.destination.dataset, dataset.folder, dataset.told, **more
    )
    dataset.destination = open_destination(address)


def new_user(dataset):
    user = f"user_{uuid4().hex[:8]}"
    sql(dataset, f"create user {user} password '{SECRET}'")
    return user


def test_types_and_values_as_plain_sql_reads_them_whatever_the_session_settings(dataset):
    point(
        dataset,
        dataset.backend.url + "?options=-cTimeZone%3DAsia/Tokyo%20-cDateStyle%3DGerman%20-cextra_float_digits%3D0",
    )
    columns = {
        "i": ({"type": "integer"}, -(2**63), "bigint", str(-(2**63))),
        "f": ({"type": "number"}, 0.1 + 0.2, "double precision", "0.30000000000000004"),
        "n": ({"type": "number", "multipleOf": 0.01}, 1.1, "numeric(38,2)", "1.10"),
        "b": ({"type": "boolean"}, False, "boolean", "false"),
        "s": ({"type": "string"}, "\ufeff\n\\.\n", "text", "\ufeff\n\\.\n"),
        "w": ({"type": "string", "maxLength": 2}, "京 ", "character varying(2)", "京 "),
        "d": ({"type": "string", "format": "date"}, "0001-02-03", "date", "0001-02-03"),
        "c": ({"type": "string", "format": "time"}, "01:02:03.5", "time without time zone", "01:02:03.5"),
        "m": (MOMENT, "2024-01-02T03:00:00+02:00", "timestamp with time zone", "2024-01-02 01:00:00+00"),
        "o": ({"type": "object", "properties": {"aB": {"type": "integer"}}}, {"aB": 1}, "jsonb", '{"a_b": 1}'),
        "j": ({}, [2**70, float("nan"), "a, b"], "jsonb", f'[{2**70}, "NaN", "a, b"]'),
    }  # fmt: skip
    schema, record = ({name: column[part] for name, column in columns.items()} for part in (0, 1))
    run = f"SCHEMA t [] {json.dumps(schema)}\nRECORD t {json.dumps(record)}\nRECORD t {{}}"
    assert dataset.load(run, text_widths=True).exit == 0
    assert types(dataset) == {name: column[2] for name, column in columns.items()}
    texts = sql(dataset, f"select {', '.join(f'{name}::text' for name in columns)} from t order by _tapgate_sequence")
    assert texts == [tuple(column[3] for column in columns.values()), (None,) * len(columns)]
    assert ["t.j" in warning for warning in dataset.told.heard] == [True]
    for name, wanted in [("f", 0.1 + 0.2), ("s", record["s"]), ("j", f'[{2**70},"NaN","a, b"]')]:
        assert dataset.destination.scan("t", [name]).to_table()[name].to_pylist() == [wanted, None]
    assert dataset.rows("select d, hour(m) from t limit 1") == [["0001-02-03", 1]]

    assert dataset.load('RECORD t {"w":"ab  "}', text_widths=True).exit == 0
    assert sql(dataset, "select max(length(w)) from t") == [(4,)]


def test_decimals_of_every_size_and_columns_with_gaps(dataset):
    chance = random.Random(1)
    sizes = [(1, 0), (1, 1), (5, 2), (9, 4), (20, 7), (38, 0), (38, 9), (38, 38)]

    def number(precision, scale):
        return Decimal(f"{chance.choice('+-')}{chance.randrange(10 ** chance.randint(0, precision))}e-{scale}")

    # Long enough that a batch is sent in slices, which start in the middle of its buffers.
    rows = [
        tuple(
            chance.choice([None, value, value])
            for value in (*(number(*size) for size in sizes), n, n % 3 == 0, "é" * n)
        )
        for n in range(1500)
    ]
    names = [f"c{place}" for place in range(len(rows[0]))]
    kinds = [*(f"decimal({precision},{scale})" for precision, scale in sizes), "integer", "boolean", "text"]
    run = "\n".join(f"RECORD t {dump_json(dict(zip(names, row, strict=True)))}" for row in rows)
    assert dataset.load(run, columns=dict(zip(names, kinds, strict=True))).exit == 0
    assert sql(dataset, f"select {', '.join(names)} from t order by _tapgate_sequence") == rows
    assert [tuple(row.values()) for row in dataset.destination.scan("t", names).to_table().to_pylist()] == rows


def test_json_keys_compare_as_text_and_long_keys_are_indexed(dataset):
    long = json.dumps("".join(uuid4().hex for _ in range(300)))
    keys = ["1", "1.0", '{"a":1,"b":2}', '{"b":2,"a":1}', long]
    reference = Warehouse(dataset.folder / "reference")
    for turn, sent in enumerate([keys[::2], keys]):
        records = (f'RECORD t {{"k":{key},"s":{long},"n":{turn}}}' for key in sent)
        run = "\n".join(['SCHEMA t ["k","s"] {"k":{},"s":{"type":"string"}}', *records])
        assert [each.load(run).exit for each in (dataset, reference)] == [0, 0]
    assert sql(dataset, "select count(*), sum(n) from t") == [(5, 5)]
    assert dataset.rows("VALUES t") == reference.rows("VALUES t")


@pytest.mark.parametrize("kind", ["integer", "string"])
def test_a_small_merge_into_a_large_table_uses_the_index(dataset, kind):
    schema = f'SCHEMA t ["id"] {{"id":{{"type":"{kind}"}}}}\n'
    spelt = json.dumps if kind == "integer" else '"{}"'.format
    dataset.load(schema + "\n".join(f'RECORD t {{"id":{spelt(n)}}}' for n in range(5000)))
    plans, run = [], PostgresSession.run

    def explained(session, step):
        if isinstance(step, str) and step.startswith("DELETE") and "USING" in step:
            plans.extend(session.query(f"EXPLAIN {step}"))
        run(session, step)

    with mock.patch.object(PostgresSession, "run", explained):
        assert dataset.load(schema + f'RECORD t {{"id":{spelt(7)}}}').report.streams["t"].table_rows == 5000
    assert "_tapgate_key_" in str(plans)


def test_nul_in_names_and_in_the_text_of_bad_records_comes_back(dataset):
    stream, line = "a\\u0000b", "not\0json \ufdd0␀ ␀"
    schema = f'SCHEMA {stream} ["id"] {{"id":{{"type":"integer","description":"x\\u0000"}},"v":{{"type":"string"}}}}'
    raw = '{"type":"RECORD","stream":"t","record":{"v":"\0"}}'
    for _ in range(2):
        run = f'{schema}\nSCHEMA t [] {{"v":{{"type":"string"}},"n\\u0000":{{}}}}\n'
        run += f'RECORD {stream} {{"id":1}}\n{line}\n{raw}'
        outcome = dataset.load(f'{run}\nRECORD {stream} {{"id":2,"v":"\\u0000"}}\nRECORD t {{"n\\u0000":1}}')
        assert outcome.exit == 0, outcome.said
    assert (sql(dataset, "select id from a_b"), sql(dataset, "select v from t")) == ([(1,)], [])
    assert dataset.rows("select stream, reason, record from bad order by _tapgate_sequence limit 4") == [
        [None, "malformed", line],
        ["t", "malformed", raw],
        ["a\0b", "unloadable", '{"id":2,"v":"\\u0000"}'],
        ["t", "unloadable", '{"n\\u0000":1}'],
    ]


@pytest.mark.parametrize(
    ("kind", "values", "fit"),
    [
        ("integer", [2**62], 1008),
        ("string", ["seven b"], 1008),
        ("string", ["x" * 23], 336),
        ("string", ["x" * 1000], 448),
        (None, [True, 2**62], 1008),
    ],
    ids=["bigint", "short", "inline", "long", "padded"],
)
def test_a_row_too_wide_for_a_page_is_kept_aside(dataset, kind, values, fit):
    """`fit` is about as many such values as Postgres itself takes."""
    full = [(f"c{n}", values[n % len(values)]) for n in range(1499)]
    schema = {name: {"type": [kind or ("boolean" if value is True else "integer"), "null"]} for name, value in full}
    counts = [0, *range(fit * 92 // 100, fit * 102 // 100, 8), 1499]
    lines = [f'SCHEMA t ["id"] {json.dumps({"id": {"type": "integer"}} | schema)}']
    lines += [f"RECORD t {json.dumps({'id': count, **dict(full[:count])})}" for count in counts]
    for _ in range(2):  # the second goes through staging
        outcome = dataset.load("\n".join(lines))
        assert outcome.exit == 0, outcome.said
    loaded = dataset.backend.ids_in(dataset.destination, "t")
    assert fit * 0.94 < max(loaded) < fit
    assert sql(dataset, "select c0 from t where id > 0 limit 1") == [(values[0],)]
    aside = sql(
        dataset, "select distinct (key::json->>'id')::int from _tapgate_bad_records where reason = 'unloadable'"
    )
    assert sorted(loaded + [id for (id,) in aside]) == counts


def test_wide_child_rows_and_wide_deletes(dataset):
    wide = {f"c{n}": n for n in range(1100)}
    item = {"type": "object", "properties": {name: {"type": "integer"} for name in wide}}
    schema = {"id": {"type": "integer"}, "o": item, "l": {"type": "array", "items": item}}
    records = [
        {"id": 1, "o": {"c0": 5}, "l": [dict(list(wide.items())[:600])] * 2},
        {"id": 2, "l": [{}, wide]},
        {"id": 3, "o": wide},
        {"id": 1, "o": wide, "_sdc_deleted_at": "2024-01-01T00:00:00Z"},
    ]
    lines = [f'SCHEMA t ["id"] {json.dumps(schema)}', *(f"RECORD t {json.dumps(record)}" for record in records)]
    assert dataset.load("\n".join(lines), nesting="tables").exit == 0
    assert sql(dataset, "select id, o__c0, _sdc_deleted_at is not null from t") == [(1, 5, True)]
    actions = sql(dataset, "select action from _tapgate_bad_records where reason = 'unloadable' order by 1")
    assert actions == [("discarded",), ("discarded",), ("trimmed",)]


def test_partial_records_that_add_up_past_a_page_store_nothing_and_name_the_way_out(dataset):
    schema = {name: {"type": "integer"} for name in ("id", *(f"c{n}" for n in range(1200)))}
    halves = ({"id": 1} | {f"c{n}": n for n in range(start, 1200, 2)} for start in (0, 1))
    run = "\n".join([f'SCHEMA t ["id"] {json.dumps(schema)}', *(f"RECORD t {json.dumps(half)}" for half in halves)])
    outcome = dataset.load(run, missing_fields="keep")
    assert (outcome.exit, "`missing_fields: clear`" in outcome.said) == (1, True)
    assert dataset.backend.table_names(dataset.destination) == []


def test_an_activation_spares_a_kept_key_that_is_wider_than_its_column(dataset):
    schema = 'SCHEMA t ["id"] {"id":{"type":"string","maxLength":1}}'
    run = f'{schema}\nRECORD t {{"id":"a"}}\nRECORD t {{"id":"bb"}}\nACTIVATE t 1'
    assert dataset.load(run, text_widths=True, contract={"rules": "freeze-and-discard"}).exit == 0
    assert dataset.backend.ids_in(dataset.destination, "t") == ["a"]


def test_datasets_that_postgres_would_cut_or_refuse_stay_apart(dataset):
    stem = dataset.destination.dataset
    for number, name in enumerate([f"{stem}{'é' * 40}1", f"{stem}{'é' * 40}2", f"pg_{stem}"]):
        point(dataset, name=name)
        assert dataset.load(f'RECORD t {{"id":{number}}}').exit == 0
        assert dataset.backend.ids_in(dataset.destination, "t") == [number]


@pytest.mark.parametrize(
    ("column", "changed", "is_safe"),
    [
        ("f", "real", False),
        ("n", "numeric(38,1)", False),
        ("s", "varchar(3)", False),
        ("m", "timestamptz(0)", False),
        ("n", "numeric", True),
    ],
)
def test_a_column_retyped_by_hand_rounds_nothing(dataset, column, changed, is_safe):
    schema = '{"f":{"type":"number"},"n":{"type":"number","multipleOf":0.01},"s":{"type":"string"}}'
    schema = json.dumps(json.loads(schema) | {"m": MOMENT})
    run = f'SCHEMA t [] {schema}\nRECORD t {{"f":0.1,"n":0.01,"s":"abc ","m":"2024-01-01T00:00:00.5Z"}}'
    dataset.load(run)
    before = types(dataset)
    sql(dataset, f"alter table t alter {column} type {changed}")
    outcome = dataset.load(run)
    assert (outcome.exit, sql(dataset, "select count(*) from t")) == ((0, [(2,)]) if is_safe else (1, [(1,)]))
    if not is_safe:
        assert f"column {column} " in outcome.said and "--full-refresh" in outcome.said
        assert (refresh(dataset, run).error, types(dataset)) == (None, before)


def test_a_dropped_column_comes_back_and_a_view_is_never_dropped(dataset):
    dataset.load(f'{FIRST}\nRECORD t {{"id":2,"v":"a"}}')
    sql(dataset, "alter table t drop v; create view mine as select id from t")
    assert dataset.load('RECORD t {"id":3,"v":"b"}').exit == 0
    assert sql(dataset, "select v from t order by id") == [(None,), (None,), ("b",)]
    said = str(refresh(dataset, RETYPED).error)
    assert "mine depends on" in said and "create it again" in said
    assert dataset.backend.ids_in(dataset.destination, "mine") == [1, 2, 3]


def test_each_refusal_is_one_message_with_no_secret_and_no_retry(dataset):
    server, user = dataset.backend.server, new_user(dataset)
    sql(dataset, f"create database {user} encoding 'LATIN1' template template0")
    for url, words in [
        (server.url(user=user, password=f"{SECRET}-not"), "Check the user and password"),
        (server.url("absent", user, SECRET), "Create the database"),
        (server.url("postgres", user, SECRET), "USAGE and CREATE on the schema"),
        (server.url(user, user, SECRET), "encoding LATIN1"),
        (f"postgresql://me:{SECRET}@127.0.0.1:{free_port()}/db", "Check the host and port"),
    ]:
        point(dataset, url)
        outcome = dataset.load(FIRST)
        assert (outcome.exit, words in outcome.said, SECRET in outcome.said) == (1, True, False), outcome.said
    assert dataset.told.heard == []


def test_rights_on_its_schema_are_enough(dataset):
    user = new_user(dataset)
    sql(dataset, f"grant usage, create on schema {dataset.destination.dataset} to {user}")
    url = dataset.backend.server.url(user=user, password="").replace("postgresql", "postgresql+psycopg")
    point(dataset, f"{url}?sslmode=disable", settings={"password": SECRET})
    assert [dataset.load(FIRST).exit for _ in range(2)] == [0, 0]


def test_a_url_that_cannot_be_read_is_not_quoted(dataset):
    logins = [f"me:a@{SECRET}@127.0.0.1", f"me:1/{SECRET}@127.0.0.1", f"me:%{SECRET}@127.0.0.1", f"127.0.0.1:{SECRET}"]
    for login in logins:
        with pytest.raises(ConfigError, match="percent-encode") as raised:
            point(dataset, f"postgresql://{login}/db")
        assert SECRET not in str(raised.value)
    with pytest.raises(ConfigError, match="Did you mean `sslmode`"):
        point(dataset, settings={"ssl_mode": "require"})


@pytest.mark.parametrize(("sources", "exits"), [("aa", [0, 1]), ("ab", [0, 0])])
def test_two_first_commits_at_once(dataset, sources, exits):
    both, begin = threading.Barrier(2, timeout=60), PostgresSession.begin
    settings = dataset.settings()

    def together(*arguments):
        both.wait()
        begin(*arguments)

    with (
        mock.patch.object(PostgresSession, "begin", together),
        mock.patch.object(dataset, "settings", lambda: settings),
        ThreadPoolExecutor(2) as pool,
    ):
        outcomes = list(pool.map(lambda source: dataset.load(f'RECORD {source} {{"id":1}}', source), sources))
    assert sorted(outcome.exit for outcome in outcomes) == exits
    assert all("Another run" in outcome.said for outcome in outcomes if outcome.exit)
    assert [dataset.backend.ids_in(dataset.destination, table) for table in sources] == [[1], [1]]
    assert dataset.told.heard == []


def test_a_commit_whose_backend_is_terminated_is_tried_again(dataset):
    dataset.load(FIRST)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(dataset.backend.url) as other:
        other.execute(f"lock {dataset.destination.dataset}._tapgate_loads in share mode")
        loading = pool.submit(dataset.load, f'{SCHEMA}\nRECORD t {{"id":2}}')
        [(pid,)] = wait_until(lambda: sql(dataset, WAITING), "the commit waits with its rows written")
        other.execute(f"select pg_terminate_backend({pid}, 60000)")
    assert (loading.result().exit, dataset.backend.ids_in(dataset.destination, "t")) == (0, [1, 2])
    assert ["terminating" in warning for warning in dataset.told.heard] == [True]


@pytest.mark.parametrize(
    "mishap",
    ["raise deadlock_detected", "raise serialization_failure", "perform pg_terminate_backend(pg_backend_pid())"],
)
def test_a_copy_that_is_broken_off_is_tried_again(dataset, mishap):
    dataset.load('RECORD t {"id":0,"v":""}')
    sql(
        dataset,
        "create sequence tries; create function once() returns trigger language plpgsql set search_path from current "
        f"as $$ begin if nextval('tries') = 1 then {mishap}; end if; return new; end $$; "
        "create trigger once before insert on t for each row when (new.id = 1) execute function once()",
    )
    # More than the sockets hold, so that the error comes while rows are still being sent.
    assert dataset.load("\n".join(f'RECORD t {{"id":{n},"v":"{"x" * 20_000}"}}' for n in range(1, 600))).exit == 0
    assert (dataset.backend.ids_in(dataset.destination, "t"), len(dataset.told.heard)) == (list(range(600)), 1)


def test_a_commit_outlasts_the_users_timeouts_and_says_what_it_waits_for(dataset):
    dataset.load(FIRST)
    timeouts = "%20".join(f"-c{name}_timeout%3D500" for name in ("statement", "lock", "idle_in_transaction_session"))
    point(dataset, f"{dataset.backend.url}?options={timeouts}", settings={"timeout_seconds": "1"})
    with ThreadPoolExecutor(1) as pool, psycopg.connect(dataset.backend.url, application_name="report") as other:
        other.execute(f"lock {dataset.destination.dataset}._tapgate_loads in share mode")
        loading = pool.submit(dataset.load, f'{SCHEMA}\nRECORD t {{"id":2}}')
        wait_until(lambda: len(dataset.told.heard) >= 2, "the wait has been told of twice")
    assert (loading.result().exit, dataset.backend.ids_in(dataset.destination, "t")) == (0, [1, 2])
    assert all("_tapgate_loads, which is held by" in said and "report" in said for said in dataset.told.heard)


def test_a_silent_server_is_given_up_and_its_locks_are_freed(dataset):
    dataset.load(FIRST)
    point(dataset, settings={"timeout_seconds": "1"})
    writing = dataset.destination.connect(write=True)
    with ExitStack() as thaw, pytest.raises(TransientError, match="has been silent"), writing as session:
        session.begin("raw", "load")
        thaw.enter_context(frozen(session.query("select pg_backend_pid()")[0][0]))
        session.query("select 1")
    assert dataset.load('RECORD t {"id":2}').exit == 0
    assert dataset.backend.ids_in(dataset.destination, "t") == [1, 2]


def test_a_restart_is_waited_for(dataset):
    server = dataset.backend.server
    dataset.load(FIRST)
    server.stop()
    with mock.patch.object(retry, "time", mock.Mock(sleep=lambda _: server.start())):
        assert dataset.load('RECORD t {"id":2}').exit == 0
    assert ["refused" in warning for warning in dataset.told.heard] == [True]


def test_a_caller_in_a_hurry_does_not_wait_for_a_commit(dataset):
    point(dataset, wait_seconds=0.05)
    with dataset.destination.connect(write=True) as session:
        session.begin("raw", "load")
        with pytest.raises(DestinationBusyError):
            dataset.destination.read_source("raw")


def test_the_command_loads_and_prints_no_secret(dataset):
    command = [BIN / "tapgate", "load", "--to", dataset.backend.url, "--dataset", dataset.destination.dataset]
    done = subprocess.run(command, input=messages(FIRST), capture_output=True, cwd=dataset.folder, check=False)
    assert (done.returncode, done.stdout, PASSWORD.encode() in done.stderr) == (0, b"1\n", False), done.stderr
    assert dataset.backend.ids_in(dataset.destination, "t") == [1]


def test_the_io_manager_writes_a_frame_and_reads_it_back(dataset):
    given, seen = pd.DataFrame({"id": [1, 2**63 - 1], "name": ["", "京都"]}), []

    @dg.asset(key_prefix=dataset.destination.dataset)
    def people() -> pd.DataFrame:
        return given

    @dg.asset(ins={"people": dg.AssetIn(people.key)})
    def reader(people: pd.DataFrame) -> None:
        seen.append(people[["id", "name"]].to_dict("list"))

    assert dg.materialize([people, reader], resources={"io_manager": PostgresIOManager(dataset.backend.url)}).success
    assert seen == [given.to_dict("list")]
    assert sql(dataset, "select id, name from people order by id") == [(1, ""), (2**63 - 1, "京都")]
