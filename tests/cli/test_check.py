import json

from support.harness import REFUSED_TAP, stream


def files_in(project):
    return sorted(path.name for path in project.path.rglob("*") if path.name != "calls.jsonl")


def test_a_sound_project_passes_and_nothing_is_left(project):
    project.configure(schedule="0 * * * *", contract={"validators": ["checks:fine"]})
    project.write("checks.py", "def fine(record): pass")
    project.script({"a": stream(1)})
    before = files_in(project)
    assert "0 failed" in project.run("check").stdout
    assert files_in(project) == before
    assert [call["discover"] for call in project.tap_calls()] == [True]


def test_one_run_shows_every_failure_and_no_secret(project):
    project.write("taken", "a file")
    project.write("a.csv", "id\n1\n")
    destinations = {"lake": {"url": "file://./taken"}, "out": {"target": {"command": "target-missing"}}}
    sources = {
        "shop": {"tap": {"command": REFUSED_TAP}, "config": {"password": "hunter2hunter2"}, "destination": "lake"},
        "exports": {"files": {"a": {"path": "a.csv"}}, "exclude": ["typo"], "destination": "out"},
        "billing": {"database": {"url": "${NOT_SET_ANYWHERE}"}, "destination": "lake"},
    }
    project.write("tapgate.yaml", json.dumps({"destinations": destinations, "sources": sources}))
    said = project.run("check", exit=1).stdout
    for cause in ("taken is no folder", "no login with", "`target-missing` is not on PATH", "`typo`", "NOT_SET_ANY"):
        assert cause in said
    assert "hunter2" not in said
    assert "NOT_SET" not in project.run("check", "shop", exit=1).stdout
