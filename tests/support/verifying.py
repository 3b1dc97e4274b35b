"""A tap that sends what it is given, and whose stream `t` can be synced and verified in any destination."""

import json
import shlex
import sys

from support.databases.replica import differences
from support.warehouse import Warnings, messages
from tapgate.project.project import read_project

PLAY = "import sys; sys.stdout.buffer.write(open('script', 'rb').read())"


class Mirror:
    def __init__(self, warehouse, fields, keys=("id",), **settings):
        self.warehouse, self.fields, self.keys, self.settings = warehouse, fields, list(keys), settings
        self.streams = ["t"]
        self.metadata = {"table-key-properties": self.keys}

    def _source(self, records, *more):
        folder, schema = self.warehouse.folder, json.dumps(self.fields)
        lines = [f"SCHEMA {stream} {json.dumps(self.keys)} {schema}" for stream in self.streams]
        for record in records:
            lines.append(record if isinstance(record, str) else f"RECORD t {json.dumps(record)}")
        (folder / "script").write_bytes(messages("\n".join([*lines, *more])))
        entry = {"schema": {"properties": self.fields}, "metadata": [{"breadcrumb": [], "metadata": self.metadata}]}
        catalog = {"streams": [{"tap_stream_id": stream, "stream": stream} | entry for stream in self.streams]}
        (folder / "catalog.json").write_text(json.dumps(catalog))
        source = {"tap": {"command": shlex.join([sys.executable, "-S", "-c", PLAY])}, "catalog": "catalog.json"}
        document = {"destinations": {"w": {"url": "duckdb:///unused"}}, "sources": {"raw": source | self.settings}}
        (folder / "tapgate.yaml").write_text(json.dumps(document))
        getattr(self.warehouse, "forget_copy", lambda: None)()
        return read_project(folder / "tapgate.yaml").source("raw")

    def sync(self, records, *more):
        assert self._source(records, *more).sync(self.warehouse.destination, Warnings()).error is None

    def verify(self, records, *more, repair=False):
        """Give the differences of `t` as (missing, extra, different)."""
        self.verification = self._source(records, *more).verify(self.warehouse.destination, Warnings(), repair=repair)
        self.found = self.verification.streams["t"]
        return differences(self.verification)["t"]

    @property
    def samples(self):
        return [(kind, json.loads(row), *columns) for kind, row, columns in self.found.samples]
