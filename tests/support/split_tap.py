"""A Singer tap whose process plays, from the `plays.json` of its folder, the steps of each stream that it is given."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for option in ("--config", "--catalog", "--state"):
    parser.add_argument(option, type=Path)
args = parser.parse_args()
plays = json.loads(Path("plays.json").read_text())
selected = [
    entry["tap_stream_id"]
    for entry in json.loads(args.catalog.read_text())["streams"]
    if any(not node["breadcrumb"] and node["metadata"].get("selected") for node in entry["metadata"])
]
state_file = args.config.with_name("state.json")
given = json.loads(args.state.read_text()) if args.state else None
Path(f"call-{'+'.join(selected)}.json").write_text(json.dumps({"state": given, "pid": os.getpid()}))

for stream in selected:
    for step in plays[stream]:
        match step:
            case {"write": text}:
                print(text, end="", flush=True)
            case {"touch": name}:
                Path(name).touch()
            case {"wait_for": name}:
                while not Path(name).exists():
                    time.sleep(0.01)
            case {"copy_acknowledged_to": name}:
                while not state_file.exists():
                    time.sleep(0.01)
                Path(name).write_text(state_file.read_text())
            case {"exit": code}:
                sys.exit(code)
            case message:
                print(json.dumps(message), flush=True)
