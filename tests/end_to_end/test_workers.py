"""`tapgate ui` and two Celery workers, each in a project folder of its own, with real Redis and Postgres."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager, suppress

import psycopg

from end_to_end.dagster_ui import ask, launch, materializable, outcome, ui
from support.harness import SCRIPTED_TAP, Folder, is_running, stream, wait_until
from support.servers import postgres as postgres_module
from support.servers import redis

SETTINGS = {
    "workers": {"broker": "${BROKER}", "storage": "${STORAGE}"},
    "destinations": {"warehouse": {"url": "${WAREHOUSE}"}},
    "sources": {
        "shop": {
            "tap": {"command": SCRIPTED_TAP, "processes": 2},
            "discover_every": "1h",
            "write": "append",  # so a record that is stored twice shows
            "checkpoint": {"rows": 1},
        }
    },
}
STREAMS = {"Orders": stream(1, 2, 3), "refunds": stream(4, 5)}
ASSETS = ("shop/orders", "shop/refunds")


def machine(path, variables, **script):
    path.mkdir()
    folder = Folder(path)
    folder.write("tapgate.yaml", json.dumps(SETTINGS))
    folder.write(".env", "".join(f"{name}={value}\n" for name, value in variables.items()))
    (path / "dagster_home").mkdir()
    folder.write("dagster_home/dagster.yaml", QUICK_DAGSTER)
    folder.script(**script)
    return folder


QUICK_DAGSTER = """
telemetry: {enabled: false}
run_coordinator: {module: dagster.core.run_coordinator, class: DefaultRunCoordinator}
run_monitoring: {poll_interval_seconds: 2}
"""


@contextmanager
def worker(folder):
    with (folder.path / "worker.log").open("w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        with folder.started("worker", "--concurrency", "1", **options) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def test_a_killed_workers_run_fails_and_a_fresh_worker_finishes_the_work(tmp_path, postgres):
    def amounts():
        with psycopg.connect(postgres) as db, suppress(psycopg.errors.UndefinedTable):
            return sorted(row[0] for name in STREAMS for row in db.execute(f"select amount from shop.{name}"))

    with psycopg.connect(postgres, autocommit=True) as db:
        db.execute("create database dagster")
    with ExitStack() as stack:
        variables = {
            "BROKER": stack.enter_context(redis.redis_server()),
            "STORAGE": f"{postgres.rpartition('/')[0]}/dagster",
            "WAREHOUSE": postgres,
        }
        more = {"Orders": stream(1, 2, 3, 6), "refunds": stream(4, 5, 7)}
        control = machine(tmp_path / "control", variables, streams={})
        first = machine(tmp_path / "first", variables, streams=STREAMS, hang=True)
        second = machine(tmp_path / "second", variables, streams=more)

        doomed = stack.enter_context(worker(first))
        url = stack.enter_context(ui(control))
        # The sensor asks for a discovery, a worker does it, and the UI's machine learns the streams.
        wait_until(lambda: materializable(url).issuperset(ASSETS), "the discovered streams are assets")
        launch(url, *ASSETS)
        wait_until(lambda: amounts() == [1, 2, 3, 4, 5], "a checkpoint is committed")
        stack.enter_context(worker(second))
        os.killpg(doomed.pid, signal.SIGKILL)
        assert outcome(url) == "FAILURE"
        assert not any(is_running(call["pid"]) for call in first.tap_calls())

        launch(url, *ASSETS)
        assert outcome(url) == "SUCCESS"
        assert amounts() == [1, 2, 3, 4, 5, 6, 7]
        assert control.tap_calls() == []
        assert [call["discover"] for call in second.tap_calls()] == [False, False]
        nodes = ask(url, "{ assetNodes { assetKey { path } assetMaterializations { runId } } }")["assetNodes"]
        assert {"/".join(node["assetKey"]["path"]): len(node["assetMaterializations"]) for node in nodes} == {
            "shop/_catalog": 1,
            **dict.fromkeys(ASSETS, 1),
        }
        shown = json.dumps(ask(url, "{ instance { info } runsOrError { ... on Runs { results { runConfigYaml } } } }"))

    with psycopg.connect(variables["STORAGE"]) as db:
        events = [event for (event,) in db.execute("select event from event_logs")]
    assert any("no longer answers for the run" in event for event in events)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != ".env"]
    for password in (redis.PASSWORD, postgres_module.PASSWORD):
        assert not any(password in text for text in (shown, *events))
        assert not any(password.encode() in content for content in written)
