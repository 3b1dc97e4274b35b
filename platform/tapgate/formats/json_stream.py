"""The records of JSON and JSON Lines files, one in memory at once and as written, so that numbers keep digits."""

import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec

from tapgate.formats.text import MOST_CHARACTERS, BadRow, Row, TextFile, UnreadableFile
from tapgate.schema.values import excerpt

_READ_CHARACTERS = 2**20
_LONGEST_WORD = 16  # this near the end of what was read, a number, an escape or `-Infinity` may be cut
_NOT_JSON = {
    "/": "a comment",
    "#": "a comment",
    "`": "a code fence, ```",
    "'": "single quotes",
    "“": "curly quotes",
    "\xa0": "a no-break space, U+00A0",
    "\0": "NUL bytes, as UTF-16 has when the stream's `encoding` does not name it",
}

_skip_spaces = json.decoder.WHITESPACE.match  # type: ignore[attr-defined]


class Scanner:
    """Finds where a value ends, and whether one of its objects gives a name two values, of which one would be lost."""

    def __init__(self) -> None:
        self._repeated: str | None = None
        self._decoder = json.JSONDecoder(
            parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode, object_pairs_hook=self._object
        )

    def scan(self, text: str, start: int = 0) -> tuple[Any, int]:
        """Give the value, with numbers as the bytes of their spelling, and where it ends."""
        self._repeated = None
        return self._decoder.raw_decode(text, start)

    def repetition(self, line: int, last_line: int, text: str) -> BadRow | None:
        """Give a bad row if the value last scanned gave a name two values."""
        if self._repeated is None:
            return None
        return BadRow(line, last_line, "it gives one field two values", text, excerpt(self._repeated))

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            self._repeated = next((name for name, value in pairs if fields[name] != value), self._repeated)
        return fields


def read_json(file: TextFile, record_path: str | None = None) -> Iterator[Row | BadRow]:
    """Yield each record as a `msgspec.Raw`, as it was written. `UnreadableFile` may come after some of them."""
    steps = record_path.strip("/").split("/" if "/" in record_path else ".") if record_path else []
    with file.reader() as reader:
        cursor = _Cursor(reader)
        try:
            while cursor.peek():  # several documents may follow one another
                yield from _records(cursor, steps)
        except RecursionError:
            raise UnreadableFile(f"line {cursor.line} is nested too deeply. Correct the file") from None


def _records(cursor: "_Cursor", steps: Sequence[str]) -> Iterator[Row | BadRow]:
    if cursor.peek() == "[":
        for _ in cursor.items("]"):
            yield from _under(cursor, steps) if steps else [_row(cursor)]
    else:
        yield from _under(cursor, steps) if steps else [_row(cursor)]


def _under(cursor: "_Cursor", steps: Sequence[str]) -> Iterator[Row | BadRow]:
    line, is_found = cursor.line, False
    members = cursor.items("}") if cursor.peek() == "{" else ()
    for _ in members:
        if cursor.peek() != '"':
            raise cursor.fault("Expecting property name enclosed in double quotes")
        name = cursor.value()[0]
        cursor.take(":")
        is_found |= name == steps[0]
        if name == steps[0] and cursor.peek() != "n":  # null holds no records
            yield from _records(cursor, steps[1:])
        else:
            cursor.value()
    if not is_found:
        raise UnreadableFile(
            f"the value at line {line} has no field `{steps[0]}`. Correct the file, or the stream's `record_path`"
        )


def _row(cursor: "_Cursor") -> Row | BadRow:
    cursor.peek()
    line = cursor.line
    value, text = cursor.value()
    if not isinstance(value, dict):
        return BadRow(line, cursor.line, "not a JSON object", text)
    if bad := cursor.scanner.repetition(line, cursor.line, text):
        return bad
    return Row(line, cursor.line, msgspec.Raw(text.replace("\n", " ").replace("\r", " ").encode()))


class _Cursor:
    def __init__(self, reader: IO[str]) -> None:
        self.line = 1
        self.scanner = Scanner()
        self._reader = reader
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Give the next character that is no space, or "" at the end."""
        while True:
            end = _skip_spaces(self._text, self._at).end()
            if end < len(self._text) or not self._read_more():
                self._move_to(end)
                if not self._text.startswith("\ufeff", end):  # files joined by `cat` have a mark in the middle
                    return self._text[end : end + 1]
                self._at += 1

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.fault(f"Expecting '{mark}'")
        self._at += 1

    def items(self, closing: str) -> Iterator[None]:
        """Go from an opening bracket to its end, stopping before each item, which the caller must take."""
        self._at += 1
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.take(",")
        self._at += 1

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = self.scanner.scan(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.fault(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            if end <= len(self._text) - _LONGEST_WORD or not self._read_more():
                return value, self._move_to(end)

    def fault(self, cause: str) -> UnreadableFile:
        if self._at >= len(self._text):
            cause = "it ends too soon"
        elif self._text[self._at] in _NOT_JSON:
            cause = f"it has {_NOT_JSON[self._text[self._at]]}"
        return UnreadableFile(
            f"line {self.line} is not valid JSON ({cause}). "
            "Correct the file, or set the stream's `format` to jsonl if each line is a record"
        )

    def _move_to(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        self.line += passed.count("\n") + (passed.count("\r") - passed.count("\r\n") if "\r" in passed else 0)
        return passed

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MOST_CHARACTERS:
            raise UnreadableFile(
                f"the value at line {self.line} has more than {MOST_CHARACTERS:,} characters. "
                "Set the stream's `record_path` to the records within it"
            )
        more = self._reader.read(max(_READ_CHARACTERS, min(held, MOST_CHARACTERS - held)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def read_json_lines(file: TextFile) -> Iterator[Row | BadRow]:
    """Yield each line's record as a `msgspec.Raw`, as it was written."""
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
