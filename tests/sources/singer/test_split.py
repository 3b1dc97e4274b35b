"""`tap.processes`: several processes of one tap feed one run."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from support.harness import is_running
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.project.project import read_project
from tapgate.sources.singer import split
from tapgate.sources.singer.split import Shares, deal

TAP = shlex.join([sys.executable, "-S", str(Path(__file__).parents[2] / "support" / "split_tap.py")])
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}


def record(stream, id):
    return {"type": "RECORD", "stream": stream, "record": {"id": id}}


def state(**bookmarks):
    return {"type": "STATE", "value": {"bookmarks": bookmarks, "currently_syncing": next(iter(bookmarks))}}


def source_of(project, plays, metadata=None, processes=2, **settings):
    """Its streams have no keys, so a record that is stored twice shows."""
    about = {name: [{"breadcrumb": [], "metadata": (metadata or {}).get(name, {})}] for name in plays}
    streams = [{"tap_stream_id": name, "stream": name, "schema": SCHEMA, "metadata": about[name]} for name in plays]
    project.write("catalog.json", json.dumps({"streams": streams}))
    project.write("plays.json", json.dumps(plays))
    tap = {"command": TAP, "processes": processes, "stall_seconds": 60}
    project.configure(tap=tap, catalog="catalog.json", checkpoint={"rows": 1}, **settings)
    return read_project(project.file).source("shop")


def sync(project, plays, **options):
    source = source_of(project, plays, **options)
    destination = source.store.open("shop")
    report = source.sync(destination, Observer())
    return report, json.loads(destination.read_source("shop").state or "null")


def ids(project, table):
    return [id for (id,) in project.rows(f"select id from shop.{table} order by id")]


def call(project, streams):
    return json.loads((project.path / f"call-{streams}.json").read_text())


def test_processes_run_side_by_side_and_each_has_its_own_part_of_the_state(project):
    half, rest = (line := json.dumps(record("a", 1)))[:20], f"{line[20:]}\n"
    plays = {
        "a": [{"write": half}, {"touch": "cut"}, {"wait_for": "told"}, {"write": rest}, state(a=1, b="an old one")],
        "b": [{"wait_for": "cut"}, record("b", 1), state(b=1), {"copy_acknowledged_to": "told"}],
    }
    report, stored = sync(project, plays)
    assert report.error is None
    assert (ids(project, "a"), ids(project, "b"), stored) == ([1], [1], {"bookmarks": {"a": 1, "b": 1}})
    assert json.loads((project.path / "told").read_text()) == {"bookmarks": {"b": 1}}

    # Neither sends a newline at its end, and one sends no STATE.
    plays = {"a": [record("a", 2), {"write": json.dumps(state(a=2))}], "b": [{"write": json.dumps(record("b", 2))}]}
    report, stored = sync(project, plays)
    assert [call(project, name)["state"] for name in "ab"] == [{"bookmarks": {"a": 1}}, {"bookmarks": {"b": 1}}]
    assert (ids(project, "a"), ids(project, "b"), stored) == ([1, 2], [1, 2], {"bookmarks": {"a": 2, "b": 1}})


@pytest.mark.parametrize("ending", [[{"exit": 1}], [{"write": '{"type": "REC'}]], ids=["exit", "cut"])
def test_a_failure_stops_all_and_stores_no_record_past_its_own_bookmark(project, ending):
    plays = {
        "a": [record("a", 1), state(a=1), record("a", 2), {"copy_acknowledged_to": "told"}, {"wait_for": "never"}],
        "b": [{"wait_for": "told"}, record("b", 1), state(b=1), record("b", 2), *ending],
    }
    report, stored = sync(project, plays)
    assert isinstance(report.error, SourceError)
    assert (ids(project, "a"), ids(project, "b"), stored) == ([1], [1], {"bookmarks": {"a": 1, "b": 1}})
    assert not is_running(call(project, "a")["pid"])


def test_no_state_goes_out_while_a_process_is_ahead_of_its_own(project, monkeypatch):
    monkeypatch.setattr(split, "HELD_BYTES", 100)
    source = source_of(project, {"a": [], "b": []})
    selection = source.select(source.known_catalog())
    merger = split.Merger(Shares(selection, [["a"], ["b"]], None, "here"), 2)

    def passed_on(process, *messages):
        lines = [f"{json.dumps(message)}\n".encode() for message in messages]
        return [json.loads(line) for line in b"".join(merger.take(process, lines)).splitlines()]

    assert passed_on(0, record("a", 1)) == []
    assert passed_on(0, record("a", 2)) == [record("a", 1), record("a", 2)]
    assert passed_on(1, record("b", 1), state(b=1)) == [record("b", 1)]
    assert passed_on(0, state(a=2)) == [{"type": "STATE", "value": {"bookmarks": {"a": 2, "b": 1}}}]


def test_lines_that_are_no_messages_or_too_long_are_kept_aside(project):
    long = json.dumps({**record("a", 1), "padding": "x" * 2**21})
    plays = {"a": [{"write": f"{long}\n"}, record("a", 2)], "b": [{"write": "hello\n"}, record("b", 1)]}
    sync(project, plays, limits={"message_bytes": 1000})
    assert (ids(project, "a"), ids(project, "b")) == ([2], [1])
    kept = project.rows("select reason, stream, message from shop._tapgate_bad_records order by reason")
    assert [row[:2] for row in kept] == [("limit", "a"), ("malformed", None)]
    assert f"{len(long):,} bytes" in kept[0][2]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"type": "STATE", "value": {"since": 5}}, "is not kept by stream"),
        ({"type": "STATE", "value": {"bookmarks": {"a": 1}, "since": 5}}, "since.* outside `bookmarks`"),
        (state(last_sync=5), "last_sync.* names no stream"),
        (record("b", 1), "records of .b. in a process that did not select them"),
    ],
)
def test_a_tap_whose_streams_are_not_independent_is_refused(project, message, cause):
    report, stored = sync(project, {"a": [record("a", 1), message, state(a=1)], "b": []})
    with pytest.raises(ConfigError, match=rf"tapgate.yaml:\d+: sources.shop.tap.processes: .*{cause}.*Remove"):
        raise report.error
    assert (report.load_ids, stored) == ([], None)


def test_a_stored_state_of_another_shape_is_refused_before_any_process_starts(project):
    plays = {"a": [record("a", 1), {"type": "STATE", "value": {"since": 5}}], "b": []}
    sync(project, plays, processes=1)
    with pytest.raises(ConfigError, match="the stored state is not kept by stream"):
        sync(project, plays)
    assert [path.name for path in project.path.glob("call-*")] == ["call-a+b.json"]


def test_log_based_streams_stay_together_and_so_do_children_with_their_parent(project):
    log_based = {"replication-method": "LOG_BASED"}
    metadata = {"a": log_based, "c": log_based, "d": {"parent-tap-stream-id": "b"}, "f": {"parent-tap-stream-id": "d"}}
    source = source_of(project, {name: [] for name in "abcdef"}, metadata)
    selection = source.select(source.known_catalog())
    assert deal(selection, list("abcdef"), 9) == [["b", "d", "f"], ["a", "c"], ["e"]]
    assert deal(selection, list("abcdef"), 2) == [["b", "d", "f"], ["a", "c", "e"]]


def test_a_tap_that_takes_no_catalog_cannot_be_split(project):
    project.configure(tap={"command": TAP, "processes": 2, "catalog_flag": "none"})
    with pytest.raises(ConfigError, match="processes: needs a tap that takes a catalog"):
        read_project(project.file)
