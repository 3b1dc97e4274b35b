"""Input far past each limit is refused by name, in memory that does not grow with the input."""

import gzip
import json
import sys
from itertools import chain, repeat

import pytest

from support.capped import run_capped
from support.warehouse import messages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")

LOAD = ("load", "--to", "duckdb:///warehouse.duckdb", "--dataset", "raw")
MIB = 2**20
START = b'{"type":"RECORD","stream":"t","record":{"id":1,"v":'
GOOD = messages('RECORD t {"id":2}')


def assert_kept_aside(project, *causes):
    assert project.rows("select id from raw.t") == [(2,)]
    kept = project.rows("select reason, message from raw._tapgate_bad_records order by _tapgate_sequence")
    assert [reason for reason, _ in kept] == ["limit"] * len(causes)
    assert all(cause in message for cause, (_, message) in zip(causes, kept, strict=True)), kept


def test_a_message_longer_than_the_memory_a_million_levels_and_twenty_thousand_columns(project):
    long = chain([START, b'"'], repeat(b"x" * MIB, 600), [b'"}}\n'])
    deep = START + b"[" * 10**6 + b"]" * 10**6 + b"}}\n"
    wide = START + b"1" + b"".join(b',"c%d":1' % number for number in range(20_000)) + b"}}\n"
    run_capped(project, *LOAD, stdin=chain(long, [GOOD, deep, wide]), exit=0, megabytes=500)
    assert_kept_aside(project, "limits.message_bytes", "limits.depth", "limits.columns")


def test_a_small_batch_file_that_unpacks_to_such_a_message_and_a_route_to_ever_more_tables(project):
    (project.path / "a.gz").write_bytes(gzip.compress(b"x" * MIB) * 300 + gzip.compress(b'\n{"id":2}\n'))
    batch = {"type": "BATCH", "stream": "t", "encoding": {"format": "jsonl"}, "manifest": ["a.gz"]}
    config = {"limits": {"message_bytes": MIB, "tables": 1}, "streams": {"u": {"route": {"table": "u{id}"}}}}
    project.write("config.json", json.dumps(config))
    stdin = map(messages, [json.dumps(batch), *(f'RECORD u {{"id":{number}}}' for number in range(1000))])
    run_capped(project, *LOAD, "--config", "config.json", stdin=stdin, exit=0, megabytes=280)
    assert_kept_aside(project, "limits.message_bytes", *["limits.tables"] * 999)
    assert project.rows("select id from raw.u0") == [(0,)]


def doubling(first, next_one):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {next_one.replace('@', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (doubling("[x]", "[@, @]"), "aliases repeat more than 100,000 values"),
        (doubling("{x: 1}", "{<<: [@, @]}"), "aliases repeat more than 100,000 values"),
        (doubling("x" * 200_000, "[@, @]"), "aliases repeat more than 100,000 values"),
        ("- " * 10**6, "past 250 levels"),
    ],
    ids=["aliases", "merges", "aliases of a long text", "depth"],
)
def test_yaml(project, text, said):
    project.write("config.yaml", text)
    assert said in run_capped(project, "config.yaml", program="read_yaml", exit=1, megabytes=100)


def test_a_discovery_without_end(project):
    project.configure(tap={"command": "sh -c 'cat /dev/zero'"})
    assert "passes 256 MiB" in run_capped(project, "sync", "--dry-run", exit=1, megabytes=500)


def test_documents(project):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(11))
    documents = {
        "nested-entities.xml": f'<!DOCTYPE r [<!ENTITY e0 "ha">{entities}]><r><x>&e11;</x></r>',
        "long-entity.xml": f'<!DOCTYPE r [<!ENTITY e "{"x" * MIB}">]><r>{"<x>&e;</x>" * 10**4}</r>',
        "deep.xml": "<r>" * 10**6,
        "long-text.xml": f"<r><x>{'x' * 30 * MIB}</x></r>",
        "deep.json": '{"x":' * 10**6 + "1" + "}" * 10**6,
    }
    for name, text in documents.items():
        project.write(name, text)
    project.write("r.avsc", json.dumps({"type": "record", "name": "r", "fields": [{"name": "x", "type": "string"}]}))
    said = run_capped(project, "convert", *documents, "--read-schema", "r.avsc", "--out", "out.avro", exit=1)
    causes = ["entities expand past", "entities expand past", "256 levels", "limit of 10 MB", "nested too deeply"]
    for name, cause, error in zip(documents, causes, said.split("Error: ")[1:], strict=True):
        assert error.startswith(name) and cause in error


def test_a_small_file_that_unpacks_to_a_line_without_end(project):
    (project.path / "a.jsonl.gz").write_bytes(gzip.compress(b"x" * MIB) * 257)
    stream = {"path": "a.jsonl.gz", "schema": {"type": "object"}}
    project.write("config.json", json.dumps({"streams": {"t": stream}}))
    said = run_capped(project, "--config", "config.json", program="tap-tapgate-files", exit=1, megabytes=250)
    assert "a.jsonl.gz was not read: it has a line of more than 268,435,456 characters" in said
