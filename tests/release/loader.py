"""Run `tapgate load` many times in one process, and describe what each load stored.

The release's Python runs this file too, so it uses nothing of Tapgate but the command's entry point. Each line on
stdin is a folder that holds `config.json` and `input.jsonl`. Each line on stdout is the result, as JSON.
"""

import gc
import io
import json
import os
import sys
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb

from tapgate.cli.main import load, main

COMMAND = ["tapgate", "load", "--to", "duckdb:///w.duckdb", "--dataset", "raw", "--config", "config.json"]
# Of Tapgate's own tables, the columns that do not name a load or its time.
OWN_COLUMNS = {
    "_tapgate_state": lambda name: name in ("source", "state", "next_sequence"),
    "_tapgate_tables": lambda name: name != "load_id",
    "_tapgate_bad_records": lambda name: name not in ("id", "load_id", "rejected_at"),
}
JSON_COLUMNS = {"_tapgate_state": ["state"], "_tapgate_tables": ["definition"], "_tapgate_bad_records": ["record"]}


def run_command():
    """Load input.jsonl, and return the exit code, the acknowledged states and the messages."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True) for _ in range(2))
    sys.argv = COMMAND + (["--complete"] if any(option.name == "complete" for option in load.params) else [])
    with Path("input.jsonl").open() as sys.stdin, redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as stop:
            exit_code = stop.code
        except Exception:
            exit_code = traceback.format_exc()
    gc.unfreeze()  # the command freezes all objects, as it expects the process to end
    states = [normal_json(line) for line in stdout.buffer.getvalue().splitlines()]
    return exit_code, states, stderr.buffer.getvalue().decode()


def normal_json(text):
    """Spell JSON in one way, keeping each number's digits. Return other text as it is."""
    try:
        parsed = json.loads(text, parse_float=Decimal)
    except (ValueError, TypeError, RecursionError, ArithmeticError):
        return text
    return json.dumps(parsed, sort_keys=True, default=lambda number: f"<{number}>")


def read_tables(engine):
    if not Path("w.duckdb").exists():
        return {}
    engine.execute(f"attach '{Path('w.duckdb').resolve()}' as warehouse (read_only)")
    try:
        columns = {}
        for table, name, type_ in engine.execute(
            "select table_name, column_name, data_type from duckdb_columns() "
            "where database_name = 'warehouse' and schema_name = 'raw' order by table_name, column_index"
        ).fetchall():
            if table not in ("_tapgate_loads", "_tapgate_notes"):
                columns.setdefault(table, {})[name] = type_
        return {
            table: {"columns": list(types.items()), "rows": read_rows(engine, table, types)}
            for table, types in columns.items()
        }
    finally:
        engine.execute("detach warehouse")


def read_rows(engine, table, types):
    names = list(filter(OWN_COLUMNS.get(table, lambda name: name != "_tapgate_load_id"), types))
    selected = ", ".join('"{}"::varchar'.format(name.replace('"', '""')) for name in names)
    found = engine.execute(f'select {selected} from warehouse.raw."{table}"').fetchall()
    rows = [dict(zip(names, values, strict=True)) for values in found]
    for row in rows:
        for name in JSON_COLUMNS.get(table, []):
            row[name] = normal_json(row[name])
        if is_recent(row.get("_sdc_deleted_at")):
            row["_sdc_deleted_at"] = "the time of the load"
    return sorted(rows, key=lambda row: (int(row.get("_tapgate_sequence") or 0), json.dumps(row)))


def is_recent(text):
    """Say whether a time is the clock's. The inputs' own are years old."""
    try:
        return abs(datetime.now(UTC) - datetime.fromisoformat(text)) < timedelta(hours=1)
    except (TypeError, ValueError):
        return False


def serve():
    requests, answers = sys.stdin, os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing else that prints can be taken for an answer
    engine = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    engine.execute("set TimeZone = 'UTC'")
    for folder in requests:
        with chdir(folder.rstrip("\n")):
            exit_code, states, said = run_command()
            result = {"exit": exit_code, "states": states, "said": said, "tables": read_tables(engine)}
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    serve()
