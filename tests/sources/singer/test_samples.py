"""Real taps' output loads, with every record accounted for."""

import json
from collections import Counter

import pytest

from support.warehouse import DATA, PUBLIC

OWN = sorted((DATA / "samples").glob("*/*.jsonl"))
OTHERS = [*sorted(PUBLIC.glob("meltano-sdk/*.singer")), *sorted(PUBLIC.glob("pipelinewise-target-postgres/*/*.json"))]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="other projects' test files are not beside this checkout"))


def messages_in(file):
    for line in file.read_bytes().splitlines():
        try:
            yield json.loads(line)
        except ValueError:
            if line.strip():
                yield {"type": "stray"}


@pytest.mark.parametrize(
    "file", [*OWN, *(OTHERS or [ABSENT])], ids=lambda file: file and f"{file.parent.name}/{file.name}"
)
def test_every_record_is_accounted_for(warehouse, file):
    outcome = warehouse.load(file.read_bytes())
    assert outcome.exit == 0, outcome.said

    keys, identities, read = {}, {}, Counter()
    for number, message in enumerate(messages_in(file)):
        stream = message.get("stream")
        if message["type"] == "SCHEMA":
            keys[stream] = message.get("key_properties")
        elif message["type"] in ("RECORD", "stray"):
            read[stream] += 1
            identity = [message["record"].get(key) for key in keys[stream]] if keys.get(stream) else number
            identities.setdefault(stream, set()).add(repr(identity))
    aside = dict(warehouse.rows("select stream, count(*) from bad group by all"))
    assert aside.get(None, 0) == read.pop(None, 0)
    assert {name: stream.read for name, stream in outcome.report.streams.items() if stream.read} == read
    for name in read:
        table = outcome.report.streams[name].table
        assert warehouse.column(f'select count(*) from "{table}"')[0] + aside.get(name, 0) == len(identities[name])


@pytest.mark.parametrize("tap", ["pipelinewise-tap-postgres", "meltanolabs-tap-postgres"])
def test_a_postgres_tap_keeps_its_own_strictest_contract(warehouse, tap):
    sent = (DATA / "samples" / tap / "full_table.jsonl").read_bytes()
    outcome = warehouse.load(sent, contract="freeze-and-raise", columns={"amount": "decimal(38,10)"})
    assert outcome.exit == 0, outcome.said
    assert warehouse.rows("select amount, big, f, to_json(ints)::varchar, jb::varchar from public_items order by id")[
        :2
    ] == [
        ["1234567890123456789012345678.0123456789", 2**63 - 1, 0.1, "[1,2,null]", '{"b":[1,{"c":null}]}'],
        ["-0.0000000001", -(2**63), 1e300, "[]", '"s"'],
    ]


def test_a_change_log_updates_and_deletes(warehouse):
    for run in ("log_based_1", "log_based_2", "log_based_3"):
        sent = (DATA / "samples" / "pipelinewise-tap-postgres" / f"{run}.jsonl").read_bytes()
        assert warehouse.load(sent, contract="freeze-and-raise").exit == 0
    assert warehouse.rows("select id, name, _sdc_deleted_at is not null from public_items order by id") == [
        [1, "héllo ☃", False],
        [2, "changed", False],
        [3, None, True],
        [4, "new", False],
    ]
    assert warehouse.column("select amount from public_items where id = 2") == ["-0.0000000001"]
