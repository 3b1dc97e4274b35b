"""Which keys move between a stream's tables, and where that cannot be known."""

import random

import pytest

from destinations.test_one_row import BY_KIND, GONE, LIVE, as_the_release_left_it, run
from support.seeds import seeds
from support.warehouse import batch_of
from tapgate.core.events import StreamSchema

A, B = {"id": 1, "kind": "a"}, {"id": 1, "kind": "b"}


def live(warehouse, columns="id"):
    tables = [name for name in warehouse.rows("TABLES") if name.startswith("t_")]
    return sorted(
        [name, *row] for name in tables for row in warehouse.rows(f"select {columns} from {name} where {LIVE}")
    )


def topic(warehouse, *records, **config):
    """A message's key is the table's key, and nothing says that it is unique among all kinds of message."""
    events = [StreamSchema("t", {}, ("id",), 1), batch_of("t", records, schema_id=[1] * len(records))]
    return warehouse.run(events, route=BY_KIND, **config)


@seeds(4)
def test_each_key_ends_in_the_table_of_its_last_record_wherever_checkpoints_fall(warehouse, seed):
    chance, expected = random.Random(seed), {}
    config = {"route": BY_KIND, "deletes": ["soft", "hard"][seed % 2], "checkpoint": {"rows": 1}}
    warehouse.load(run({"id": 0, "kind": "a"}, {"id": 0, **GONE}), **config)
    for _ in range(2):
        lines = [run()]
        for n in range(30):
            record = {"id": chance.randrange(6), "kind": chance.choice("abc"), "n": n}
            record = chance.choice([record, record, record, record | GONE, {"id": record["id"], **GONE}])
            expected[record["id"]] = record
            lines += [run(record).split("\n")[1], *[f"STATE {n}"] * (chance.random() < 0.08)]
        report = warehouse.load("\n".join(lines), **config).report.streams["t"]
        assert (report.kept_aside, report.written >= 0, report.superseded >= 0) == (0, True, True)
        rows = [[f"t_{row['kind']}", id, row["n"]] for id, row in expected.items() if "_sdc_deleted_at" not in row]
        assert live(warehouse, "id, n") == sorted(rows)


def test_different_kinds_of_message_may_share_a_key(warehouse):
    for _ in range(2):
        assert not topic(warehouse, A | {"name": "Ann"}, B | {"total": 5}, {"id": 2, "kind": "b"}).error
    assert not topic(warehouse, {"id": 2, **GONE}).error
    assert live(warehouse) == [["t_a", 1], ["t_b", 1]]
    assert "a key in both t_a and t_b" in str(topic(warehouse, {"id": 1, **GONE}).error)


@pytest.mark.parametrize(("scope", "rows"), [("stream", [["t_b", 1]]), ("table", [["t_a", 1], ["t_b", 1]])])
def test_messages_that_look_alike_need_a_choice_once_a_key_is_in_two_tables(warehouse, scope, rows):
    assert not topic(warehouse, A, {"id": 2, "kind": "b"}, {"id": 2, **GONE}).error
    error = str(topic(warehouse, B).error)
    assert "`key_scope: stream`" in error and "`key_scope: table`" in error and live(warehouse) == [["t_a", 1]]
    assert not topic(warehouse, B, key_scope=scope).error
    assert live(warehouse) == rows


@pytest.mark.parametrize("rows", [1, 1000])
def test_only_the_stream_in_doubt_stops(warehouse, rows):
    lines = 'RECORD t {"id":1,"kind":"a"}\nRECORD t {"id":1,"kind":"b"}\nRECORD u {"id":7}\n'
    streams = {"t": {"route": BY_KIND, "keys": ["id"]}}
    outcome = warehouse.load(lines + 'STATE {"bookmarks":{"t":1,"u":1}}', streams=streams, checkpoint={"rows": rows})
    assert (outcome.exit, outcome.states[-1], warehouse.rows("TABLES")) == (2, {"bookmarks": {"u": 1}}, ["u"])


def test_a_key_that_the_release_stored_in_two_tables_needs_a_choice(warehouse):
    warehouse.load(run(A, B), route=BY_KIND, key_scope="table")
    as_the_release_left_it(warehouse)
    outcome = warehouse.load(run(), route=BY_KIND)
    assert (outcome.exit, "where earlier runs stored them" in outcome.said, len(live(warehouse))) == (2, True, 2)
    assert warehouse.load(run(), route=BY_KIND, key_scope="stream").exit == 0
    assert live(warehouse) == [["t_b", 1]]


def test_a_partial_record_does_not_move_without_its_values(warehouse):
    keep = {"route": BY_KIND, "missing_fields": "keep"}
    warehouse.load(run(A | {"n": 5}), **keep)
    assert "lack fields" in warehouse.load(run(B), **keep).said
    assert warehouse.load(run(B | {"n": 5, "items": None}, B), **keep).exit == 0
    assert live(warehouse, "n") == [["t_b", 5]]


def test_a_record_in_another_table_supersedes_a_kept_one_and_a_replay_moves_its_row(warehouse):
    frozen = {"route": BY_KIND, "contract": {"types": "freeze-and-discard"}}
    warehouse.load(run({"id": 2, "kind": "a"}, {"id": 3, "kind": "b"}, A | {"n": "x"}), **frozen)
    warehouse.load(run(B, {"id": 2, "kind": "b", "n": "x"}), **frozen)
    assert live(warehouse) == [["t_a", 2], ["t_b", 1], ["t_b", 3]]
    warehouse.replay(route=BY_KIND)
    assert warehouse.column("select status from bad order by _tapgate_sequence") == ["superseded", "replayed"]
    assert live(warehouse) == [["t_b", 1], ["t_b", 2], ["t_b", 3]]


def test_a_delete_that_was_kept_for_lack_of_a_table_is_replayed(warehouse):
    warehouse.load(run({"id": 2, "kind": "a"}, B, {"id": 1, **GONE}), route=BY_KIND, key_scope="table")
    assert warehouse.replay(route=BY_KIND).streams["t"].replayed == 1
    assert live(warehouse) == [["t_a", 2]]


def test_a_key_moves_between_tables_that_give_it_different_types(warehouse):
    warehouse.load(run(A), route=BY_KIND)
    as_text = run({"id": "1", "kind": "b"}, {"id": "x", "kind": "b"}).replace('"integer"', '"string"', 1)
    assert warehouse.load(as_text, route=BY_KIND).exit == 0
    assert live(warehouse) == [["t_b", "1"], ["t_b", "x"]]
