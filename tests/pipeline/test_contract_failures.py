"""A contract that has failed stays failed, until its bad records are replayed, superseded or dismissed."""

import pytest

from support.played_tap import Source, sends
from tapgate.core.bad_records import BadRecordFilter
from tapgate.pipeline.contract_failures import standing_failures
from tapgate.pipeline.stored import dismiss

SCHEMA = 'SCHEMA t ["id"] {"id":{"type":"integer"},"v":{"type":["integer","null"]}}\n'


def limit(max_bad):
    return {"contract": {"types": "freeze-and-discard", "max_bad": max_bad}}


def records(good=(), bad=()):
    lines = [f'RECORD t {{"id":{id},"v":1}}' for id in good] + [f'RECORD t {{"id":{id},"v":"x"}}' for id in bad]
    return SCHEMA + "\n".join(lines)


def give_up(warehouse, *keys, source="raw"):
    ids = [id for id, key in warehouse.rows("select id, key::json->>'id' from bad") if key and int(key) in keys]
    return dismiss(warehouse.destination, source, BadRecordFilter(ids=ids), dry_run=False)


def standing(warehouse, source="raw"):
    return [failure.stream for failure in standing_failures(warehouse.destination, source)]


@pytest.mark.parametrize("way", ["replay", "supersede", "dismiss", "replace"])
def test_later_runs_load_and_fail_until_it_is_mended(warehouse, way):
    assert warehouse.load(records([1], [2]), **limit(0)).exit == 3
    later = warehouse.load(records([3]) + '\nSTATE {"at":3}', **limit(0))
    assert (later.exit, later.states, warehouse.column("select id from t order by id")) == (3, [{"at": 3}], [1, 3])
    assert "1 of 2 records were bad" in later.said and "dismiss raw --to URL --dataset raw" in later.said
    if way == "replay":
        warehouse.replay()
    elif way == "dismiss":
        give_up(warehouse, 2)
    write = "replace" if way == "replace" else "merge"
    assert warehouse.load(records([2 if way == "supersede" else 4]), write=write, **limit(0)).exit == 0
    assert standing(warehouse) == []


@pytest.mark.parametrize("max_bad", [1, "25%"])
def test_only_the_failed_runs_records_count_against_the_limit_that_it_had(warehouse, max_bad):
    assert warehouse.load(records([1, 2, 3], [4]), **limit(max_bad)).exit == 0
    assert warehouse.load(records([5], [6, 7, 8]), **limit(max_bad)).exit == 3
    assert warehouse.load(records(range(10, 100), [9]), **limit("none")).exit == 3
    give_up(warehouse, 6)
    assert standing(warehouse) == ["t"]
    give_up(warehouse, 7)
    assert warehouse.load(records(), **limit(0)).exit == 0


def test_a_second_failure_hides_neither(warehouse):
    warehouse.load(records([1], [2]), **limit(0))
    warehouse.load(records([3], [4, 5]), **limit(1))
    assert warehouse.load(records([4, 5]), **limit(1)).exit == 3
    assert warehouse.load(records([2]), **limit(1)).exit == 0


@pytest.mark.parametrize("write", ["merge", "replace"])
@pytest.mark.parametrize("checkpoint", ["", '\nSTATE {"bookmarks":{"t":1}}'])
def test_a_dismissed_record_that_comes_again_fails_nothing_but_another_does(warehouse, write, checkpoint):
    settings = {"write": write, "checkpoint": {"rows": 1}, **limit(0)}
    warehouse.load(records([1], [2]), **settings)
    give_up(warehouse, 2)
    assert warehouse.load(records([1, 3], [2]) + checkpoint, **settings).exit == 0
    assert warehouse.column("select id from t order by id") == [1, 3]
    assert warehouse.load(records([1, 3], [2, 4]) + checkpoint, **settings).exit == 3
    assert standing(warehouse) == ["t"]
    give_up(warehouse, 4)
    assert standing(warehouse) == []


def test_a_run_that_is_cut_short_is_judged_on_what_it_committed(warehouse):
    cut = records([1], [2]) + '\nSTATE {"at":2}\n{"type":"REC<CUT>'
    assert warehouse.load(cut, **limit(0)).exit == 1
    assert warehouse.load(records([3]), **limit(0)).exit == 3


def test_a_share_that_is_too_high_only_at_a_checkpoint_fails_nothing(warehouse):
    run = records(bad=[1]) + '\nSTATE {"at":1}\n' + records([2, 3])
    assert warehouse.load(run, checkpoint={"rows": 1}, **limit("50%")).exit == 0
    assert standing(warehouse) == []


def test_a_failure_is_its_streams_alone_and_outlasts_retention(warehouse):
    source, settings = Source(warehouse), {"bad_records": {"retention_days": 1}, "write": "merge", **limit(1)}
    bad = [f'RECORD {stream} {{"id":{id},"v":"x"}}' for stream, id in ("a2", "b2", "a3")]
    source.sync(sends("a", 1), sends("b", 1), *bad, **settings)
    warehouse.execute("update raw._tapgate_bad_records set rejected_at = now() - interval 2 day")
    assert source.sync(sends("b", 4), only=["b"], **settings).error is None
    assert source.sync(sends("a"), sends("b"), **settings).error.exit_code == 3
    assert warehouse.column("select stream from bad") == ["a", "a"]


def test_lines_of_no_stream_fail_every_stream(warehouse):
    source = Source(warehouse)
    source.sync(sends("a", 1), "oops", only=["a"], **limit(0))
    assert "1 of 2 lines were not messages" in str(source.sync(sends("b", 1), only=["b"], **limit(0)).error)
    give_up(warehouse, source="s")
    assert source.sync(sends("b", 1), **limit(0)).error is None


def test_a_stop_holds_until_its_own_stream_is_read_to_its_end(warehouse):
    source, settings = Source(warehouse), {"contract": "freeze-and-raise", "bad_records": {"retention_days": 1}}
    source.sync(sends("a"), 'RECORD a {"id":1,"v":"x"}', sends("b", 1, 2), **settings)
    warehouse.execute("update raw._tapgate_bad_records set rejected_at = now() - interval 2 day")
    assert source.sync(sends("b", 1, 2, 3), only=["b"], **settings).error is None
    source.sync(sends("a", 5), 'STATE {"bookmarks":{"a":5}}', exit=1)
    assert standing(warehouse, "s") == ["a"]
    assert source.sync(sends("a"), sends("b", 1, 2, 3)).error is None
    assert standing(warehouse, "s") == []


@pytest.mark.parametrize(("later", "exit"), [(False, 3), (True, 0)])
def test_a_dataset_that_remembers_no_failures_goes_by_each_streams_last_run(warehouse, later, exit):
    warehouse.load(records([1, 2], [3]), **limit("40%"))
    warehouse.load(records([4], [5, 6]), **limit("40%"))
    if later:
        warehouse.load(records([7]))
    warehouse.execute("""update raw._tapgate_state set facts = json_merge_patch(facts, '{"contracts": null}')""")
    assert [warehouse.load(records([8])).exit for _ in range(2)] == [exit, exit]
    assert warehouse.load(records([5])).exit == 0
