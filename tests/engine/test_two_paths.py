"""The fast path, the plain path and any choice of checkpoints store the same thing."""

from contextlib import contextmanager
from unittest import mock

import duckdb
from tapgate.contracts.gate import Gate

from engine.seeds import seeds
from engine.streams import Generator
from engine.warehouse import Warehouse
from tapgate.contracts import fast_lane
from tapgate.contracts.shape import Shape
from tapgate.core.capabilities import Capabilities
from tapgate.core.load import SEQUENCE, Written
from tapgate.core.stored import StoredSource
from tapgate.pipeline import intake, lanes, staging, target
from tapgate.schema.names import Naming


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
    streams = outcome.report.streams.items()
    return {name: (s.read, s.written + s.superseded, s.kept_aside, s.trimmed, s.breaches) for name, s in streams}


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
    """So that lanes are packed, finished, drained and renewed in the middle of a run."""
    with (
        mock.patch.object(target, "_BLOCK_BYTES", 500),
        mock.patch.object(fast_lane, "FINISH_RECORDS", 4),
        mock.patch.multiple(lanes, PACK_RECORDS=2, PLAIN_RECORDS=1),
        mock.patch.object(intake, "PLAIN_RECORDS", 9),
    ):
        yield


def plain_path_only():
    return mock.patch.object(lanes, "lane_for", return_value=None)


@seeds(8)
def test_the_fast_and_the_plain_path_store_the_same(tmp_path, seed):
    runs, settings = make_runs(seed, [["id"], ["id"], [], None])
    with small_steps():
        fast = load_all(tmp_path / "fast", runs, settings)
    with plain_path_only():
        plain = load_all(tmp_path / "plain", runs, settings)
    assert_same(fast, plain)


class Recorder:
    """Keeps what a destination is given. Without a database, many more seeds fit in the same time."""

    label = dataset = "recorder"
    naming = Naming()

    def __init__(self, null_items=True):
        self.capabilities = Capabilities(null_items=null_items)
        self.given = []
        self._stored = StoredSource()

    def read_source(self, source):
        return self._stored

    def count_bad_records(self, source, which):
        return []

    def commit(self, load):
        for part in load.tables:
            rows = [row for batch in part.rows.batches() for row in batch.to_pylist()]
            for row in sorted(rows, key=lambda row: row[SEQUENCE]):
                set_columns = row.pop("_tapgate_present")
                self.given.append((repr(row), set_columns and set_columns.rstrip("0")))
            self.given.append((part.table, part.ops))
        self.given += [row for batch in load.bad_records.batches() for row in batch.to_pylist()]
        tables = {part.table.stream: part.table for part in load.tables}
        self._stored = StoredSource(load.revision + 1, load.state, load.next_sequence, load.facts, tables)
        return {part.table.stream: Written(part.rows.count) for part in load.tables}


@seeds(120)
def test_the_fast_and_the_plain_path_commit_the_same(warehouse, seed):
    runs, settings = make_runs(1000 + seed, [["id"], ["id"], [], None])
    results = []
    for path in (small_steps, plain_path_only):
        warehouse.destination = recorder = Recorder(null_items=seed % 3 > 0)
        with path():
            outcomes = [warehouse.load(run, **settings) for run in runs]
        assert all(outcome.exit == 0 or "all its records are bad" in outcome.said for outcome in outcomes)
        warnings = [stream.warnings for outcome in outcomes for stream in outcome.report.streams.values()]
        bad = sorted((row for row in recorder.given if isinstance(row, dict)), key=lambda row: row[SEQUENCE])
        results.append(
            [*(row for row in recorder.given if not isinstance(row, dict)), *bad, *map(counts, outcomes), warnings]
        )
    for fast, plain in zip(*results, strict=True):
        assert fast == plain


def test_the_generated_streams_use_both_paths(warehouse):
    read = 0
    with mock.patch.object(Gate, "sort", autospec=True, side_effect=Gate.sort) as plain:
        for seed in range(30):
            runs, settings = make_runs(seed, [["id"]])
            warehouse.destination = Recorder()
            read += sum(stream.read for stream in warehouse.load(runs[0], **settings).report.streams.values())
    assert 0.25 < plain.call_count / read < 0.75


@seeds(4)
def test_checkpoints_and_spilling_change_nothing(tmp_path, seed):
    runs, settings = make_runs(seed, [["id"], []])
    # Whether an inferred integer column turns double is the one thing that checkpoints do decide.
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
        fast = load_all(tmp_path / "fast", runs, {})
    with plain_path_only():
        assert_same(fast, load_all(tmp_path / "plain", runs, {}))
    rows = fast[0]["t"][1]
    assert [row["_sdc_extracted_at"] is not None for row in rows] == [id % 75 < 25 for id in range(150)]
