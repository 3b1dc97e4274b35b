"""Loads too large for one partition or for DuckDB's first memory limit, given straight to the planner."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tapgate.core.load import DELETED_AT, PRESENT, SEQUENCE, Load, Rows, StreamRows, staged_schema
from tapgate.core.stored import SourceFacts, Table
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.pipeline.planner import StagedTable, WriteMode, table_load
from tapgate.schema import types as t
from tapgate.schema.arrow import TIMESTAMP, conform


def commit(destination, table, rows, hard_deletes=False):
    stored, schema = destination.read_source("s"), staged_schema(table.row)
    batches = Rows(schema, len(rows), lambda: (conform(batch, schema) for batch in rows.to_batches(50_000)))
    staged = StagedTable(batches, [StreamRows("t", "t", len(rows))])
    part = table_load(table, stored.tables.get("t"), staged, WriteMode(hard_deletes=hard_deletes))
    return destination.commit(Load("s", stored.revision, None, SourceFacts(), 1, tables=[part]))["t"]


@pytest.mark.parametrize("hard_deletes", [False, True])
def test_a_long_change_log_ends_as_if_applied_in_turn(tmp_path, hard_deletes):
    count, random = 700_000, np.random.default_rng(0)
    ids = np.where(random.random(count) < 0.1, 7, random.integers(0, 150_000, count))  # one key is busy
    kinds = random.choice(4, count, p=[0.2, 0.35, 0.35, 0.1])  # whole, sets a, sets b, deletes
    log = pa.table(
        {
            "id": ids // 3,
            "region": pa.array(["", "é", "north"]).take(ids % 3),
            "a": pa.array(random.integers(0, 10**9, count), mask=kinds > 1),
            "b": pa.array(random.integers(0, 10**18, count), mask=kinds % 2 == 1).cast(pa.string()),
            DELETED_AT: pc.if_else(kinds == 3, pa.scalar(0, TIMESTAMP), None),
            PRESENT: pa.array(["1111", "111", "1101", "11"]).take(kinds),
            SEQUENCE: np.arange(count),
        }
    )
    row = t.Struct(t.named_fields(id=t.Integer(), region=t.Text(), a=t.Integer(), b=t.Text()))
    table = Table("t", "t", row, ("id", "region"))
    destination = open_destination(Address("duckdb:///w.duckdb", "raw", tmp_path))
    commit(destination, table, log[:50_000], hard_deletes)
    commit(destination, table, log[50_000:].take(random.permutation(count - 50_000)), hard_deletes)

    removal = f"max({SEQUENCE}) FILTER ({DELETED_AT} IS NOT NULL AND {hard_deletes}) OVER (PARTITION BY id, region)"
    expected = duckdb.sql(
        f"SELECT id, region, arg_max(a, {SEQUENCE}) AS a, arg_max(b, {SEQUENCE}) AS b, max({SEQUENCE}) AS {SEQUENCE} "
        f"FROM (FROM log QUALIFY {SEQUENCE} > coalesce({removal}, -1)) GROUP BY ALL ORDER BY {SEQUENCE}"
    ).to_arrow_table()
    stored = destination.scan("t", expected.column_names).to_table().sort_by(SEQUENCE)
    assert stored.equals(expected.cast(stored.schema))


def test_values_that_duckdb_cannot_spill_are_stored_all_the_same(tmp_path):
    texts = pa.chunked_array([pa.array(["x" * 10**6] * 10)] * 26)
    rows = pa.table({"id": np.arange(260), "text": texts, SEQUENCE: np.arange(260)})
    table = Table("t", "t", t.Struct(t.named_fields(id=t.Integer(), text=t.Text())), ("id",))
    assert commit(open_destination(Address("duckdb:///w.duckdb", "raw", tmp_path)), table, rows).written == 260
    with duckdb.connect(tmp_path / "w.duckdb") as database:
        assert database.sql("SELECT count(DISTINCT id), sum(strlen(text)) FROM raw.t").fetchall() == [(260, 26 * 10**7)]
