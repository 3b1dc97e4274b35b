"""Nameless temporary files on a disk that may be full."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO


def discard(file: IO[bytes]) -> None:
    """`close` tries a failed write again, and its error would take the place of the one that was explained."""
    with suppress(OSError):
        file.close()


@contextmanager
def spooled_file(memory_bytes: int) -> Iterator[IO[bytes]]:
    file = tempfile.SpooledTemporaryFile(memory_bytes)  # noqa: SIM115
    try:
        yield file
    finally:
        discard(file)
