"""What the snapshot and the log of one run share: the bookmarks so far, and the streams that have failed."""

import time
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError, TapgateError
from tapgate.core.events import Checkpoint, Complete, Event, StreamFailed
from tapgate.core.report import Observer
from tapgate.core.scopes import Version
from tapgate.schema.values import dump_json
from tapgate.sources.base import Request
from tapgate.sources.database.base import (
    DatabaseSession,
    DatabaseSettings,
    Gap,
    LogPosition,
    TableName,
)
from tapgate.sources.database.discovery import table_of
from tapgate.sources.database.part_notes import noted_position
from tapgate.sources.database.stream import (
    TableStream,
    check_hidden_columns,
    log_positions,
    read_bookmarks,
)

Events = Generator[Event, None, None]


class ReadContext:
    def __init__(
        self, session: DatabaseSession, settings: DatabaseSettings, request: Request, observer: Observer
    ) -> None:
        self.session = session
        self.settings = settings
        self.request = request
        self.observer = observer
        self.marks = read_bookmarks(request.state)
        self.logged = [id for id, stream in request.selection.streams.items() if stream.replication == "log_based"]
        # By stream, the position of a snapshot that is not yet whole. The log must be kept from there.
        self.unfinished: dict[str, LogPosition] = {
            id: position for id in self.logged if (position := noted_position(request.snapshots.get(id, ())))
        }
        self.log = session.log(request.owner, [*log_positions(request.stored_state), *self.unfinished.values()])
        self.time = time.time_ns() // 1000
        self.failed: set[str] = set()
        self.gaps: dict[str, Gap] = {}  # by stream
        self.unsent_failures: list[StreamFailed] = []

    def share(self, other: "ReadContext") -> None:
        """Keep the bookmarks and the failures together with another session of the run."""
        self.marks, self.failed, self.unsent_failures = other.marks, other.failed, other.unsent_failures

    def fail(self, id: str, error: TapgateError) -> None:
        self.failed.add(id)
        self.unsent_failures.append(StreamFailed(id, error))

    @contextmanager
    def failing_alone(self, id: str) -> Iterator[None]:
        """Let an error fail only this stream, unless it has cost the connection."""
        try:
            yield
        except (ConfigError, SourceError) as error:
            if isinstance(error, SourceUnavailableError) or not self.session.recover():
                raise
            self.fail(id, error)

    def remaining(self, ids: Collection[str]) -> list[str]:
        return [id for id in ids if id not in self.failed]

    def names(self, ids: Collection[str]) -> list[TableName]:
        return [table_of(self.request.selection.catalog.streams[id]) for id in ids]

    def streams(self, ids: Collection[str]) -> dict[str, TableStream]:
        """Give those streams with their tables as they are now, and fail the ones that cannot be read."""
        names, request = self.names(ids), self.request
        tables = {table.name: table for table in self.session.tables(names)}
        streams = {}
        for id, name in zip(ids, names, strict=True):
            with self.failing_alone(id):
                if name not in tables:
                    raise SourceError(
                        f"Stream `{id}`: {name} is gone, or this user may not read it. "
                        "Grant SELECT on it, or run `tapgate discover` and take it out of the source's settings."
                    )
                stream = TableStream(request.selection.streams[id], request.settings.of(id), tables[name])
                check_hidden_columns(stream, request)
                streams[id] = replace(stream, takes_scopes=request.takes_scopes)
        return streams

    def new_version(self, stream: TableStream) -> int | None:
        """Pick the version whose activation retires all stored rows. The clock covers bookmarks that were forgotten."""
        if stream.settings.replaces or stream.settings.write == "append":
            return None
        known = (self.marks.get(stream.id, {}).get("version"), self.request.active_versions.get(stream.id))
        return max([time.time_ns() // 10**6, *(version + 1 for version in known if version is not None)])

    def activation(self, id: str, truncated_at: int | None = None) -> Events:
        """Send the version until it has been applied, which takes a run in which the stream ends well."""
        version = self.marks[id].get("version")
        if version is not None and version != self.request.active_versions.get(id):
            yield Complete(id, Version(version, truncated_at))

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(dump_json({"bookmarks": self.marks}))
