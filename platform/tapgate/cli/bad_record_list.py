"""`tapgate bad-records list`."""

import csv
import json
import os
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import IO, Any

import pyarrow as pa

from tapgate.cli.bad_record_scope import BadRecordScope
from tapgate.cli.text import counted, one_line, say, table
from tapgate.core.bad_records import BAD_RECORD_ROW
from tapgate.core.errors import ConfigError
from tapgate.project.project import Project

_COLUMNS = [field.name for field in BAD_RECORD_ROW.fields if not field.name.startswith("_")]
_ROWS_IN_A_TABLE = 50
_CELL_WIDTH = 120
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Row = dict[str, Any]


def list_bad_records(scope: BadRecordScope, limit: int | None, form: str) -> None:
    if form == "table":
        _show_table(scope, limit or _ROWS_IN_A_TABLE)
        return
    # Spooled, so that a slow reader such as a pager does not hold the destination against a sync.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as spool:
        (_write_json if form == "json" else _write_csv)(_rows(scope, limit), spool)
        spool.seek(0)
        try:
            sys.stdout.buffer.writelines(line.encode() for line in spool)
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _rows(scope: BadRecordScope, limit: int | None) -> Iterator[Row]:
    for batch in scope.destination.bad_records(scope.name, scope.which, limit):
        times = batch["rejected_at"].cast(pa.int64()).to_pylist()  # as datetimes they would need a time zone database
        for row, micros in zip(batch.select(_COLUMNS).drop_columns("rejected_at").to_pylist(), times, strict=True):
            row["rejected_at"] = (_EPOCH + timedelta(microseconds=micros)).isoformat(timespec="microseconds")
            yield {name: row[name] for name in _COLUMNS}


def _write_json(rows: Iterable[Row], file: IO[str]) -> None:
    """Write JSON in ASCII, so that no character acts on a terminal.

    `record` stays text, as parsing it could round a number.
    """
    file.write("[")
    for number, row in enumerate(rows):
        file.write(f"{',' if number else ''}\n{json.dumps(row)}")
    file.write("\n]\n")


def _write_csv(rows: Iterable[Row], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(map(_csv_cell, row.values()) for row in rows)


def _csv_cell(value: str | bool | None) -> str:
    text = str(value).lower() if isinstance(value, bool) else one_line(value or "")
    # In much of the world a spreadsheet splits at semicolons, so a cell may start after each.
    return ";".join(f"'{part}" if _starts_formula(part) else part for part in text.split(";"))


def _starts_formula(text: str) -> bool:
    """Allow for spreadsheets that skip spaces and quotes, or take the full-width signs too."""
    return unicodedata.normalize("NFKC", text).lstrip(' "').startswith(("=", "+", "-", "@"))


def _show_table(scope: BadRecordScope, limit: int) -> None:
    rows = list(_rows(scope, limit))
    only_kept = tuple(scope.which.statuses) == ("kept",)
    kind = "kept bad record" if only_kept else "bad record"
    if not rows:
        filtered = replace(scope.which, statuses=()).by_column() or scope.which.since
        say(f"{scope.name} has no {kind}s{' that match' if filtered else ''}.")
        return
    columns = ["id", "stream", "key", "reason", "action", "status", "message"]
    if only_kept:
        columns.remove("status")
    redact = _redactor(scope)
    rows = [row | {name: redact(row[name]) for name in ("key", "message") if row[name]} for row in rows]
    cells = [[_cut(row[name] or "-") for name in columns] for row in rows]
    say("\n".join(table([columns, *cells], left=range(len(columns)))))
    total = sum(count.records for count in scope.destination.count_bad_records(scope.name, scope.which))
    shown = f"; these are the newest {len(rows):,} (see --limit)" if total > len(rows) else ""
    say(f"\n{counted(total, kind)}{shown}. `--format json` shows the records themselves.")


def _redactor(scope: BadRecordScope) -> Callable[[str], str]:
    """Return a function that hides secrets, as the table ends up in logs.

    Secrets are known only in a project whose variables are set.
    """
    with suppress(ConfigError):
        if isinstance(scope.origin, Project):
            return scope.origin.source(scope.name).reader().redact
    return str


def _cut(text: str) -> str:
    return text if len(text) <= _CELL_WIDTH else f"{text[:_CELL_WIDTH]}…"
