"""What a column holds only approximately is counted, and makes no two keys one."""

import pyarrow as pa

from tapgate.core.events import ChangeBatch, StreamSchema

AT = '{"id":{"type":"integer"},"at":{"type":"string","format":"date-time"}}'
TICKS = "\n".join(f'RECORD t {{"id":{n},"at":"2025-05-01T10:00:00.000000{n}00Z"}}' for n in range(3))


def test_the_report_counts_the_records_of_each_field(warehouse):
    records = [
        f'RECORD t {{"n":{n % 2}.1234567890123456789,"at":"2025-05-01T10:00:00.000000{n % 2}Z"}}' for n in range(40)
    ]
    outcome = warehouse.load("\n".join([f"SCHEMA t [] {AT}", *records]), write="append")
    report = outcome.report.streams["t"]
    assert (report.approximated, report.breaches, report.bad) == ({"n": 40, "at": 20}, {}, 0)
    assert "at is stored approximately in 20 records" in report.warnings
    assert "at holds microseconds" in outcome.said


def test_nanoseconds_in_arrow_are_counted_by_column(warehouse):
    times = pa.array(range(0, 50_000, 500), pa.timestamp("ns", "UTC"))
    schema = {"properties": {"at": {"type": "string", "format": "date-time"}}}
    given = [StreamSchema("t", schema, ()), ChangeBatch("t", 100, {"at": times}, {}, {})]
    report = warehouse.run(given, write="append").streams["t"]
    assert (report.approximated, report.doubtful_cells) == ({"at": 50}, 0)
    assert warehouse.column("select max(t.at)::varchar from t") == ["1970-01-01 00:00:00.000049+00"]


def test_a_new_table_whose_keys_have_nanoseconds_stores_them_as_text(warehouse):
    for _ in range(2):
        assert warehouse.load(f'SCHEMA t ["at"] {AT}\n{TICKS}').exit == 0
    assert warehouse.column('select "at" from t order by id') == [f"2025-05-01T10:00:00.000000{n}00Z" for n in range(3)]


def test_such_keys_are_kept_aside_from_a_column_of_microseconds(warehouse):
    warehouse.load(f'SCHEMA t ["at"] {AT}\n{TICKS.splitlines()[0]}')
    warehouse.load(f'SCHEMA t ["at"] {AT}\n{TICKS}')
    assert warehouse.column("select id from t") == [0]
    assert warehouse.column("select reason from bad where message like '%below a microsecond%'") == ["key", "key"]
