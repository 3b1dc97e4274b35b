import json
import signal

import duckdb

from support.harness import REFUSED_TAP, stream, wait_until


def status(project, exit, *words):
    rows = json.loads(project.run("status", *words, "--format", "json", exit=exit).stdout)
    return {row["stream"]: row for row in rows}


def states(project, exit):
    return {name: row["state"] for name, row in status(project, exit).items()}


def age(project, seconds):
    """Move the stored successes back in time."""
    with duckdb.connect(project.path / "warehouse.duckdb") as db:
        facts = json.loads(db.execute("select facts from shop._tapgate_state").fetchone()[0])
        facts["synced"] = {name: at - seconds for name, at in facts["synced"].items()}
        db.execute("update shop._tapgate_state set facts = ?", [json.dumps(facts)])


def test_a_source_that_never_synced_is_stale_and_one_that_failed_before_any_commit_says_why(project):
    project.configure(tap={"command": REFUSED_TAP}, config={"password": "hunter2hunter2"})
    assert states(project, 1) == {None: "stale"}
    assert [path.name for path in project.path.iterdir()] == ["tapgate.yaml"]
    project.run("sync", exit=1)
    said = project.run("status", exit=1).stdout
    assert "failing" in said and "no login with" in said and "hunter2" not in said


def test_each_stream_shows_what_it_holds_and_a_failure_lasts_until_that_stream_loads(project):
    project.configure(contract={"rules": "freeze-and-discard"})
    streams = {"a": stream(1, 2, -3), "b": stream(1)}
    project.script(streams)
    project.run("sync")
    first = status(project, 0)
    assert [(row["state"], row["rows"], row["bad_records"]) for row in first.values()] == [("ok", 2, 1), ("ok", 1, 0)]
    project.script(streams, exit=1)
    project.run("sync", exit=1)
    assert states(project, 1) == {"a": "failing", "b": "failing"}
    project.script(streams)
    project.run("sync", "shop/a")  # with nothing new
    now = status(project, 1, "shop")
    assert (now["a"]["state"], now["b"]["state"]) == ("ok", "failing") and "run it again" in now["b"]["error"]
    assert now["a"]["last_success"] > first["a"]["last_success"] == now["b"]["last_success"]


def test_stale_goes_by_freshness_and_else_by_the_schedule(project):
    own = {"a": {"freshness": "1h"}, "b*": {"freshness": "none"}}
    project.configure(streams=own)
    project.script({"a": stream(1), "b": stream(1), "c": stream(1)})
    project.run("sync")
    age(project, 3 * 3600)
    assert states(project, 1) == {"a": "stale", "b": "ok", "c": "ok"}
    project.configure(streams=own | {"a": {"freshness": "1d"}}, schedule="0 * * * *")
    assert states(project, 1) == {"a": "ok", "b": "ok", "c": "stale"}


def test_a_running_sync_shows_and_a_killed_one_is_a_failure(project):
    project.configure()
    project.script({"a": stream(1)})
    project.run("sync")
    project.script({"a": stream(1)}, hang=True)
    with project.started("sync") as sync:
        wait_until((project.path / "hanging").exists, "the tap hangs")
        assert status(project, 0)["a"]["syncing"]
        sync.send_signal(signal.SIGKILL)
        sync.wait()
    killed = status(project, 1)["a"]
    assert "was killed" in killed["error"] and not killed["syncing"]


def test_a_failed_verify_and_a_standing_contract_failure_hold_until_they_are_mended(project):
    project.configure(contract={"rules": "freeze-and-discard", "max_bad": 0})
    project.script({"a": stream(1, 2), "b": stream(1, -2)})
    project.run("sync", exit=3)
    project.run("sync", exit=3)
    project.script({"a": stream(1, 5), "b": stream(1, -2)})
    project.run("verify", "shop/a", exit=3)
    found = status(project, 1)
    assert "tapgate verify shop/a --repair" in found["a"]["error"] and found["a"]["last_verify"]["differences"] == 1
    assert "bad-records dismiss shop" in found["b"]["error"]
    project.run("verify", "shop/a", "--repair")
    project.run("bad-records", "dismiss", "shop")
    assert "equal" in project.run("status").stdout


def test_a_pause_and_a_destination_that_cannot_be_read_are_not_current(project):
    project.configure(on_drift="pause")
    project.script({"a": stream(1)})
    project.run("sync")
    project.script({"a": stream(1), "b": stream(1)})
    project.run("discover")
    assert states(project, 1) == {"a": "paused", "b": "paused"}
    project.write("warehouse.duckdb", "no database")
    assert states(project, 1) == {"a": "unknown", "b": "unknown"}
