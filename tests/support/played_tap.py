"""A source whose tap plays a script."""

import json
import shlex
import sys

from support.warehouse import Warnings, messages
from tapgate.pipeline import stored
from tapgate.pipeline.sync import sync_source
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import select
from tapgate.sources.singer import Tap

PLAY = """
import pathlib, sys
given = pathlib.Path(sys.argv[sys.argv.index("--state") + 1]).read_text() if "--state" in sys.argv else "null"
pathlib.Path("given.json").write_text(given)
sys.stdout.buffer.write(pathlib.Path("script").read_bytes())
sys.stderr.write(pathlib.Path("log").read_text())
sys.exit(int(pathlib.Path("exit").read_text()))
"""
FIELDS = {"id": {"type": "integer"}, "v": {"type": ["integer", "null"]}}


def entry(id, name=None, **metadata):
    metadata = [{"breadcrumb": [], "metadata": {"table-key-properties": ["id"], **metadata}}]
    return {"tap_stream_id": id, "stream": name or id, "schema": {"properties": FIELDS}, "metadata": metadata}


def sends(stream, *ids, fields=FIELDS):
    return "\n".join(
        [f'SCHEMA {stream} ["id"] {json.dumps(fields)}', *(f'RECORD {stream} {{"id":{id}}}' for id in ids)]
    )


class Source:
    def __init__(self, warehouse, name="s"):
        self.name = name
        self.warehouse = warehouse
        self.entries = [entry("a"), entry("b")]
        self.package = None
        self.log = ""

    def sync(self, *script, only=None, patterns=None, exit=0, full_refresh=False, **config):
        folder = self.warehouse.folder
        (folder / "play.py").write_text(PLAY)
        (folder / "script").write_bytes(messages("\n".join(script)))
        (folder / "log").write_text(self.log)
        (folder / "exit").write_text(str(exit))
        tap = Tap(shlex.join([sys.executable, "play.py"]), {"password": "hunter22"}, folder, folder, self.package)
        settings = self.warehouse.settings(**config)
        selection = select(Catalog.parse(json.dumps({"streams": self.entries}), "test"), patterns, settings)
        self.told = Warnings()
        return sync_source(
            tap, selection, self.warehouse.destination, self.name, settings, self.told, only, full_refresh
        )

    @property
    def given(self):
        return json.loads((self.warehouse.folder / "given.json").read_text())

    @property
    def state(self):
        return json.loads(stored.read_state(self.warehouse.destination, self.name) or "null")
