"""What a source must supply. It speaks Singer, and may send its records as columns too."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from tapgate.core.bulk import Bulk
from tapgate.core.observer import Observer
from tapgate.core.ranges import Range
from tapgate.core.settings import LoadSettings
from tapgate.core.stored import Table
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import Selection


@dataclass(frozen=True)
class Request:
    selection: Selection
    streams: Collection[str]  # the ids to read
    settings: LoadSettings
    state: str | None  # as acknowledged, less the bookmarks of streams that start afresh
    stored_state: str | None  # with those: the run may yet fail, and the next then goes on from here
    range: Range | None = None  # of the one stream. No STATE is sent
    owner: str = ""  # tells this source and its destination from every other
    active_versions: Mapping[str, int | None] = field(default_factory=dict)  # by stream
    incomplete: Collection[str] = ()  # log-based streams whose table may lack rows or values that were read before
    tables: Mapping[str, Sequence[Table]] = field(default_factory=dict)  # that each stream is stored in
    full_refresh: bool = False


class Reading(Protocol):
    def blocks(self) -> Iterator[bytes | Bulk]:
        """Lines may be cut anywhere, but not by a `Bulk`. Raises `SourceError` where the source fails.

        During a commit another thread takes the blocks. A source that waits should yield b"" now and then.
        """
        ...

    def acknowledge(self, state: str) -> None:
        """That state is committed. It may be called while the other thread is in `blocks`."""
        ...


class Reader(Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def work_folder(self) -> Path: ...

    @property
    def identity(self) -> object:
        """As JSON, all that its catalog depends on. It may hold secrets."""
        ...

    def redact(self, text: str) -> str: ...

    def discover(self, observer: Observer) -> Catalog: ...

    def read(self, request: Request, observer: Observer) -> AbstractContextManager[Reading]:
        """Raises `ConfigError` for a request that it cannot serve."""
        ...


@runtime_checkable
class LogKeeper(Protocol):
    """A reader for which a server may keep its log. `owner` is as in `Request`, and `state` is the stored one."""

    def lag(self, owner: str, state: str | None) -> int | None:
        """The bytes that it keeps, if any."""
        ...

    def release(self, owner: str, state: str | None, observer: Observer) -> str | None:
        """Lets the server drop them, and says what was dropped."""
        ...


@runtime_checkable
class Decoder(Protocol):
    """A reader that keeps what it cannot decode, and may do better later."""

    def decode_again(self, stream: str, text: str) -> list[bytes] | None:
        """For a kept text: its SCHEMA, if it has one, and its RECORD. None where it still cannot be read."""
        ...
