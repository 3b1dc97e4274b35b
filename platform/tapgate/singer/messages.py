"""Singer messages, one to a line."""

import codecs
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import msgspec

from tapgate.core.encodings import MARK_BYTES, encoding_of
from tapgate.core.errors import SourceError
from tapgate.core.events import Record, StreamSchema, Unreadable
from tapgate.core.settings import MAX_DEPTH
from tapgate.schema.scalars import MISFIT, reader_for
from tapgate.schema.types import Integer
from tapgate.schema.values import dump_json, excerpt, is_deeper, is_unicode, parse_json, printable

# In a RECORD that holds a file's bad row as text: its place and cause. That quotes no value, so it outlasts masks.
FAULT = "_tapgate_fault"
SOURCE_FILE = "_sdc_source_file"  # the field in which taps of files name a record's file

_read_integer = reader_for(Integer(), cast=True)
_MAX_LEVELS = MAX_DEPTH + 1  # the record inside its message
_STREAM = re.compile(rb'"stream"\s*:\s*("(?:[^"\\]|\\.){1,1000}")')


KEPT_OF_A_LONG_LINE = 2**20


@dataclass(frozen=True)
class State:
    value: Any


@dataclass(frozen=True)
class ActivateVersion:
    stream: str
    version: int


@dataclass(frozen=True)
class Batch:
    stream: str
    format: str
    manifest: tuple[str, ...]


@dataclass(frozen=True)
class UnknownType:
    type: str


Message = Record | StreamSchema | State | ActivateVersion | Batch | UnknownType | Unreadable


def message_line(kind: str, **parts: Any) -> bytes:
    return f"{dump_json({'type': kind, **parts})}\n".encode()


def read_version(value: Any) -> int | None:
    version = None if value is None else _read_integer(value)
    return None if version is MISFIT else version


def as_text(line: bytes) -> str:
    return line.decode(errors="backslashreplace").rstrip("\r\n")


def stream_named_in(line: bytes) -> str | None:
    """The stream that a line which cannot be parsed seems to belong to."""
    found = _STREAM.search(line, 0, 4096)
    try:
        return _stream_name(json.loads(found[1])) if found else None
    except ValueError:
        return None


class _PlainState(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    type: Literal["STATE"]
    value: msgspec.Raw


_decode_state = msgspec.json.Decoder(_PlainState).decode


def is_plain_state(line: bytes) -> bool:
    """Whether `parse_message` is sure to give a State, told without building one."""
    try:
        _decode_state(line)
    except (ValueError, RecursionError):
        return False
    return line.isascii() and line.count(b"{") + line.count(b"[") <= _MAX_LEVELS


def parse_message(line: bytes) -> Message | None:
    """None for a blank line."""
    try:
        # Output joined from several files has a BOM in the middle.
        text = line.decode().removeprefix("\ufeff")
        if not text or text.isspace():
            return None
        message = parse_json(text)
    except UnicodeDecodeError as error:
        return Unreadable(f"not UTF-8 at byte {error.start + 1}", as_text(line), stream_named_in(line))
    except json.JSONDecodeError as error:
        cause = f"not JSON ({error.msg.lower()} at character {error.pos + 1})"
        return Unreadable(cause, as_text(line), stream_named_in(line))
    except RecursionError:
        return too_deep(line)
    if text.count("{") + text.count("[") > _MAX_LEVELS and is_deeper(message, _MAX_LEVELS):
        return too_deep(line)
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        return Unreadable("not a Singer message: it has no type", as_text(line))
    fault, row = message.get(FAULT), message.get("record")
    if isinstance(fault, str) and isinstance(row, str):
        return Unreadable(printable(fault), printable(row), _stream_name(message.get("stream")), is_whole=True)
    parsed = _typed(message)
    if isinstance(parsed, str):
        return Unreadable(parsed, as_text(line), _stream_name(message.get("stream")), is_whole=True)
    return parsed


def bare_record(line: bytes, stream: str) -> bytes | Unreadable | None:
    """A line of a BATCH file, once it is sure to be one JSON value and so safe to wrap in a RECORD."""
    line = line.removeprefix(codecs.BOM_UTF8).strip()
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (ValueError, RecursionError):
        try:
            parse_json(line.decode())  # it knows NaN
        except (ValueError, RecursionError):
            return Unreadable("a line of a BATCH file is not JSON", as_text(line), stream) if line else None
    return line


def too_long(head: bytes, length: int, most_bytes: int, stream: str | None) -> Unreadable:
    cause = f"a message of {length:,} bytes passes the {most_bytes:,} of `limits.message_bytes`"
    return Unreadable(cause, as_text(head), stream, "limit", truncated=len(head) < length)


def too_deep(line: bytes) -> Unreadable:
    cause = "nested past the levels that `limits.depth` allows"
    return Unreadable(cause, as_text(line), stream_named_in(line), "limit", is_whole=line.rstrip().endswith(b"}"))


def _stream_name(value: Any) -> str | None:
    return value if isinstance(value, str) and value and is_unicode(value) else None


def _texts(value: Any) -> tuple[str, ...] | None:
    items = [] if value is None else [value] if isinstance(value, str) else value
    return (
        tuple(items) if isinstance(items, list) and all(isinstance(i, str) and is_unicode(i) for i in items) else None
    )


def _typed(message: dict[str, Any]) -> Message | str:
    """The message, or what is wrong with it."""
    kind = message["type"].upper()
    if kind == "STATE":
        return State(message["value"]) if "value" in message else "a STATE without a value"
    if kind not in ("RECORD", "SCHEMA", "ACTIVATE_VERSION", "BATCH"):
        return UnknownType(message["type"])
    stream = _stream_name(message.get("stream"))
    if stream is None:
        return f"a {kind} without a stream name"
    if kind == "RECORD":
        record = message.get("record")
        if not isinstance(record, dict):
            return f"a RECORD that holds {_sketch(record)} in place of an object"
        return Record(stream, record, message.get("version"), message.get("time_extracted"))
    if kind == "SCHEMA":
        keys = _texts(message.get("key_properties"))
        if not isinstance(message.get("schema"), dict) or keys is None:
            return "a SCHEMA needs a schema object, and key_properties as a list of names"
        return StreamSchema(stream, message["schema"], tuple(dict.fromkeys(key for key in keys if key)))
    if kind == "ACTIVATE_VERSION":
        version = read_version(message.get("version"))
        return "an ACTIVATE_VERSION without an integer version" if version is None else ActivateVersion(stream, version)
    encoding, manifest = message.get("encoding"), _texts(message["manifest"]) if "manifest" in message else None
    if not isinstance(encoding, dict) or not isinstance(encoding.get("format"), str) or manifest is None:
        # Not a bad record: the next STATE would pass over all the records in its files.
        raise SourceError(
            f"Stream {stream!r}: a BATCH lacks its encoding's format or its manifest. Turn the tap's batching off."
        )
    return Batch(stream, encoding["format"].lower(), manifest)


def _sketch(value: Any) -> str:
    return "an array" if isinstance(value, list) else excerpt(value, 200)


# A tap's output, cut into lines without ever holding more than one message.


@dataclass(frozen=True)
class LongLine:
    """A line past the limit, of which only the start is kept."""

    head: bytes
    length: int


@dataclass(frozen=True)
class OpenEnd:
    """The last line, when it has no newline."""

    line: bytes | LongLine


def split_lines(blocks: Iterable[bytes], max_bytes: int) -> Iterator[list[bytes] | LongLine | OpenEnd]:
    """Whole lines come in lists, with their newlines, as soon as they have arrived."""
    partial = _PartialLine(max_bytes)
    for block in _as_utf8(iter(blocks)):
        lines = io.BytesIO(block).readlines()
        if not lines:
            yield lines  # the source is waiting
            continue
        rest = b"" if block.endswith(b"\n") else lines.pop()
        if lines and partial.length:
            partial.add(lines[0])
            first = partial.take()
            if isinstance(first, LongLine):
                del lines[0]
                yield first
            else:
                lines[0] = first
        if len(block) <= max_bytes:
            yield lines
        else:
            for line in lines:
                partial.add(line)
                whole = partial.take()
                yield whole if isinstance(whole, LongLine) else [whole]
        partial.add(rest)
    if partial.length:
        yield OpenEnd(partial.take())


class _PartialLine:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pieces: list[bytes] = []
        self.length = 0

    def add(self, piece: bytes) -> None:
        if self.length <= max(self._max_bytes, KEPT_OF_A_LONG_LINE):
            self._pieces.append(piece)
        self.length += len(piece) - piece.endswith(b"\n")

    def take(self) -> bytes | LongLine:
        line, length = b"".join(self._pieces), self.length
        self._pieces, self.length = [], 0
        return line if length <= self._max_bytes else LongLine(line[:KEPT_OF_A_LONG_LINE], length)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Recode what PowerShell has saved as UTF-16. Bytes that are not text spoil only the message that has them."""
    head = b""
    for block in blocks:
        head += block
        if len(head) >= MARK_BYTES:
            break
        yield b""
    encoding, start = encoding_of(head)
    blocks = chain([head[start:]], blocks)
    if encoding == "utf-8":
        yield from blocks
        return
    decode = codecs.getincrementaldecoder(encoding)("backslashreplace").decode
    for block in blocks:
        yield decode(block).encode()
    yield decode(b"", final=True).encode()


# A tap's state is opaque, except that most taps keep each stream's part under `bookmarks.<stream>`.


def bookmarks_of(state: Any) -> dict[str, Any] | None:
    """The bookmarks by name, or None where the state cannot be told apart by stream."""
    if state is None:
        return {}
    if not isinstance(state, dict):
        return None
    if isinstance(state.get("bookmarks"), dict):
        return dict(state["bookmarks"])
    return {} if state.keys() <= {"currently_syncing"} else None


def with_bookmarks(state: Any, bookmarks: dict[str, Any]) -> Any:
    return state if bookmarks == bookmarks_of(state) else {**(state or {}), "bookmarks": bookmarks}


def without_bookmarks(state: Any, names: Collection[str]) -> Any:
    """The state with those streams starting afresh. It must have bookmarks."""
    bookmarks = bookmarks_of(state)
    assert bookmarks is not None
    state = with_bookmarks(state, {name: mark for name, mark in bookmarks.items() if name not in names})
    if state and isinstance(state.get("currently_syncing"), str) and state["currently_syncing"] in names:
        return {**state, "currently_syncing": None}
    return state


def merge_bookmarks(old: dict[str, Any], new: dict[str, Any], may_move: Callable[[str], bool]) -> dict[str, Any]:
    """Each bookmark from `new` where it may move, else from `old`."""
    sides = {name: new if may_move(name) else old for name in (*new, *old)}
    return {name: side[name] for name, side in sides.items() if name in side}
