"""`tapgate schema` and `tapgate convert`."""

import sys
from pathlib import Path
from typing import Any

from tapgate.cli.terminal import counted, lines, one_line, say


def print_schema(**options: Any) -> None:
    from tapgate.convert.schema_files import convert_schema

    text = convert_schema(**options)
    sys.stdout.buffer.write((lines(text) if options["to"] == "markdown" else text).encode())
    sys.stdout.flush()


def write_avro(out: Path, **options: Any) -> int:
    from tapgate.convert.conversion import convert_files

    done = convert_files(out=out, **options)
    for problem in done.problems:
        say(f"Error: {one_line(str(problem))}", sys.stderr)
    for warning in done.warnings:
        say(f"Warning: {one_line(warning)}", sys.stderr)
    written = done.records or not done.problems
    say(f"Wrote {counted(done.records, 'record')} to {out}." if written else f"{out} was not written.", sys.stderr)
    if done.problems:
        files = sum(problem.line is None for problem in done.problems)
        left_out = {"bad record": len(done.problems) - files, "unreadable file": files}
        said = " and ".join(counted(count, noun) for noun, count in left_out.items() if count)
        say(f"Left out {said}. Correct what is named above, and convert again.", sys.stderr)
    return 1 if done.problems else 0
