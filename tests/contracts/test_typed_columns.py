"""Records that come as typed columns end as they would have as lines, transforms included."""

import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from support.seeds import seeds
from support.warehouse import Warehouse, messages
from tapgate.core.events import ChangeBatch
from tapgate.formats.batches import records_of
from tapgate.singer.messages import message_line

MOMENT = datetime(2020, 2, 29, 23, 30, tzinfo=UTC)
ARRAYS = [
    (pa.int64(), [0, 7, -3, 2**60]),
    (pa.uint64(), [1, 2**64 - 1]),
    (pa.float64(), [0.5, 3.0, 1e300, float("nan")]),
    (pa.decimal128(38, 4), [Decimal("1.1000"), Decimal("0.1234"), Decimal("9" * 34)]),
    (pa.bool_(), [True, False]),
    (pa.string(), ["", "7", "a long text", "2020-01-01", "infinity", '{"a":"é"}']),
    (pa.timestamp("us", "UTC"), [MOMENT, 2**60]),
    (pa.timestamp("ns"), [1, -1, 10**18]),
    (pa.date32(), [date(2020, 2, 29), 2**23]),
    (pa.time64("us"), [time(1, 2, 3)]),
    (pa.binary(), [b"\0\xff"]),
    (pa.json_(), ['{"a": 1.10}', "[1]", "null", '"x"']),
    (pa.list_(pa.int64()), [[], [1, None]]),
    (pa.struct({"a": pa.string()}), [{"a": "x"}, {"a": None}]),
]
SCHEMAS = [
    {"type": "integer", "minimum": 0},
    {"type": "integer", "maximum": 10**30},
    {"type": "number", "maximum": 3},
    {"type": "number", "multipleOf": 0.01},
    {"type": "boolean"},
    {"type": "string", "maxLength": 5},
    {"type": "string", "format": "date-time"},
    {"type": "string", "format": "date-time"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "time"},
    {"type": "string", "enum": ["7", "AP8="]},
    {},
    {"type": "array", "items": {"type": "integer"}},
    {"type": "object", "properties": {"a": {"type": "string"}}},
]
KINDS = ["SET-NULL", "HASH", "HASH-SKIP-FIRST-2", "MASK-DATE", "MASK-NUMBER", "MASK-HIDDEN", "MASK-STRING-SKIP-ENDS-1"]


def as_lines(batch):
    return [
        message_line("RECORD", stream="t", record=row.record, version=row.version, time_extracted=row.time_extracted)
        for row in records_of(batch)
    ]


def random_transform(chance, names):
    name = chance.choice(names)
    others = [{"type": "DROP"}, {"type": "PARSE-JSON"}, {"type": "RENAME", "to": f"{name}_new"}]
    others += [{"type": "SET", "value": 5}, {"type": "SET", "from": "time_extracted"}]
    transform = chance.choice([{"type": kind} for kind in KINDS] + others)
    transform |= {"key": False} if transform["type"].startswith("HASH") else {}
    when = [[], [], [{"field": "id", "matches": "[0-4]$"}], [{"field": chance.choice(names), "equals": 7}]]
    return transform | {"field": chance.choice([name, name, f"{name}.a"]), "when": chance.choice(when)}


@seeds(24)
def test_columns_and_lines_give_the_same_tables(tmp_path, seed):
    chance = random.Random(seed)
    kinds = {f"c{number}": chance.randrange(len(ARRAYS)) for number in range(5)}
    properties = {"id": {"type": "integer"}}
    for name, kind in kinds.items():
        schema = SCHEMAS[kind] if chance.random() < 0.8 else chance.choice(SCHEMAS)
        nullable = {"type": [schema["type"], "null"]} if schema and chance.random() < 0.8 else {}
        properties |= {name: schema | nullable} if chance.random() < 0.9 else {}
    batches = []
    for _ in range(4):
        columns = {"id": pa.array([chance.randrange(25) for _ in range(8)])}
        for name, kind in kinds.items():
            type_, values = ARRAYS[kind]
            values = chance.choice([values[:1], values[:2], [*values, None]])
            columns |= {name: pa.array(chance.choices(values, k=8), type_)} if chance.random() < 0.9 else {}
        batches.append(ChangeBatch.of("t", pa.record_batch(columns), 3, 1_700_000_000_000_000))
    config = {
        "contract": chance.choice(["evolve", "freeze-and-trim", "freeze-and-discard"]),
        "missing_fields": chance.choice(["clear", "keep"]),
        "write": chance.choice(["merge", "append"]),
        "exclude": chance.choice([[], [], ["c0"], ["c1.a"]]),
        "transforms": [random_transform(chance, list(kinds)) for _ in range(seed % 3)],
    }
    config["transforms"] = [each for each in config["transforms"] if each["type"] != "RENAME" or not config["exclude"]]
    hidden = [*config["exclude"], *(transform["field"] for transform in config["transforms"])]
    config |= {"not_hidden": ["*"], "columns": {field: "text" for field in hidden if "." in field}}
    schema = messages(f'SCHEMA t ["id"] {json.dumps(properties)}')
    results = []
    for route, blocks in {"typed": batches, "lines": [line for each in batches for line in as_lines(each)]}.items():
        warehouse = Warehouse(tmp_path / route)
        report = warehouse.run([schema, *blocks], **config).streams["t"]
        columns = ", ".join(f"{name}::varchar" for name in warehouse.rows("COLUMNS t"))
        rows = warehouse.rows(
            f"select {columns}, _sdc_extracted_at, _tapgate_version from t order by _tapgate_sequence"
        )
        bad = warehouse.rows("select action, key, record from bad order by _tapgate_sequence")
        results.append((rows, [(*row, json.loads(text, parse_constant=str)) for *row, text in bad], report.breaches))
    assert results[0] == results[1]


@pytest.mark.parametrize("route", ["typed", "lines"])
def test_a_mask_leaves_clean_records_to_the_columns(warehouse, route):
    properties = {"id": {"type": "integer"}, "mail": {"type": "string"}, "at": SCHEMAS[6], "sum": SCHEMAS[3]}
    row = {"id": [1], "mail": ["a@b.c"], "at": [MOMENT], "sum": [Decimal("1.50")]}
    batch = ChangeBatch.of("t", pa.record_batch(row))
    blocks = [
        messages(f'SCHEMA t ["id"] {json.dumps(properties)}'),
        *([batch] if route == "typed" else as_lines(batch)),
    ]
    report = warehouse.run(blocks, transforms=[{"field": "mail", "type": "MASK-HIDDEN"}]).streams["t"]
    assert report.judged_records == 0
    assert warehouse.rows('select mail, "at", sum from t') == [["hidden", "2020-02-29 23:30:00+00:00", "1.5"]]


def test_a_row_past_the_limit_is_kept_aside(warehouse):
    batch = ChangeBatch.of("t", pa.record_batch({"v": ["a", "x" * 3000, "y" * 700]}))
    warehouse.run([batch], limits={"message_bytes": 1000})
    assert (warehouse.column("select len(v) from t"), warehouse.column("select reason from bad")) == (
        [1, 700],
        ["limit"],
    )
