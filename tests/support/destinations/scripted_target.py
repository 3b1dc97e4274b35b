"""A Singer target that notes its input in `received.jsonl`, unless the file `mischief` names something else to do."""

import json
import sys
import time
from pathlib import Path

config = Path(sys.argv[2]).read_text()
mischief = Path("mischief").read_text() if Path("mischief").exists() else ""

if mischief == "dies":
    sys.exit(f"cannot log in with {config}")
if mischief == "leaves":
    sys.exit()
if mischief == "hangs":
    time.sleep(600)
if mischief == "floods":
    for stream in (sys.stderr, sys.stdout):
        stream.write("chatter\n" * 500_000)

lines = sys.stdin.buffer.readlines()
with Path("received.jsonl").open("ab") as file:
    file.writelines(lines)
if mischief == "echoes another":
    print(json.dumps({"tapgate_load": "of yesterday"}))
elif mischief != "never echoes":
    print(json.dumps(json.loads(lines[-1])["value"]))
sys.exit(3 if mischief == "echoes and fails" else 0)
