"""The output of several tap processes as that of one.

A run commits all that came before a STATE. So each process's lines are held until its own next STATE, and a STATE goes
out only while every line before it has its bookmark in it. Otherwise a failed run would store records that the next
one reads again.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from tapgate.core.errors import SourceError
from tapgate.core.events import Record, StreamSchema, Unreadable
from tapgate.singer import messages
from tapgate.singer.messages import LongLine, OpenEnd
from tapgate.sources.singer.shares import Shares

# Past this a process's lines go out early, and checkpoints wait for it. Not to disk: masks have yet to see them.
HELD_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**17

Part = list[bytes] | LongLine | OpenEnd


class _Envelope(msgspec.Struct, gc=False):
    type: str
    stream: str = ""


_decode = msgspec.json.Decoder(_Envelope).decode


class Merger:
    def __init__(self, shares: Shares, processes: int) -> None:
        self._shares = shares
        self._held: list[list[bytes | LongLine]] = [[] for _ in range(processes)]
        self._held_bytes = [0] * processes
        self._own_streams: list[set[str]] = [set() for _ in range(processes)]
        self._ahead: set[int] = set()  # the processes with lines that went out before their STATE
        self._state: dict[str, Any] | None = None  # merged, and not sent yet

    def take(self, process: int, part: Part) -> Iterator[bytes]:
        lines = _ended(part) if isinstance(part, OpenEnd) else part
        if isinstance(lines, LongLine):
            self._held[process].append(lines)
            self._held_bytes[process] += len(lines.head)
        else:
            yield from self._take_lines(process, lines)
        if process in self._ahead or self._held_bytes[process] > HELD_BYTES:
            if self._held[process]:
                self._ahead.add(process)
            yield from self._release(process)

    def finish(self) -> Iterator[bytes]:
        """Once every process has ended well."""
        for process in range(len(self._held)):
            yield from self._release(process)
        yield from self._state_line()

    def _take_lines(self, process: int, lines: list[bytes]) -> Iterator[bytes]:
        held, own = self._held[process], self._own_streams[process]
        for line in lines:
            try:
                envelope = _decode(line)
                is_plain_record = envelope.type == "RECORD" and envelope.stream in own
            except (ValueError, RecursionError):
                is_plain_record = False
            match None if is_plain_record else messages.parse_message(line):
                case None:
                    pass
                case messages.State(value):
                    self._state = self._shares.merge(process, value)
                    yield from self._release(process)
                    self._ahead.discard(process)
                    if not self._ahead:
                        yield from self._state_line()
                    continue
                case StreamSchema(stream) | messages.ActivateVersion(stream):
                    if self._shares.is_anothers(process, stream):  # some taps declare what is not selected too
                        continue
                case Record(stream) | messages.Batch(stream):
                    self._shares.check_sender(process, stream)
                    own.add(stream)
            held.append(line)
            self._held_bytes[process] += len(line)

    def _release(self, process: int) -> Iterator[bytes]:
        block: list[bytes] = []
        size = 0
        for line in self._held[process]:
            if isinstance(line, LongLine):
                yield b"".join(block)
                block, size = [], 0
                yield from _as_long(line)
                continue
            block.append(line)
            if (size := size + len(line)) >= _BLOCK_BYTES:
                yield b"".join(block)
                block, size = [], 0
        yield b"".join(block)
        self._held[process].clear()
        self._held_bytes[process] = 0

    def _state_line(self) -> Iterator[bytes]:
        if self._state is not None:
            state, self._state = self._state, None
            yield messages.message_line("STATE", value=state)


def _ended(end: OpenEnd) -> list[bytes] | LongLine:
    """With its newline, or the next process's first line would be joined to it."""
    message = messages.parse_message(end.line.head if isinstance(end.line, LongLine) else end.line)
    if isinstance(message, Unreadable) and not message.is_whole:
        raise SourceError(
            "The output of a tap process is cut: its last line is not a whole message. "
            "What came before the last STATE is loaded. Find out why the tap stopped, and run it again."
        )
    return end.line if isinstance(end.line, LongLine) else [end.line + b"\n"]


def _as_long(line: LongLine) -> Iterator[bytes]:
    """Its start and its length, which is all that the run keeps of a line past the limit."""
    head = line.head.removesuffix(b"\n")
    yield head
    for sent in range(len(head), line.length, _BLOCK_BYTES):
        yield b" " * min(_BLOCK_BYTES, line.length - sent)
    yield b"\n"
