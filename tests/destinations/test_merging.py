"""Merges and deletes, against a dictionary that applies each record in turn."""

import json
import random
from unittest import mock

from support.seeds import seeds
from tapgate.destinations import scratch

SCHEMA = 'SCHEMA t ["k","j"] {"k":{"type":"integer"},"j":{"type":"string"},"a":{"type":["integer","null"]},"b":{}}'


@seeds(12)
def test_the_table_ends_as_if_each_record_were_applied_in_turn(warehouse, seed):
    rng = random.Random(seed)
    hard, keep = seed % 2, seed // 2 % 2
    settings = {"deletes": ["soft", "hard"][hard], "missing_fields": ["clear", "keep"][keep]}
    expected = {}
    for _ in range(2):
        lines = [SCHEMA]
        for number in range(60):
            key = rng.randrange(6), rng.choice(["", "x"])
            values = {name: rng.choice([None, number, "text"]) for name in "ab" if rng.random() < 0.7}
            is_delete = rng.random() < 0.25
            deleted = {"_sdc_deleted_at": "2024-01-01T00:00:00Z"} if is_delete else {}
            lines.append(f"RECORD t {json.dumps({'k': key[0], 'j': key[1], **values, **deleted})}")
            lines += [f"STATE {number}"] * (rng.random() < 0.05)
            kept = expected.pop(key, {})
            if not (is_delete and hard):
                expected[key] = (kept if keep or is_delete else {}) | values | {"deleted": is_delete}
        outcome = warehouse.load("\n".join(lines), checkpoint={"rows": 1}, **settings)
        assert outcome.report.streams["t"].read == 60

    rows = warehouse.rows("select k, j, a, a__v_string, b::varchar, _sdc_deleted_at is not null from t order by k, j")
    assert [(k, j, text if a is None else a, b and json.loads(b), gone) for k, j, a, text, b, gone in rows] == [
        (*key, row.get("a"), row.get("b"), row["deleted"]) for key, row in sorted(expected.items())
    ]


def test_written_is_what_the_table_holds_wherever_checkpoints_fall(warehouse):
    lines = [SCHEMA, *(f'RECORD t {{"k":{number % 3},"j":""}}\nSTATE {number}' for number in range(7))]
    report = warehouse.load("\n".join(lines), checkpoint={"rows": 2}).report
    stream = report.streams["t"]
    assert (stream.read, stream.written, stream.superseded, stream.table_rows) == (7, 3, 4, 3)
    assert warehouse.column("select load_id from _tapgate_loads order by revision") == report.load_ids
    assert len(report.load_ids) == 4


def test_a_soft_delete_on_a_wide_table_needs_little_memory(warehouse):
    names = [f"c{number}" for number in range(700)]
    fields = {"id": {"type": "integer"}} | {name: {"type": "string"} for name in names}
    record = {"id": 1} | dict.fromkeys(names, "x")
    delete = '{"id":1,"_sdc_deleted_at":"2024-01-01T00:00:00Z"}'
    with mock.patch.object(scratch, "SETUP", f"{scratch.SETUP}; SET memory_limit = '1GB'"):
        outcome = warehouse.load(
            f'SCHEMA t ["id"] {json.dumps(fields)}\nRECORD t {json.dumps(record)}\nRECORD t {delete}'
        )
    assert outcome.exit == 0, outcome.said
    assert warehouse.rows("select c699, _sdc_deleted_at is not null from t") == [["x", True]]
