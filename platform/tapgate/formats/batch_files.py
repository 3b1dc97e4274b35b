"""The files of a BATCH message, read as the records they hold."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.formats.arrow_records import json_records

_BLOCK_BYTES = 2**17


def local_path(url: str, folder: Path) -> Path:
    if "://" not in url:
        return folder / url
    if not url.startswith("file://"):
        raise SourceError(
            f"A BATCH names a file on {urlsplit(url).scheme}://, and only local files are read. "
            "Point the tap's batch storage at a local folder, or turn its batching off."
        )
    # Taps write file://relative/path as well, and not all of them escape.
    spelt = folder / re.sub("^file://(localhost(?=/))?", "", url)
    return spelt if spelt.exists() else Path(unquote(str(spelt)))


def batch_blocks(path: Path, format_: str) -> Iterator[bytes]:
    """Yield the file as JSON Lines, whatever its format."""
    if format_ not in ("jsonl", "parquet"):
        raise SourceError(f"A BATCH is encoded as {format_!r}. Set the tap's batch format to jsonl or parquet.")
    with _reading(path), path.open("rb") as file:
        # The first bytes decide: taps call Parquet gzip when only its pages are.
        is_gzip = file.peek(2).startswith(b"\x1f\x8b")
        content = gzip.GzipFile(fileobj=file) if is_gzip else file
        if format_ == "jsonl":
            yield from iter(partial(content.read, _BLOCK_BYTES), b"")
            return
        from tapgate.formats.parquet import open_parquet

        parquet = open_parquet(pa.BufferReader(content.read()) if is_gzip else file)
        for batch in parquet.iter_batches(batch_size=8192):
            for records in json_records(batch):
                yield b"\n".join([*records, b""])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, OverflowError, zlib.error, pa.ArrowException) as error:
        raise SourceError(
            f"The BATCH file {path} cannot be read: {error}. Keep the tap's batch files until the load ends, "
            "and run again."
        ) from None
