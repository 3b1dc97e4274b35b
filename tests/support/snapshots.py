"""A source that sends snapshots in parts, as a database does, and can die after any of them."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa

from support.warehouse import Warnings, batch_of
from tapgate.core.errors import SourceUnavailableError
from tapgate.core.events import VERSION, Checkpoint, Complete, SnapshotEnd, SnapshotPart, SnapshotStart, StreamSchema
from tapgate.core.scopes import Version
from tapgate.pipeline.sync import sync_source
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import select

SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "n": {"type": ["integer", "null"]},
        "tags": {"type": ["array", "null"], "items": {"type": "string"}},
    },
}


class PartedSource:
    """A part's note is its rows, so that a part which has changed is not kept."""

    def __init__(self, dataset, **settings):
        self.dataset, self.settings = dataset, settings
        self.folder = self.work_folder = dataset.folder
        self.redact = str
        dataset.destination.capabilities = replace(dataset.destination.capabilities, checkpoint_seconds=0)
        self.tables = {}
        self.changes = []  # of the stream `t`, after its snapshot
        self.version = None
        self.unique = ("id",)
        self.sent = 0  # rows, in the last run

    def sync(self, dies_after=None, error=SourceUnavailableError, **options):
        self.dataset.forget_copy()
        self.sent, self._parts_left, self._error = 0, dies_after, error
        entries = [{"tap_stream_id": id, "schema": SCHEMA, "key_properties": ["id"]} for id in self.tables]
        catalog = Catalog.parse(json.dumps({"streams": entries}), "catalog")
        settings = self.dataset.settings(checkpoint={"rows": 1}, **self.settings)
        selection = replace(select(catalog, None, settings, {}), kind="database")
        report = sync_source(self, selection, self.dataset.destination, "raw", settings, Warnings(), **options)
        assert all(stream.balanced for stream in report.streams.values())
        assert isinstance(report.error, error) == (dies_after is not None), report.error
        return report

    @contextmanager
    def read(self, request, observer):
        yield SimpleNamespace(events=lambda: self._events(request), acknowledge=lambda _: None)

    def _events(self, request):
        marks = json.loads(request.state or "{}").get("bookmarks", {})
        for id in request.streams:
            notes = {json.dumps(rows): rows for rows in self.tables[id]}
            kept = tuple(note for note in request.snapshots.get(id, ()) if note in notes)
            yield StreamSchema(id, SCHEMA, ("id",))
            yield SnapshotStart(id, kept, self.unique)
            for note, rows in notes.items():
                if note in kept:
                    continue
                yield self._batch(id, rows)
                if self._parts_left == 0:
                    raise self._error("gone")
                self._parts_left = self._parts_left and self._parts_left - 1
                yield SnapshotPart(id, note)
                yield Checkpoint(json.dumps({"bookmarks": marks}))
            yield SnapshotEnd(id)
            if self.version:
                yield Complete(id, Version(self.version))
            if self.changes and id == "t":
                yield self._batch(id, self.changes)
            marks[id] = {"at": len(notes)}
            yield Checkpoint(json.dumps({"bookmarks": marks}))

    def _batch(self, id, rows):
        self.sent += len(rows)
        batch = batch_of(id, rows)
        return replace(batch, meta={VERSION: pa.repeat(self.version, len(rows))}) if self.version else batch
