"""A stream's files on disk: their paths, what their folders' names say, and what has changed since they were read."""

import contextlib
import glob
import gzip
import hashlib
import os
import re
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

import msgspec

from tapgate.core.spool import spooled_file
from tapgate.core.user_input import with_home
from tapgate.formats.text import UnreadableFile
from tapgate.schema.values import printable

_PARTITION = re.compile(r"([^\W\d][^=]*)=(.*)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

_GZIP = b"\x1f\x8b"
_CHUNK_BYTES = 1024 * 1024
_SPARKS_OWN = re.compile(r"(?:^|/)_(?:temporary/|(?:SUCCESS|(?:common_)?metadata|(?:started|committed)_\w+)$)")
_IN_MEMORY_BYTES = 32 * 1024 * 1024
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that file systems have


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the state keeps of a file that was read. Size and digest are of its content once unzipped."""

    size: int
    sha256: str
    stamp: str | None = None  # while it stays the same, the file need not be opened
    since: int = 0  # no row of it has a lower sequence number
    shared: bool = False  # the table also has rows of a former content of its path
    gone: bool = False  # an earlier run found it deleted
    due: bool = False  # the state was reset, so it is read again even if unchanged
    place: int = 0  # in the order of a stream with keys, from 1
    ends_line: bool = False  # it is known to end with a line end
    unread: int = 0  # a checksum of its malformed lines
    heir: str | None = None  # the file, most often itself, whose malformed lines may be those of some of its rows

    @property
    def has_one_version(self) -> bool:
        """Tell whether all stored rows of its path are known to be of this content."""
        return bool(self.since) and not (self.shared or self.heir)

    @property
    def modified(self) -> list[str]:
        """Give its time of modification, which a rename keeps."""
        return (self.stamp or "").split("-")[1:2]

    def after(self, earlier: "Mark", is_rewritten: bool = False) -> "Mark":
        """Give the mark for a file whose earlier rows stay."""
        kept = {"since": earlier.since, "place": earlier.place, "unread": earlier.unread, "heir": earlier.heir}
        return msgspec.structs.replace(self, **kept, shared=earlier.shared or is_rewritten, gone=False, due=False)


@dataclass(frozen=True)
class Snapshot:
    """A private copy, so that a file which changes meanwhile is still read and marked as one and the same."""

    data: IO[bytes]
    mark: Mark
    known_bytes: int  # how much of its start was read before


def matching_files(pattern: str, folder: Path) -> list[str]:
    """List the paths as seen from `folder`, by name and with numbers by value: `2.csv` comes before `10.csv`."""
    pattern = str(with_home(pattern))
    if os.path.lexists(folder / pattern):
        found = [pattern]
    else:
        any_case = re.sub(r"(?:\.[A-Za-z]+)+$", lambda suffix: "".join(map(_either_case, suffix[0])), pattern)
        found = glob.glob(any_case, root_dir=folder, recursive=True)  # noqa: PTH207  it may be absolute
    files = {os.path.normpath(path) for path in found if not (folder / path).is_dir()}
    if not _SPARKS_OWN.search(pattern):
        files = {path for path in files if not _SPARKS_OWN.search(Path(path).as_posix())}
    return sorted((path for path in files if not Path(path).name.startswith("~$")), key=natural_order)


def is_untouched(path: str | Path, mark: Mark) -> bool:
    try:
        return mark.stamp is not None and mark.stamp == _stamp(Path(path).stat())
    except OSError:
        return False


@contextlib.contextmanager
def take_snapshot(path: str | Path, earlier: Mark | None = None, most_bytes: int | None = None) -> Iterator[Snapshot]:
    """Copy a file, or about `most_bytes` of it, or raise `UnreadableFile`."""
    with spooled_file(_IN_MEMORY_BYTES) as copy:
        try:
            snapshot = _copy(Path(path), copy, earlier, most_bytes)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UnreadableFile(f"its gzip data is damaged or cut short ({error}). Copy the file again") from None
        except OSError as error:
            raise UnreadableFile(
                f"{error.strerror or error}. Check that it can be read, and that {tempfile.gettempdir()} has room"
            ) from None
        yield snapshot


@contextlib.contextmanager
def snapshot_as(path: Path, mark: Mark | None, known_bytes: int) -> Iterator[Snapshot]:
    """Copy a file as it was when `mark` was taken, without what it has gained since. Without one, copy all."""
    with take_snapshot(path, mark) as snapshot:
        if mark and snapshot.known_bytes != mark.size:
            raise UnreadableFile("it was rewritten during the run")
        mark = mark or snapshot.mark
        snapshot.data.truncate(mark.size)
        yield Snapshot(snapshot.data, mark, known_bytes)


def digests_at(snapshot: Snapshot, sizes: Iterable[int]) -> list[str]:
    """Give the digest of a file's start for each of those sizes, from the least."""
    digest, found, data = hashlib.sha256(), [], snapshot.data
    data.seek(0)
    for size in sorted(sizes):
        while chunk := data.read(min(_CHUNK_BYTES, size - data.tell())):
            digest.update(chunk)
        found.append(digest.hexdigest())
    return found


@contextlib.contextmanager
def open_whole(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for a look at some part of it. It is copied only where it must be unzipped."""
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):  # the snapshot will say what is wrong
            file = stack.enter_context(path.open("rb")) if path.is_file() else None
        yield file if file and not file.peek(2).startswith(_GZIP) else stack.enter_context(take_snapshot(path)).data


def _copy(path: Path, copy: IO[bytes], earlier: Mark | None, most_bytes: int | None) -> Snapshot:
    status = path.stat()
    stamp = _stamp(status)
    if time.time_ns() - status.st_ctime_ns <= _CLOCK_TICK_NS:
        stamp = stamp.rpartition("-")[0]  # so that it matches no file, as this one may change within the same tick
    if not path.is_file():
        raise UnreadableFile("it is not an ordinary file. Narrow the stream's `path`")
    digest = hashlib.sha256()
    size = known_bytes = 0
    earlier_size, end = earlier.size if earlier else 0, b""
    with path.open("rb") as file:
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        while chunk := content.read(min(_CHUNK_BYTES, earlier_size - size) if size < earlier_size else _CHUNK_BYTES):
            copy.write(chunk)
            digest.update(chunk)
            size += len(chunk)
            end = (end + chunk[-4:])[-4:]
            if earlier and size == earlier.size and digest.hexdigest() == earlier.sha256:
                known_bytes = size
            if most_bytes is not None and size >= most_bytes:
                copy.truncate(size - len(chunk) + _whole_lines(chunk))
                break
    copy.flush()  # so that a full disk shows here
    ends_line = end.rstrip(b"\0").endswith((b"\n", b"\r"))
    return Snapshot(copy, Mark(size, digest.hexdigest(), stamp, ends_line=ends_line), known_bytes)


def _whole_lines(chunk: bytes) -> int:
    """Give the length up to the last line end, with the rest of that character in UTF-16 or UTF-32."""
    end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
    while end % 4 and chunk[end : end + 1] == b"\0":
        end += 1
    return end


def _stamp(status: os.stat_result) -> str:
    # A program can set a file's mtime back, but not its ctime.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _either_case(char: str) -> str:
    return f"[{char.lower()}{char.upper()}]" if char.isalpha() else char


def natural_order(path: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))], path


def folder_cells(path: str) -> dict[str, str | None]:
    """Give the columns that folder names such as `region=east` set, unescaped as Hive and Spark escape them."""
    cells: dict[str, str | None] = {}
    for folder in PurePath(printable(path)).parent.parts:
        if found := _PARTITION.fullmatch(folder):
            name, value = (unquote(text, errors="backslashreplace") for text in found.groups())
            cells[name] = None if value in ("", _HIVE_NULL) else value
    return cells
