"""A tap's output, cut into lines without ever holding more than one message."""

import codecs
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tapgate.core.encodings import MARK_BYTES, encoding_of

KEPT_OF_A_LONG_LINE = 2**20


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
