"""The check by column stores what a verdict on each record would, however the input is cut."""

import json
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import duckdb
import numpy as np
import pytest

from support.seeds import seeds
from support.streams import Generator
from support.warehouse import Warehouse
from tapgate.contracts import check
from tapgate.contracts.shape import Shape
from tapgate.core.capabilities import Capabilities
from tapgate.core.load import SEQUENCE, Written
from tapgate.core.stored import StoredSource
from tapgate.formats.batches import values_of
from tapgate.pipeline import staging, table, target
from tapgate.schema.names import Naming
from tapgate.sources.singer import reader


def stored(warehouse):
    """Every table's types and rows, less what names the load or its time."""
    tables = {}
    with duckdb.connect(warehouse.path, read_only=True) as db:
        for name in [*warehouse.rows("TABLES"), "_tapgate_bad_records"]:
            varying = {"_tapgate_load_id", "load_id", "rejected_at"} | ({"id"} if name.startswith("_") else set())
            types = {row[0]: row[1] for row in db.execute(f"describe raw.{name}").fetchall() if row[0] not in varying}
            columns = [f'"{c}" is null' if c == "_sdc_deleted_at" else f'"{c}"::varchar' for c in types]
            rows = db.execute(f"select {', '.join(columns)} from raw.{name} order by _tapgate_sequence").fetchall()
            tables[name] = types, [dict(zip(types, row, strict=True)) for row in rows]
    return tables


def counts(outcome):
    return {
        name: (s.read, s.written + s.superseded, s.kept_aside, s.trimmed, s.breaches, s.approximated)
        for name, s in outcome.report.streams.items()
    }


def load_all(folder, runs, settings):
    warehouse = Warehouse(folder)
    outcomes = [warehouse.load(run, **settings) for run in runs]
    assert [outcome.exit for outcome in outcomes] == [0] * len(runs), [outcome.said for outcome in outcomes]
    return stored(warehouse), list(map(counts, outcomes))


def assert_same(one, other):
    """Piece by piece, so that a failure shows the row."""
    (tables, counted), (other_tables, other_counted) = one, other
    assert tables.keys() == other_tables.keys()
    for name, (types, rows) in tables.items():
        assert types == other_tables[name][0]
        for row, other_row in zip(rows, other_tables[name][1], strict=True):
            assert row == other_row
    assert counted == other_counted


def make_runs(seed, keys):
    generator = Generator(seed)
    streams = {name: generator.rng.choice(keys) for name in ("t", "u")}
    return [generator.run(streams, version) for version in (1, 2)], generator.settings()


@contextmanager
def small_steps():
    """So that batches are cut, and fitted again, in the middle of a run."""
    with (
        mock.patch.object(target, "_BLOCK_BYTES", 500),
        mock.patch.multiple(reader, BATCH_BYTES=4000, _PACK_RECORDS=2),
        mock.patch.multiple(check, _FEWEST_VERDICTS=1, _MOST_VERDICTS=9, SAMPLES=0),
    ):
        yield


def record_by_record():
    def judge_each(batch, records):
        verdicts = list(enumerate(map(records.judge, values_of(batch))))
        yield check.Checked({}, np.arange(0), Counter(), verdicts, 0)

    return mock.patch.object(table, "check", judge_each)


@seeds(8)
def test_columns_and_records_store_the_same(tmp_path, seed):
    runs, settings = make_runs(seed, [["id"], ["id"], [], None])
    with small_steps():
        by_column = load_all(tmp_path / "by_column", runs, settings)
    with record_by_record():
        by_record = load_all(tmp_path / "by_record", runs, settings)
    assert_same(by_column, by_record)


class Recorder:
    """Keeps what a destination is given. Without a database, many more seeds fit in the same time."""

    label = dataset = "recorder"
    naming = Naming()

    def __init__(self, null_items=True):
        self.capabilities = Capabilities(null_items=null_items, holds_rows=False)
        self.given = []
        self._filled = set()
        self._stored = StoredSource()

    def read_source(self, source):
        return self._stored

    def count_bad_records(self, source, which):
        return []

    def commit(self, load):
        for part in load.tables:
            rows = [row for batch in part.rows.batches() for row in batch.to_pylist()]
            for row in sorted(rows, key=lambda row: row[SEQUENCE]):
                mask = row.pop("_tapgate_present")
                # Until a column has had a value, setting it to null is the same as leaving it.
                self._filled |= {(part.table.name, name) for name, value in row.items() if value is not None}
                flags = zip(part.table.row.fields, mask or "", strict=False)
                set_fields = {
                    (part.table.name, field.name) for field, flag in flags if flag == "1" and not field.variant
                }
                self.given.append((repr(row), mask and set_fields & self._filled))
            self.given.append((part.table, part.ops))
        self.given += [row for batch in load.bad_records.batches() for row in batch.to_pylist()]
        tables = {part.table.stream: part.table for part in load.tables}
        self._stored = StoredSource(load.revision + 1, load.state, load.next_sequence, load.facts, tables)
        return {rows.id: Written(rows.count) for rows in load.streams}


@seeds(120)
def test_columns_and_records_commit_the_same(warehouse, seed):
    runs, settings = make_runs(1000 + seed, [["id"], ["id"], [], None])
    results = []
    for path in (small_steps, record_by_record):
        warehouse.destination = recorder = Recorder(null_items=seed % 3 > 0)
        with path():
            outcomes = [warehouse.load(run, **settings) for run in runs]
        assert all(outcome.exit == 0 or "all its records are bad" in outcome.said for outcome in outcomes)
        warnings = [sorted(stream.warnings) for outcome in outcomes for stream in outcome.report.streams.values()]
        bad = sorted((row for row in recorder.given if isinstance(row, dict)), key=lambda row: row[SEQUENCE])
        results.append(
            [*(row for row in recorder.given if not isinstance(row, dict)), *bad, *map(counts, outcomes), warnings]
        )
    for by_column, by_record in zip(*results, strict=True):
        assert by_column == by_record


def test_the_generated_streams_need_verdicts_for_only_some_records(warehouse):
    reports = []
    for seed in range(30):
        runs, settings = make_runs(seed, [["id"]])
        warehouse.destination = Recorder()
        with small_steps():
            reports += warehouse.load(runs[0], **settings).report.streams.values()
    assert 0.1 < sum(report.judged_records for report in reports) / sum(report.read for report in reports) < 0.5
    assert sum(report.doubtful_cells for report in reports) > 100


STATUS = {"type": "string", "enum": ["new"]}
USUAL = {
    "id": {"type": "integer"},
    "status": STATUS,
    "n": {"type": ["integer", "null"], "minimum": 0},
    "at": {"type": ["string", "null"], "format": "date-time"},
    "doc": {},
    "items": {"type": "array", "items": {"type": "object", "properties": {"status": STATUS}}},
}
CASES = {
    "clean": (lambda n: {"n": n, "at": "2024-01-01T00:00:00Z", "doc": {"k": n}}, {}),
    "deletes": (lambda n: {"_sdc_deleted_at": f"2024-01-01T00:00:00.{n}Z"}, {}),
    "hard deletes": (lambda n: {"n": f"x{n}", "_sdc_deleted_at": True}, {"deletes": "hard"}),
    "partial rows": (lambda n: {"n": n} if n % 2 else {}, {"missing_fields": "keep"}),
    "a new enum value": (lambda n: {"status": "refunded"}, {}),
    "a new enum value in a list": (lambda n: {"items": [{"status": "refunded"}] * (n % 3)}, {}),
    "long doubles": (lambda n: {"new": (n + 0.5) / 7 * 10.0 ** (n % 19 - 4)}, {}),
    "a variant": (lambda n: {"n": "n/a"}, {}),
    "numbers as text": (lambda n: {"n": str(n) if n % 2 else ""}, {}),
    "a new field": (lambda n: {"new": n, "nothing": None}, {}),
    "an exclusion": (lambda n: {"pin": n}, {"exclude": ["pin"]}),
    "a mask": (lambda n: {"pin": n}, {"transforms": [{"field": "pin", "type": "MASK-NUMBER"}]}),
    "a route": (lambda n: {"n": n % 2}, {"route": {"table": "t_{n}"}}),
    "a validator": (lambda n: {}, {"contract": {"validators": ["builtins:dict"]}}),
}


@pytest.mark.parametrize("case", CASES)
def test_usual_input_has_no_slow_case(warehouse, case):
    fields, settings = CASES[case]
    records = (f"RECORD t {json.dumps({'id': n, 'status': 'new'} | fields(n))}" for n in range(2000))
    warehouse.destination = Recorder()
    outcome = warehouse.load("\n".join([f'SCHEMA t ["id"] {json.dumps(USUAL)}', *records]), **settings)
    report = outcome.report.streams["t"]
    assert (report.written, report.kept_aside) == (2000, 0)
    assert report.doubtful_cells + report.judged_records < 50


@seeds(4)
def test_checkpoints_and_spilling_change_nothing(tmp_path, seed):
    runs, settings = make_runs(seed, [["id"], []])
    # Whether an inferred integer column turns double under frozen `types` is the one thing that checkpoints do decide.
    with mock.patch.object(Shape, "_may_turn_double", return_value=False):
        whole = load_all(tmp_path / "whole", runs, settings)
        with mock.patch.object(staging, "MEMORY_BYTES", 0):
            stepped = load_all(tmp_path / "stepped", runs, settings | {"checkpoint": {"rows": 1}})
    assert_same(whole, stepped)


def test_a_shared_time_and_version_reach_each_of_their_records(tmp_path):
    envelopes = ['"time_extracted":"2024-01-01T00:00:00Z","version":1', '"time_extracted":"soon"', '"version":2']
    lines = [f'RECORD t {{"id":{id}}} {{{envelopes[id // 25 % 3]}}}' for id in range(150)]
    runs = ["\n".join(['SCHEMA t ["id"] {"id":{"type":"integer"}}', *lines])]
    with small_steps():
        by_column = load_all(tmp_path / "by_column", runs, {})
    with record_by_record():
        assert_same(by_column, load_all(tmp_path / "by_record", runs, {}))
    rows = by_column[0]["t"][1]
    assert [row["_sdc_extracted_at"] is not None for row in rows] == [id % 75 < 25 for id in range(150)]
