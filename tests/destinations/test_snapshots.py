"""A snapshot waits in a shadow table, outlasts its run there, and shows all at once."""

import json

import pytest

from support.snapshots import PartedSource
from tapgate.core.errors import SourceError
from tapgate.core.stored import SHADOW_PREFIX
from tapgate.pipeline.stored import reset_state

ONCE = pytest.mark.parametrize("dataset", ["duckdb"], indirect=True)
LIVE = "select id, n from t where _sdc_deleted_at is null order by all"


def parts(*ids, n=0):
    return [[{"id": id, "n": n, "tags": [str(id)]} for id in part] for part in ids]


def source_of(dataset, *ids, **settings):
    source = PartedSource(dataset, **settings)
    source.tables["t"] = parts(*ids)
    return source


def shadows(dataset):
    return [name for name in dataset.backend.table_names(dataset.destination) if name.startswith(SHADOW_PREFIX)]


def test_a_first_snapshot_resumes_and_shows_only_when_it_is_whole(dataset):
    source = source_of(dataset, [1, 2], [3], [4, 5])
    source.tables["t"][0][0]["n"] = "x"  # grows the table in a run that never makes it
    assert source.sync(dies_after=2).streams["t"].written == 3
    assert dataset.rows("TABLES") == [] and dataset.column("select state from _tapgate_state") == ['{"bookmarks":{}}']
    assert len(shadows(dataset)) == 1

    source.changes = [{"id": 2, "n": 7}, {"id": 3, "_sdc_deleted_at": "2024-01-01T00:00:00Z"}, {"id": 6, "n": 7}]
    report = source.sync().streams["t"]
    assert (source.sent, report.read, report.table_rows) == (5, 5, 6)
    assert dataset.rows(LIVE) == [[1, None], [2, 7], [4, 0], [5, 0], [6, 7]]
    assert dataset.rows("select n__v_string, tags from t where id = 1") == [["x", ["1"]]]
    assert not shadows(dataset)


def test_readers_have_the_old_table_until_then_and_changed_parts_are_read_again(dataset):
    source = source_of(dataset, [1, 9], write="replace", contract={"types": "freeze-and-discard"})
    source.sync()
    source.tables["t"] = parts([1, 2], [3, 4], [5], [6], n=1)
    source.tables["t"][0][1]["n"] = source.tables["t"][1][1]["n"] = "x\0"
    source.sync(dies_after=3)
    assert dataset.rows(LIVE) == [[1, 0], [9, 0]] and dataset.rows("from bad") == []

    source.tables["t"][1] = parts([3], n=2)[0]
    source.changes = [{"id": 5, "n": 7}]
    source.sync()
    assert source.sent == 3
    assert dataset.rows(LIVE) == [[1, 1], [3, 2], [5, 7], [6, 1]]
    ((record, status),) = dataset.rows("select record, status from bad")
    assert (json.loads(record)["id"], json.loads(record)["n"], status) == (2, "x\0", "kept")
    assert not shadows(dataset)


@pytest.mark.parametrize("dataset", ["duckdb", "parquet"], indirect=True)
@pytest.mark.parametrize("settings", [{}, {"nesting": "tables"}, {"route": {"table": "t"}}, {"missing_fields": "keep"}])
def test_a_table_that_is_read_anew_is_merged_at_once(dataset, settings):
    source = source_of(dataset, [1, 2], **settings)
    source.version = 1
    source.sync()
    source.tables["t"], source.version = [[{"id": 1}], *parts([3], [4], n=1)], 2
    source.sync(dies_after=2)
    assert dataset.rows(LIVE) == [[1, 0], [2, 0]]
    source.sync()
    assert source.sent == 1
    assert dataset.rows(LIVE) == [[1, 0 if "missing_fields" in settings else None], [3, 1], [4, 1]]
    assert dataset.column("select id from t where _sdc_deleted_at is not null") == [2]


@pytest.mark.parametrize("dataset", ["duckdb", "postgres"], indirect=True)
def test_the_next_sync_finishes_an_interrupted_refresh_of_all_its_streams(dataset):
    source = source_of(dataset, [1], [2], write="append")
    source.tables |= {"u": parts([1], [2]), "v": parts([1])}
    source.sync()
    source.sync()
    source.sync(dies_after=3, full_refresh=True)
    counts = "select (select count(*) from t), (select count(*) from u), (select count(*) from v)"
    assert dataset.rows(counts) == [[4, 4, 2]]
    source.sync()
    assert (source.sent, dataset.rows(counts), shadows(dataset)) == (2, [[2, 2, 1]], [])


@ONCE
@pytest.mark.parametrize(("is_asked_again", "sent", "rows"), [(True, 1, 2), (False, 2, 4)])
def test_a_refresh_that_has_failed_goes_on_only_when_asked(dataset, is_asked_again, sent, rows):
    source = source_of(dataset, [1], [2], write="append")
    source.sync()
    source.sync(dies_after=1, error=SourceError, full_refresh=True)
    source.sync(full_refresh=is_asked_again)
    assert (source.sent, dataset.column("select count(*) from t"), shadows(dataset)) == (sent, [rows], [])


@ONCE
def test_a_new_mask_drops_the_shadow_before_anything_is_read(dataset):
    source = source_of(dataset, [1], [2])
    source.sync(dies_after=1)
    source.settings["transforms"] = [{"field": "n", "type": "SET-NULL"}]
    source.sync(dies_after=0)
    assert not shadows(dataset)
    source.sync()
    assert dataset.rows(LIVE) == [[1, None], [2, None]]


@ONCE
@pytest.mark.parametrize("how", ["reset", "deselected", "dropped"])
def test_a_snapshot_that_is_given_up_leaves_nothing(dataset, how):
    source = source_of(dataset, [1], [2])
    source.sync(dies_after=1)
    if how == "reset":
        reset_state(dataset.destination, "raw", ["t"])
    elif how == "dropped":
        dataset.backend.drop_table(dataset.destination, *shadows(dataset))
    else:
        source.tables = {"u": parts([1], [2])}
    source.sync()
    assert (source.sent, shadows(dataset)) == (2, [])


@ONCE
def test_keys_that_repeat_across_parts_are_merged(dataset):
    source = PartedSource(dataset)
    source.tables["t"], source.unique = [*parts([1, 2]), *parts([2], [3], n=1)], ()
    source.sync(dies_after=2)
    source.sync()
    assert dataset.rows(LIVE) == [[1, 0], [2, 1], [3, 1]]


@ONCE
def test_max_bad_counts_the_whole_snapshot_and_cancels_its_swap(dataset):
    source = source_of(dataset, [9], write="replace", contract={"types": "freeze-and-discard", "max_bad": 1})
    source.sync()
    source.tables["t"] = [[{"id": id, "n": "x"}, {"id": -id}] for id in (1, 2)]
    source.sync(dies_after=1)
    with pytest.raises(AssertionError, match="2 of 4 records are bad"):
        source.sync(error=Exception)
    assert (dataset.rows(LIVE), shadows(dataset)) == ([[9, 0]], [])


@ONCE
def test_a_trimmed_record_of_an_earlier_run_replays_into_its_own_row(dataset):
    source = source_of(dataset, [1], [2], keys=[], contract={"types": "freeze-and-trim"})
    source.tables["t"][0][0]["n"] = "x"
    source.sync(dies_after=1)
    source.sync()
    assert dataset.rows("select id from t semi join bad using (_tapgate_sequence)") == [[1]]


@ONCE
def test_a_contract_that_can_stop_resumes_too(dataset):
    source = source_of(dataset, [1], [2], contract="freeze-and-raise")
    source.sync(dies_after=1)
    source.sync()
    assert (source.sent, dataset.rows(LIVE)) == (1, [[1, 0], [2, 0]])


@ONCE
@pytest.mark.parametrize("settings", [{}, {"nesting": "flatten"}])
def test_a_shadow_that_has_lost_rows_is_not_swapped_in(dataset, settings):
    source = source_of(dataset, [1, 2], [3], **settings)
    source.sync(dies_after=1)
    dataset.execute(f"delete from {dataset.destination.dataset}.{shadows(dataset)[0]} where id = 1")
    with pytest.raises(AssertionError, match="to have them read again"):
        source.sync(error=Exception)
    assert dataset.rows("TABLES") == []


@pytest.mark.parametrize("dataset", ["postgres"], indirect=True)
def test_in_postgres_only_its_owner_sees_into_a_shadow_and_the_table_keeps_its_grants(dataset):
    def run(sql):
        return dataset.backend.run(dataset.destination, sql)

    reader = schema = dataset.destination.dataset
    run(f"create role {reader}; grant usage on schema {schema} to {reader}")
    run(f"alter default privileges in schema {schema} grant select on tables to {reader}")
    source = source_of(dataset, [1], [2], write="replace")
    source.sync(dies_after=1)
    assert run(f"set role {reader}; select id from {shadows(dataset)[0]}") == []
    source.sync()
    run("create view v as select id from t")
    assert run(f"set role {reader}; select id from t order by id") == [(1,), (2,)]
    assert run("select count(*) from pg_indexes where schemaname = current_schema and tablename = 't'") == [(1,)]

    source.tables["t"] = parts([3], [4])
    source.sync()
    assert run(f"set role {reader}; select id from v order by id") == [(3,), (4,)]


@ONCE
@pytest.mark.parametrize("write", ["merge", "history"])
def test_rows_that_a_new_snapshot_lacks_go_as_it_shows_though_the_run_breaks_off(dataset, write):
    source = source_of(dataset, [1, 2], write=write)
    source.tables["u"], source.version = parts([1], [2]), 1
    source.sync()
    source.tables["t"], source.version = parts([1], [3], n=1), 2
    live = "select id, n from t where _sdc_deleted_at is null" + " and _tapgate_valid_to is null" * (write == "history")
    for dies_after in (3, None):  # first within `u`
        source.sync(dies_after)
        assert dataset.rows(f"{live} order by all") == [[1, 1], [3, 1]]
