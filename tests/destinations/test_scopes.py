import pytest

from support.destinations.backend import backends_with
from support.warehouse import messages
from tapgate.contracts.context import StreamPlan
from tapgate.core.events import Complete, StreamSchema
from tapgate.core.scopes import Range, Values, parse_range
from tapgate.pipeline.plan import SelectedStreams
from tapgate.pipeline.scopes import for_range


def days(keys, *rows):
    fields = '{"id":{"type":"integer"},"day":{"type":"string","format":"date"},"n":{"type":"integer"}}'
    schema = f"SCHEMA t {keys} {fields}"
    return "\n".join([schema, *(f'RECORD t {{"id":{id},"day":"2024-01-0{id}","n":{n}}}' for id, n in rows)])


def sync_range(dataset, text, run, **config):
    selected_streams = SelectedStreams({"t": StreamPlan("t", dataset.settings(**config).of("t"))}, selected=["t"])
    return dataset.run([messages(run)], for_range(selected_streams, parse_range(text), dataset.destination), **config)


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
@pytest.mark.parametrize(
    ("keys", "text", "config", "live", "stored"),
    [
        ('["id"]', "day=2024-01-02..2024-01-05", {}, [[1, 0], [2, 1], [4, 0], [6, 0]], 5),
        ('["id"]', "id=..5", {"deletes": "hard"}, [[2, 1], [4, 0], [6, 0]], 3),
        ("[]", "id=2..", {"write": "replace"}, [[1, 0], [2, 1]], 2),
    ],
)
def test_a_range_is_made_equal_and_the_rest_is_left(dataset, keys, text, config, live, stored):
    config |= {"contract": {"types": "freeze-and-discard"}}
    first = days(keys, (1, 0), (2, 0), (3, '"x"'), (4, 0), (5, 0), (6, 0))
    dataset.load(first + '\nSTATE {"bookmarks":{"t":1}}', **config)
    assert not sync_range(dataset, text, days(keys, (2, 1), (4, '"x"')), **config).error
    assert dataset.rows("select id, n from t where _sdc_deleted_at is null order by id") == live
    assert dataset.rows("select count(*), (select state from _tapgate_state) from t") == [
        [stored, '{"bookmarks":{"t":1}}']
    ]

    dataset.replay(**config | {"contract": "evolve"})
    assert dataset.column("select status from bad order by _tapgate_sequence") == ["superseded", "replayed"]


@pytest.mark.parametrize("dataset", ["duckdb"], indirect=True)
def test_a_date_as_the_end_of_a_range_of_timestamps_takes_in_that_days_rows_and_bad_records(dataset):
    def noons(*rows):
        return days('["id"]', *rows).replace('"date"', '"date-time"').replace('","n":', 'T12:00:00Z","n":')

    config = {"contract": {"types": "freeze-and-discard"}}
    bad = 'RECORD t {"id":9,"day":"2024-01-02T13:00:00Z","n":"x"}'
    dataset.load(noons((1, 0), (2, 0), (3, 0)) + f"\n{bad}", **config)
    assert not sync_range(dataset, "day=..2024-01-02", noons((1, 1)), **config).error
    dataset.replay(contract="evolve")
    assert dataset.rows("select id, n from t where _sdc_deleted_at is null order by id") == [[1, 1], [3, 0]]
    assert dataset.column("select status from bad") == ["superseded"]


@pytest.mark.parametrize("dataset", ["duckdb"], indirect=True)
@pytest.mark.parametrize(
    ("text", "config", "words"),
    [
        ("dya=1..", {}, "no number, date or timestamp column"),
        ("day=yesterday..", {}, "is no value of the date column"),
        ("id=1..", {"contract": {"types": "freeze-and-discard", "max_bad": 0}}, "past `max_bad"),
    ],
)
def test_a_range_that_fails_changes_no_row(dataset, text, config, words):
    dataset.load(days("[]", (1, 0)))
    assert words in str(sync_range(dataset, text, days("[]", (2, 1), (3, '"x"')), **config).error)
    assert dataset.rows("select id, n from t") == [[1, 0]]


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
@pytest.mark.parametrize(
    ("scope", "live", "statuses"),
    [
        (Range("day", "2024-01-03", None), [[1, 0], [2, 0], [4, 1], [7, 0]], ["superseded", "kept"]),
        (Range("day", "2024-01-04", None, or_null=True), [[1, 0], [2, 0], [4, 1]], ["kept", "superseded"]),
        (Values("id", ("1", "3", "4")), [[2, 0], [4, 1], [5, 0], [7, 0]], ["superseded", "kept"]),
        (Range("id", "2", "3", without_high=True), [[1, 0], [4, 0], [4, 1], [5, 0], [7, 0]], ["kept", "kept"]),
        (Values("day", (), or_null=True), [[1, 0], [2, 0], [4, 0], [4, 1], [5, 0]], ["kept", "superseded"]),
        (
            Values("id", ("2",), all_but=True, inside=Range("day", None, "2024-01-04")),
            [[2, 0], [4, 1], [5, 0], [7, 0]],
            ["superseded", "kept"],
        ),
    ],
)
def test_a_scope_that_a_source_completes_replaces_its_rows_and_bad_records(dataset, scope, live, statuses):
    config = {"contract": {"types": "freeze-and-discard"}}
    no_day = '\nRECORD t {"id":7,"n":0}\nRECORD t {"id":8,"n":"x"}'
    dataset.load(days("[]", (1, 0), (2, 0), (3, '"x"'), (4, 0), (5, 0)) + no_day, **config)
    assert not dataset.run([messages(days("[]", (4, 1))), Complete("t", scope)], **config).error
    assert dataset.rows("select id, n from t order by id, n") == live
    assert dataset.column("select status from bad order by _tapgate_sequence") == statuses


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
def test_a_field_that_its_source_has_dropped_becomes_null_with_its_variants(dataset):
    dataset.load(days('["id"]', (1, 0), (2, '"x"')))
    without = StreamSchema("t", {"properties": {"id": {"type": "integer"}}}, ("id",), dropped=("n",))
    assert not dataset.run([without]).error
    assert dataset.rows("select id, n, n__v_string from t order by id") == [[1, None, None], [2, None, None]]
