"""The scripted target as a backend, whose tables are what a faithful target would make of the messages."""

import shlex
import sys
from pathlib import Path

import pyarrow as pa

from support.destinations.backend import Backend
from tapgate.destinations.json_columns import value_from_json
from tapgate.destinations.sql.shaper import shapes_of
from tapgate.project.config.file import ProgramOptions
from tapgate.project.store import Store, TargetSetup
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema
from tapgate.schema.values import parse_json

SCRIPTED_TARGET = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("scripted_target.py"))])
SECRET = "not-for-logs"


def received(folder, *types):
    file = folder / "received.jsonl"
    messages = [parse_json(line.decode()) for line in file.read_bytes().splitlines()] if file.exists() else []
    return [message for message in messages if not types or message["type"] in types]


class ScriptedTarget(Backend):
    def __init__(self, **options):
        self.options = ProgramOptions(**{"command": SCRIPTED_TARGET, **options})

    def open(self, folder, dataset, observer):
        self.folder = folder
        setup = TargetSetup(self.options, {"password": SECRET}, "config")
        return Store("duckdb:///state.duckdb", folder, "url", target=setup).open(dataset, observer)

    def read_table(self, destination, name):
        rows, keys = {}, []
        for number, message in enumerate(each for each in received(self.folder) if each.get("stream") == name):
            if message["type"] == "SCHEMA":
                keys = message["key_properties"]
            elif message["type"] == "RECORD":
                key = tuple(message["record"][key] for key in keys) or number
                ours = {"_tapgate_version": message.get("version"), "_sdc_extracted_at": message.get("time_extracted")}
                rows[key] = rows.get(key, {}) | message["record"] | ours
            else:
                rows = {key: row for key, row in rows.items() if (row["_tapgate_version"] or 0) >= message["version"]}
        tables = destination.read_source("raw").tables.values()
        fields = next(shapes[name].fields for shapes in map(shapes_of, tables) if name in shapes)
        return pa.Table.from_pylist(
            [value_from_json(row, t.Struct(fields)) for row in rows.values()], arrow_schema(fields)
        )
