"""JSON Lines. A good line is passed on as it was written, so its numbers keep their digits."""

import json
from collections.abc import Iterator

import msgspec

from tapgate.formats.json_stream import Scanner
from tapgate.formats.text import BadRow, Row, TextFile


def read_json_lines(file: TextFile) -> Iterator[Row | BadRow]:
    """Each record is a `msgspec.Raw` object."""
    scanner = Scanner()
    for number, line in enumerate(file.lines(), 1):
        text = line.lstrip("\ufeff").strip()  # files joined by `cat` have a mark in the middle
        if not text:
            continue
        if cause := _fault(text, scanner):
            yield BadRow(number, number, cause, line.rstrip("\r\n"))
        else:
            yield scanner.repetition(number, number, text) or Row(number, number, msgspec.Raw(text.encode()))


def _fault(text: str, scanner: Scanner) -> str | None:
    try:
        _, end = scanner.scan(text)  # takes NaN and half surrogate pairs, which are the contract's business
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, len(text) - len(text[end:].lstrip()))
    except json.JSONDecodeError as error:
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except RecursionError:
        return "it is nested too deeply"
    return None if text.startswith("{") else "not a JSON object"
