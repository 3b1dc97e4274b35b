"""Every destination ends with what DuckDB ends with."""

import json
import random
from datetime import UTC, datetime, timedelta

from pipeline.test_nesting import random_run
from support.seeds import seeds
from support.warehouse import Warehouse
from tapgate.core.bad_records import BadRecordFilter
from tapgate.pipeline import stored

EDGES = {
    "integer": ({"type": "integer"}, ["-9223372036854775808", "9223372036854775807"]),
    "double": ({"type": "number"}, ["1.7976931348623157e308", "5e-324", "0.1", "NaN", "-Infinity"]),
    "decimal": ({"type": "number", "format": "decimal(38,10)"}, ["-9999999999999999999999999999.9999999999", "0.1"]),
    "text": ({"type": "string"}, ['""', '"\\\\N"', '"NULL"', '" a,\\"b\\"\\r\\n\\\\.\\n\\t😀\'; --"']),
    "flag": ({"type": "boolean"}, ["true", "false"]),
    "moment": ({"type": "string", "format": "date-time"}, ['"0001-01-01T00:00:00Z"', '"9999-12-31T23:59:59.999999Z"']),
    "day": ({"type": "string", "format": "date"}, ['"0001-01-01"', '"9999-12-31"']),
    "clock": ({"type": "string", "format": "time"}, ['"00:00:00"', '"23:59:59.999999"']),
    "free": ({}, ['"text"', "1.5", '{"a":[1,null,"é"]}', '""']),
}


def same(dataset, reference, sql):
    assert repr(dataset.rows(sql)) == repr(reference.rows(sql))


def test_the_edges_of_every_type_come_back(dataset, tmp_path):
    scalars = {name: schema for name, (schema, _) in EDGES.items()}
    inner = {"type": "object", "properties": scalars}
    lines = [f"SCHEMA t [] {json.dumps(scalars | {'inner': inner, 'items': {'type': 'array', 'items': inner}})}"]
    for turn in range(6):
        fields = ",".join(f'"{name}":{values[turn]}' for name, (_, values) in EDGES.items() if turn < len(values))
        lines.append(f'RECORD t {{"inner":{{{fields}}},"items":[{{{fields}}}]{"," * bool(fields)}{fields}}}')
    reference = Warehouse(tmp_path / "reference")
    for each in (dataset, reference):
        assert each.load("\n".join(lines)).report.streams["t"].written == 6
    for prefix in ("", '"inner".', "items[1]."):
        columns = (f'{"json" * (name == "free")}({prefix}"{name}")::varchar' for name in EDGES)
        same(dataset, reference, f"select {', '.join(columns)} from t order by _tapgate_sequence")


@seeds(4)
def test_merges_deletes_versions_and_child_tables(dataset, tmp_path, seed):
    chance, reference = random.Random(seed), Warehouse(tmp_path / "reference")
    config = {"deletes": ["soft", "hard"][seed % 2], "missing_fields": ["clear", "keep"][seed // 2 % 2]}
    for version in (1, 2):
        run = random_run(chance, ["id"], version).replace("null, {", "{")
        reports = [each.load(run, nesting="tables", **config).report.streams["t"] for each in (dataset, reference)]
        counts = {(report.written, report.superseded, report.table_rows) for report in reports}
        assert len(counts) == 1
    timeless = "_sdc_deleted_at is null as _sdc_deleted_at, 0 as _tapgate_load_id"
    for table in reference.rows("TABLES"):
        same(
            dataset,
            reference,
            f"select * replace ({timeless}) from {table} order by all",
        )


def test_names_past_the_limit_and_names_that_are_taken(dataset):
    stem = "é" * 20 + "x" * 300
    names = [
        f"{stem}1",
        f"{stem}2",
        "xmin",
        "ctid",
        "current_user",
        "_partition_a",
        "_TABLE_b",
        "select",
        "t",
        "ß",
        "ss",
    ]
    for stream in (f"{stem}1", f"{stem}2", "t"):
        record = json.dumps({name: f"{stream[-1]}{place}" for place, name in enumerate(names)})
        assert dataset.load(f"RECORD {stream} {record}").exit == 0
    found = sorted(dataset.rows(f'VALUES "{table}"') for table in dataset.rows("TABLES"))
    assert found == [[sorted(f"{last}{place}" for place in range(len(names)))] for last in "12t"]


def test_names_keep_the_letters_that_the_destination_takes(dataset):
    dataset.load('RECORD t {"Größe":1}')
    assert dataset.rows("COLUMNS t") == ["gro_e" if dataset.destination.naming.ascii_only else "größe"]


def test_bad_records_are_listed_replayed_and_expired(dataset):
    schema = 'SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":"integer","maximum":9}}\n'
    records = "\n".join(f'RECORD t {{"id":{id},"n":{n}}}' for id, n in [(1, 10), (2, 20), (3, '"x"'), (4, 4)])
    dataset.load(schema + records, contract="freeze-and-discard")
    dataset.load(schema + 'RECORD t {"id":1,"n":1}', contract="freeze-and-discard")
    destination, kept = dataset.destination, BadRecordFilter(statuses=["kept"])
    assert [tuple(each) for each in destination.count_bad_records("raw", kept)] == [
        ("t", "n", "rules", "discarded", "kept", 1),
        ("t", "n", "types", "discarded", "kept", 1),
    ]
    assert [row["key"] for batch in destination.bad_records("raw", kept, 1) for row in batch.to_pylist()] == [
        '{"id":3}'
    ]

    dataset.replay(contract={"types": "freeze-and-discard"})
    assert dataset.rows("select id, n from t order by id") == [[1, 1], [2, 20], [4, 4]]
    assert dataset.column("select status from bad order by key") == ["superseded", "replayed", "kept"]
    assert stored.stored_report(destination, "raw", "t", destination.read_source("raw")).read == 1
    now = datetime.now(UTC)
    assert [destination.expire_bad_records("raw", when) for when in (now - timedelta(days=1), now)] == [0, 1]
    assert destination.count_bad_records("raw", BadRecordFilter()) == []


def test_state_and_notes_come_back_as_they_were_given(dataset):
    destination, state = dataset.destination, '{"z":1.10,"a":12345678901234567890123,"\'; --":"\\u0000%s?$1\\\\"}'
    assert (destination.notes("it's", "a"), destination.last_run("it's", "t")) == ([], [])
    stored.set_state(destination, "it's", state)
    for topic, text in [("a", "one"), ("b", "other"), ("a", state)]:
        destination.add_note("it's", topic, text)
    assert (stored.read_state(destination, "it's"), destination.notes("it's", "a", 5)) == (state, [state, "one"])


def test_a_stream_is_read_without_its_deleted_rows(dataset):
    schema = 'SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":"integer"}}\n'
    dataset.load(schema + 'RECORD t {"id":1,"n":1}\nRECORD t {"id":2,"n":2}')
    dataset.load(schema + 'RECORD t {"id":2,"_sdc_deleted_at":"2024-01-01T00:00:00Z"}')
    assert stored.read_stream(dataset.destination, "raw", "t", ["n"]).to_pylist() == [{"n": 1}]
