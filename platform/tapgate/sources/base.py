"""What a source must supply."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from tapgate.core.events import Event, Record, StreamSchema
from tapgate.core.report import Observer
from tapgate.core.scopes import Range
from tapgate.core.settings import CheckpointSettings, LoadSettings
from tapgate.core.stored import Table
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import Selection

_ROUND_SECONDS = 0.25


class FileRows(NamedTuple):
    """The live rows that a table has of one file."""

    digests: np.ndarray = np.zeros(0, np.uint64)
    has_versions: bool = False  # they were loaded from more than one version of the file


class StoredFiles(Protocol):
    """What a stream's tables hold of its files. Ask it in `read`, before the run commits anything."""

    next_sequence: int
    before_reset: dict[str, Any]  # the marks of its files, if the state was reset since

    @property
    def has_table(self) -> bool: ...

    @property
    def has_rows(self) -> bool: ...

    @property
    def is_readable(self) -> bool: ...

    @property
    def names_files(self) -> bool:
        """Tell whether `_sdc_source_file` is stored as it is sent, and can be read back."""
        ...

    def files(self) -> set[str]: ...

    def files_with_bad_keys(self) -> set[str]:
        """Give the files of the records that are kept aside and have a key."""
        ...

    def compare(
        self, events: Iterable[Event | None], files: Collection[str] | None, since: int, by_values: bool
    ) -> tuple[pa.Table, dict[str | None, FileRows]]:
        """Digest rows by their keys or their values, so that a sent and a stored one that are equal agree.

        Give the `arrival` and `digest` of the events' rows, and the rows stored from that sequence number on, by file:
        of those `files` or of all, and of none. Versions are told only for named files, and from the number 0.
        """
        ...


@dataclass
class Following:
    """Asks a source to go on reading once it has caught up, in rounds that each end at a checkpoint.

    The source may end sooner, as for what only the start or the end of a run can do. It is then read again.
    """

    until: float  # by `time.monotonic`
    stop: threading.Event = field(default_factory=threading.Event)
    pass_seconds: float = 1  # the least time from one read of the source to the next, as each commits
    done: set[str] = field(default_factory=set)  # streams that were read or have failed. One without a log then rests
    stuck: Collection[str] = ()  # streams that the last run could not load, so that ending this one is no help to them
    is_live: bool = False  # the source has caught up, and so will soon obey `stop`
    _round_began: float = 0

    def next_round(self) -> bool:
        """Wait for the next round, and tell whether there is one."""
        self.is_live = True
        goes_on = not self.is_over and self.goes_on_at(self._round_began + _ROUND_SECONDS)
        self._round_began = time.monotonic()
        return goes_on

    def goes_on_at(self, moment: float) -> bool:
        """Wait until then, and tell whether to go on."""
        self.stop.wait(moment - time.monotonic())
        return not self.is_over

    @property
    def is_over(self) -> bool:
        return self.stop.is_set() or time.monotonic() >= self.until


@dataclass(frozen=True)
class Request:
    selection: Selection
    streams: Collection[str]  # the ids to read
    settings: LoadSettings
    state: str | None  # as acknowledged, less the bookmarks of streams that start afresh
    stored_state: str | None  # with those: the run may yet fail, and the next then goes on from here
    range: Range | None = None  # of the one stream. No STATE is sent
    takes_scopes: bool = True  # the destination can remove the rows of a scope, and make a column null
    owner: str = ""  # tells this source and its destination from every other
    active_versions: Mapping[str, int | None] = field(default_factory=dict)  # by stream
    incomplete: Collection[str] = ()  # log-based streams whose table may lack rows or values that were read before
    tables: Mapping[str, Sequence[Table]] = field(default_factory=dict)  # that each stream is stored in
    stored_files: Callable[[str], StoredFiles] | None = None  # by stream
    full_refresh: bool = False
    snapshots: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by stream, the notes of an unfinished one
    following: Following | None = None
    wants: Callable[[str], bool] = bool  # whether the run loads the stream that a tap calls so
    has_failed: Callable[[str], bool] = lambda _: False  # the run has given the stream up, so its rows are of no use
    is_taken: Callable[[], bool] = lambda: True  # no event that was sent waits for the run

    def is_held(self, stream: str) -> bool:
        """Tell whether the stream commits only when the read ends, as a history does after a state reset."""
        return self.settings.of(stream).replaces or any(table.is_reset for table in self.tables.get(stream, ()))


class Reading(Protocol):
    def events(self) -> Iterator[Event | None]:
        """Raise `SourceError` where the whole source fails, and send `StreamFailed` where one stream does.

        A thread of its own reads them ahead. A source that waits should yield None now and then, so that it can stop.
        """
        ...

    def acknowledge(self, state: str) -> None:
        """That state is committed. It may be called while the other thread is in `events`."""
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

    def decode_again(self, stream: str, text: str) -> tuple[StreamSchema, Record] | None:
        """Give a kept text's schema and record, or None where it still cannot be read."""
        ...


# When a source that gathers records should send them with a checkpoint.


class CheckpointClock:
    """Counts as the run does, so that a checkpoint comes where the run would commit."""

    def __init__(self, every: CheckpointSettings) -> None:
        self._every = every
        self._records, self._time = 0, time.monotonic()

    def is_due(self, records: int) -> bool:
        """Take the number of records so far. A yes starts the count again."""
        now = time.monotonic()
        if records - self._records < self._every.rows and now - self._time < self._every.seconds:
            return False
        self._records, self._time = records, now
        return True
