"""A load commits whole or not at all, once, and never on top of another run's state."""

import io
from itertools import count
from unittest import mock

import pytest

from support.destinations.faults import failing_at_the_end, failing_from, losing_the_answer
from support.warehouse import messages
from tapgate.core.errors import DestinationError, TransientError
from tapgate.pipeline.plan import SelectedStreams

SCHEMA = 'SCHEMA t ["id"] {"id":{"type":"integer"}}'
FIRST = f'{SCHEMA}\nRECORD t {{"id":1}}\nSTATE 1'
SECOND = f'{SCHEMA}\nRECORD t {{"id":2,"new":1}}\nRECORD t {{}}\nRECORD u {{"id":3}}\nSTATE 2'
RETYPED = 'SCHEMA t ["id"] {"id":{"type":"string"}}\nRECORD t {"id":"a"}\nSTATE 2'


def stored(dataset):
    tables = {name: dataset.column(f"select id from {name} order by id") for name in dataset.rows("TABLES")}
    return tables, dataset.column("select count(*) from bad"), dataset.column("select state from _tapgate_state")


BEFORE = ({"t": [1]}, [0], ["1"])
AFTER = ({"t": [1, 2], "u": [3]}, [1], ["2"])


def refresh(dataset, run, **config):
    dataset.forget_copy()
    return dataset.run([messages(run)], SelectedStreams(full_refresh=True), **config)


def test_a_failure_at_any_step_stores_nothing_and_needs_no_repair(dataset):
    dataset.load(FIRST)
    for number in count():
        with failing_from(dataset, number) as failed:
            outcome = dataset.load(SECOND)
        if outcome.exit == 0:
            break
        assert (outcome.exit, outcome.states, stored(dataset)) == (1, [], BEFORE), failed
        assert "The connection was lost" in outcome.said
    assert number > 1
    assert stored(dataset) == AFTER


def test_what_a_failed_commit_left_does_not_bind_the_next(dataset):
    dataset.load(FIRST)
    with failing_at_the_end(dataset):
        assert dataset.load(SECOND).exit == 1
    assert stored(dataset) == BEFORE
    assert dataset.load(SECOND.replace('"new":1', '"new":"x"').replace('"id":3', '"id":"y"')).exit == 0
    assert (dataset.column("select new from t where id = 2"), dataset.column("select id from u")) == (["x"], ["y"])
    internal = {f"_tapgate_{name}" for name in ("state", "tables", "loads", "bad_records", "notes")}
    assert set(dataset.backend.table_names(dataset.destination)) - internal == {"t", "u"}


@pytest.mark.parametrize("error", [DestinationError, TransientError])
def test_a_commit_whose_answer_is_lost_counts_once(dataset, error):
    dataset.load('RECORD t {"id":1}')
    with losing_the_answer(dataset, error) as failed:
        outcome = dataset.load('RECORD t {"id":3}\nSTATE 1')
    assert (outcome.exit, outcome.states, outcome.report.streams["t"].written, len(failed)) == (0, [1], 1, 1)
    assert dataset.backend.ids_in(dataset.destination, "t") == [1, 3]


def test_a_load_given_twice_lands_once(dataset):
    commit = dataset.destination.commit
    with mock.patch.object(dataset.destination, "commit", lambda load: commit(load) and commit(load)):
        assert dataset.load('RECORD t {"id":1}').report.streams["t"].written == 1
    assert dataset.backend.ids_in(dataset.destination, "t") == [1]


@pytest.mark.parametrize("first_ever", [True, False])
def test_of_two_runs_on_one_state_only_the_first_to_commit_does(dataset, first_ever):
    class Overtaken(io.BytesIO):
        def read(self, size):
            if not self.tell():
                assert dataset.load(FIRST).exit == 0
            return super().read(size)

    if not first_ever:
        dataset.load(SCHEMA)
    outcome = dataset.load(Overtaken(messages(SECOND)))
    assert (outcome.exit, outcome.states, stored(dataset)) == (1, [], BEFORE)
    assert "Another run" in outcome.said


def test_a_rebuild_is_whole_or_not_at_all(dataset):
    dataset.load(FIRST)
    with failing_at_the_end(dataset):
        assert refresh(dataset, RETYPED).error
    assert stored(dataset) == BEFORE
    assert not refresh(dataset, RETYPED).error
    assert dataset.backend.ids_in(dataset.destination, "t") == ["a"]

    # As if killed just after the commit has landed.
    with losing_the_answer(dataset, for_good=True):
        refresh(dataset, FIRST)
    assert stored(dataset) == BEFORE
    assert dataset.load(SECOND).exit == 0
    assert dataset.backend.ids_in(dataset.destination, "t") == [1, 2]


def test_a_table_has_one_owner(dataset):
    dataset.load(FIRST)
    dataset.backend.make_table(dataset.destination, "theirs")
    assert "belongs to the source 'raw'" in dataset.load(SECOND, source="other").said
    assert "not one that Tapgate loads" in dataset.load('RECORD theirs {"id":1}').said
    assert dataset.load(FIRST, source="other", streams={"t": {"table": "Other T"}}).exit == 0
    assert [dataset.backend.ids_in(dataset.destination, name) for name in ("t", "theirs", "other_t")] == [[1], [7], [1]]


def test_a_table_that_someone_makes_during_the_run_is_left_alone(dataset):
    class Overtaken(io.BytesIO):
        def read(self, size):
            if not self.tell():
                dataset.backend.make_table(dataset.destination, "t")
            return super().read(size)

    outcome = dataset.load(Overtaken(messages(FIRST)))
    assert (outcome.exit, outcome.states, dataset.backend.ids_in(dataset.destination, "t")) == (1, [], [7])


def test_a_dropped_table_is_known_as_dropped_until_a_commit_lands(dataset):
    dataset.load(FIRST)
    dataset.backend.drop_table(dataset.destination, "t")
    with failing_at_the_end(dataset):
        dataset.load(FIRST)
    assert dataset.destination.read_source("raw").dropped == {"t"}
    assert "was dropped" in dataset.load(FIRST).said
    assert stored(dataset) == BEFORE
