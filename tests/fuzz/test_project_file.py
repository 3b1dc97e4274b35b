"""Any `tapgate.yaml` gives sources with their settings, or an error that names the file."""

import tempfile
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from fuzz.effort import examples, usual_stack
from fuzz.mutations import as_json, damaged, mutated
from tapgate.core.errors import ConfigError
from tapgate.project.config.document import parse_document
from tapgate.project.project import read_project

VALID = b"""\
destinations:
  warehouse: {url: "duckdb:///warehouse.duckdb"}
  other: {target: {command: target-x, stall_seconds: 5}, config: {a: 1}}
sources:
  shop: &shop
    tap: {package: tap-x==1, command: tap-x --flag, python: "3.11", catalog_flag: properties}
    config: {url: "postgresql://me:secret@host/db", ports: [5432]}
    destination: warehouse
    dataset: shop
    select: ["public-*", "!public-audit_*"]
    schedule: "*/15 * * * *"
    discover_every: 2h
    contract: {columns: freeze-and-trim, max_bad: 1%, validators: ["checks:total"]}
    checkpoint: {rows: 10, seconds: 5}
    limits: {depth: 20, columns: 30, message_bytes: 1000}
    bad_records: {retention_days: 3}
    streams:
      orders:
        replication: incremental
        replication_key: at
        keys: [id]
        partition_by: day(at)
        columns: {amount: "decimal(38,10)"}
        transforms:
          - {field: email, type: HASH-SKIP-FIRST-2, key: k, when: [{field: kind, matches: ^a}]}
          - {field: origin, type: SET, value: 1}
  again:
    <<: *shop
    catalog: catalog.json
    contract: freeze-and-raise
  billing:
    database: {url: "postgresql://me@host/db"}
    destination: other
    streams: {invoices: {replication_key: at, lookback: 1d, freshness: 90m}}
  inbox:
    files: {rows: {path: "*.csv", delimiter: ";", header_line: 2, encoding: utf-8, schema: {type: object}}}
    destination: warehouse
"""
AS_VALUES = parse_document(VALID.decode(), Path("tapgate.yaml")).data


@examples(60)
@given(mutated(AS_VALUES).map(as_json).map(str.encode) | damaged(st.just(VALID)))
@example(VALID)
@example(VALID.replace(b"tap-x --flag", b'"tap\\0x"'))
@example(VALID.replace(b"dataset: shop", b'"\\ud800": shop'))
@usual_stack()
def test_from_bytes_to_sources(data):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tapgate.yaml")
        file.write_bytes(data)
        try:
            for source in read_project(file).sources.values():
                source.settings()
                source.reader()
                assert source.catalog_file.name or source.options.catalog
        except ConfigError as error:
            assert data != VALID
            assert str(file) in str(error)
