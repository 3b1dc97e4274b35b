"""Bytes to text. It is UTF-8, or what its byte order mark or a setting says. Nothing is guessed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

MARK_BYTES = 4
_MARKS = {  # UTF-32 first, as its mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CHUNK_BYTES = 2**20


class NotText(ValueError):
    def __init__(self, line: int, encoding: str) -> None:
        super().__init__(f"line {line} is not {encoding.upper()} text")


def encoding_of(head: bytes, given: str | None = None) -> tuple[str, int]:
    """Name the encoding of text that begins with `head`, and give the length of its mark. A mark wins over `given`."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    return codecs.lookup(given or "utf-8").name.removesuffix("-sig"), 0


@contextmanager
def text_reader(data: IO[bytes], given: str | None = None) -> Iterator[IO[str]]:
    """Read `data` from its start, with line ends as they are, and leave it open. Raises `NotText`."""
    data.seek(0)
    encoding, start = encoding_of(data.read(MARK_BYTES), given)
    data.seek(start)
    reader = io.TextIOWrapper(data, encoding, newline="")
    try:
        yield reader
    except UnicodeDecodeError as error:
        raise NotText(_line_at(data, data.tell() - len(error.object) + error.start, encoding), encoding) from None
    except UnicodeError:  # `utf-16` without a mark, which leaves the byte order open
        raise NotText(1, encoding) from None
    finally:
        if not data.closed:
            reader.detach()


def decode(data: bytes) -> str:
    """Decode a whole file. Raises `NotText`."""
    with text_reader(io.BytesIO(data)) as reader:
        return reader.read()


def _line_at(data: IO[bytes], offset: int, encoding: str) -> int:
    data.seek(0)
    feeds = returns = 0
    while chunk := data.read(min(_CHUNK_BYTES, offset - data.tell())):
        feeds += chunk.count("\n".encode(encoding))
        returns += chunk.count("\r".encode(encoding))
    return max(feeds, returns) + 1
