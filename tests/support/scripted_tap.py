"""A Singer tap that plays the `script.json` of its folder, and notes each call in `calls.jsonl`."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for option in ("--config", "--catalog", "--state"):
    parser.add_argument(option, type=lambda name: json.loads(Path(name).read_text()))
parser.add_argument("--discover", action="store_true")
args = parser.parse_args()
script = json.loads(Path("script.json").read_text())
with Path("calls.jsonl").open("a") as calls:
    print(json.dumps({"discover": args.discover, "config": args.config, "pid": os.getpid()}), file=calls)


def send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def schema_of(stream: dict) -> dict:
    return {"type": "object", "properties": stream["properties"]}


for line in script.get("stderr", []):
    print(line.replace("CONFIG", json.dumps(args.config)), file=sys.stderr, flush=True)

if args.discover:
    send(
        streams=[
            {"tap_stream_id": n, "stream": n, "schema": schema_of(s), "key_properties": ["id"], **s.get("entry", {})}
            for n, s in script["streams"].items()
        ]
    )
    sys.exit()

selected = {
    entry["tap_stream_id"]
    for entry in args.catalog["streams"]
    if any(not node["breadcrumb"] and node["metadata"].get("selected") for node in entry["metadata"])
}
bookmarks = (args.state or {}).get("bookmarks", {})
for name, stream in script["streams"].items():
    if name in selected or stream.get("uninvited"):
        send(type="SCHEMA", stream=name, schema=schema_of(stream), key_properties=["id"])
        for record in stream["records"][bookmarks.get(name, {}).get("sent", 0) :]:
            send(type="RECORD", stream=name, record=record)
        bookmarks[name] = {"sent": len(stream["records"])}
        send(type="STATE", value={"bookmarks": bookmarks})
for line in script.get("stdout", []):
    print(line, flush=True)
if script.get("hang"):
    Path("hanging").touch()
    time.sleep(600)
sys.exit(script.get("exit", 0))
