"""A dataset's `_tapgate/manifest.json`. Every later release must read it, so field names never change."""

from collections.abc import Iterator

import msgspec

from tapgate.core.stored import FORMAT_VERSION, SourceFacts, Table
from tapgate.destinations.base import check_format


class TableFiles(msgspec.Struct):
    """Files are listed as ranges of their numbers, so that appending makes the manifest no longer."""

    source: str | None = None  # None for Tapgate's own tables
    stream: str | None = None
    files: list[tuple[int, int]] = []  # first and last
    last_file: int = 0  # no number is given twice
    rows: int = 0
    change_log: bool = False
    last_offset: int = 0
    relaxed: list[tuple[str, ...]] = []  # required fields that have held null
    has_versions: bool = False
    least_version: int | None = None  # an activation of this version, or of a lower one, would change no row

    def numbers(self) -> Iterator[int]:
        return (number for first, last in self.files for number in range(first, last + 1))

    def add_file(self) -> int:
        self.last_file = first = self.last_file + 1
        if self.files and self.files[-1][1] == first - 1:
            first = self.files.pop()[0]
        self.files.append((first, self.last_file))
        return self.last_file

    def remove_file(self, number: int) -> None:
        around = (((first, min(last, number - 1)), (max(first, number + 1), last)) for first, last in self.files)
        self.files = [(first, last) for pair in around for first, last in pair if first <= last]


class SourceEntry(msgspec.Struct):
    revision: int = 0
    state: str | None = None  # JSON, as text so that no reader rounds it
    next_sequence: int = 1
    facts: SourceFacts = SourceFacts()
    definitions: dict[str, Table] = {}  # by stream


class _Versioned(msgspec.Struct):
    format_version: int


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    format: str
    tables: dict[str, TableFiles] = {}
    sources: dict[str, SourceEntry] = {}


def parse_manifest(text: bytes, dataset: str) -> Manifest:
    """Parse it or raise `msgspec.DecodeError`. The version is read first, as a later one may have another shape."""
    check_format(msgspec.json.decode(text, type=_Versioned).format_version, dataset)
    return msgspec.json.decode(text, type=Manifest)
