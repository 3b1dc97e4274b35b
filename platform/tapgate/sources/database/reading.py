"""One run: a snapshot for the streams that need one, and then the log for the others."""

import threading
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing

from tapgate.core.bulk import Bulk
from tapgate.core.errors import SourceError
from tapgate.core.observer import Observer
from tapgate.core.ranges import Range
from tapgate.singer.messages import message_line
from tapgate.sources.base import Request
from tapgate.sources.database import bounds
from tapgate.sources.database.bookmarks import Bookmark, is_logged, log_positions, read_bookmarks
from tapgate.sources.database.changes import Changes
from tapgate.sources.database.discovery import table_of
from tapgate.sources.database.engine import Change, Follow, Position, Rewrite, Session, TableName, Truncation, Where
from tapgate.sources.database.inheritance import check_hidden_columns, with_checked_keys
from tapgate.sources.database.stream import Stream

Blocks = Generator[bytes | Bulk, None, None]

_STATE_CHANGES = 10_000
_STATE_SECONDS = 5


class DatabaseReading:
    def __init__(self, session: Session, request: Request, observer: Observer) -> None:
        self._session = session
        self._request = request
        self._observer = observer
        self._marks = read_bookmarks(request.state)
        self._logged = [id for id, each in request.selection.streams.items() if each.replication == "log_based"]
        self._log = session.log(request.owner, log_positions(request.stored_state))
        self._time = time.time_ns() // 1000
        self._acknowledged: str | None = None
        self._in_use = threading.Lock()
        self._blocks = self._of_range(request.range) if request.range else self._of_run()

    def blocks(self) -> Iterator[bytes | Bulk]:
        while True:
            with self._in_use:
                block = next(self._blocks, None)
            if block is None:
                return
            yield block

    def acknowledge(self, state: str) -> None:
        self._acknowledged = state

    def close(self) -> None:
        while not self._in_use.acquire(timeout=0.2):  # the buffer's thread waits for the server
            self._session.interrupt()
        try:
            self._blocks.close()
            if self._acknowledged is not None:
                self._session.end_snapshot()
                self._settle(self._acknowledged)
        except SourceError as error:
            if self._logged:
                self._observer.warning(f"What was loaded is safe, but the server keeps its log until later. {error}")
        finally:
            self._in_use.release()

    def _settle(self, state: str) -> None:
        if not self._logged:
            if released := self._log.release():
                self._observer.info(f"No stream is log-based any more. {released}")
        else:
            self._log.confirm(log_positions(state, self._logged), self._names(self._logged))

    def _names(self, ids: Collection[str]) -> list[TableName]:
        return [table_of(self._request.selection.catalog.streams[id]) for id in ids]

    def _streams(self, ids: Collection[str]) -> dict[str, Stream]:
        names, request = self._names(ids), self._request
        tables = {table.name: table for table in self._session.tables(names)}
        streams = {}
        for id, name in zip(ids, names, strict=True):
            if name not in tables:
                raise SourceError(
                    f"Stream `{id}`: {name} is gone, or this user may not read it. "
                    "Grant SELECT on it, or run `tapgate discover` and take it out of the source's settings."
                )
            streams[id] = Stream(request.selection.streams[id], request.settings.of(id), tables[name])
            check_hidden_columns(streams[id], request)
        return streams

    def _of_range(self, within: Range) -> Blocks:
        self._log.protect_server()
        ids = self._request.streams
        self._streams(ids)
        self._session.snapshot(self._names(ids))
        (stream,) = self._streams(ids).values()
        where = bounds.of_range(stream, within)
        mark = self._marks.get(stream.id, {})
        stream = with_checked_keys(self._session, stream, mark, where)
        yield stream.schema_line()
        yield from self._rows(stream, where, mark.get("version"))

    def _of_run(self) -> Blocks:
        self._log.protect_server()
        ids = self._request.streams
        logged = [id for id in ids if id in self._logged]
        end = self._log.end() if logged else {}  # first, so that the columns read next cover the log up to here
        streams = self._streams(ids)
        follows = [streams[id].follow(self._position(streams[id]), id in self._request.incomplete) for id in logged]
        entries = self._log.prepare(follows) if follows else {}
        going_on = {
            follow.stream: follow
            for follow in follows
            if follow.position is not None and entries.get(follow.stream, {}).items() <= follow.position.items()
        }

        if rest := [id for id in ids if id not in going_on]:
            start: Position = {}
            if len(going_on) < len(follows):
                start = self._log.snapshot(self._names(rest))
            else:
                self._session.snapshot(self._names(rest))
            yield from self._read_snapshot(rest, start, entries)
        if going_on:
            yield from self._from_log({id: streams[id] for id in going_on}, list(going_on.values()), end)
        if rewritten := [id for id in going_on if self._position(streams[id]) is None]:
            yield from self._read_snapshot(rewritten, self._log.snapshot(self._names(rewritten)), entries)

    def _read_snapshot(self, ids: Collection[str], start: Position, entries: Mapping[str, Position]) -> Blocks:
        """Reads those streams from the snapshot that has begun, and ends it."""
        for id, stream in self._streams(ids).items():
            yield from self._from_snapshot(stream, {**start, **entries.get(id, {})})
        self._session.end_snapshot()

    def _position(self, stream: Stream) -> Position | None:
        mark = self._marks.get(stream.id, {})
        if not is_logged(mark):
            return None
        if cause := mark.get("rewritten") or stream.unlogged_change(mark):
            self._observer.warning(f"{stream.id}: {cause}. The log does not tell of that, so the table is read anew.")
            return None
        return dict(mark)

    def _from_snapshot(self, stream: Stream, position: Position) -> Blocks:
        before, where = self._marks.get(stream.id, {}), None
        mark: Bookmark = {"replication": stream.selected.replication}
        if stream.selected.replication == "incremental":
            where, earned = bounds.increment(self._session, stream, before, self._observer.warning)
            mark |= earned
        elif stream.selected.replication == "log_based":
            mark |= {**position, **stream.outline()}
        if stream.settings.replaces:  # it starts without its bookmark, but its table keeps its keys
            before = read_bookmarks(self._request.stored_state).get(stream.id, {})
            before = before if before.get("keys_repeat") else {}
        stream = with_checked_keys(self._session, stream, before, where)
        if stream.keys_repeat:
            self._observer.warning(
                f"{stream.id}: rows of {stream.table.name} and the tables that inherit from it have shared a key, so "
                "it is stored without keys, and every run reads and replaces all its rows."
            )
            where, mark = None, {"replication": stream.selected.replication, "keys_repeat": True}
        version = before.get("version") if where else self._new_version(stream)
        yield stream.schema_line()
        yield from self._rows(stream, where, version)
        if stream.keys_repeat or not stream.settings.replaces:
            self._marks[stream.id] = {**mark, "version": version}
            yield self._activation(stream.id)
        yield self._state()

    def _rows(self, stream: Stream, where: Where | None, version: int | None) -> Blocks:
        with closing(self._session.rows(stream.table, stream.columns, where)) as batches:
            for batch in batches:
                yield Bulk(stream.id, batch, version, self._time)

    def _from_log(self, streams: dict[str, Stream], follows: list[Follow], end: Position) -> Blocks:
        for id, stream in streams.items():
            self._marks[id] |= stream.outline()
            yield stream.schema_line() + self._activation(id)
        every = self._request.settings.checkpoint
        most_changes, most_seconds = min(every.rows, _STATE_CHANGES), min(every.seconds, _STATE_SECONDS)
        held, count, told = Changes(streams, self._time), 0, time.monotonic()
        reached = None
        with closing(self._log.changes(follows, end)) as events:
            for event in events:
                if isinstance(event, Change):
                    held.add(event, self._marks[event.stream].get("version"))
                    count += 1
                    if held.is_full:
                        yield held.take()
                elif isinstance(event, Truncation):
                    if streams[event.stream].settings.write == "append":
                        self._observer.warning(
                            f"{event.stream}: its table was truncated. Under `write: append` no row shows that."
                        )
                    self._marks[event.stream]["version"] = self._new_version(streams[event.stream])
                    yield held.take() + self._activation(event.stream)
                elif isinstance(event, Rewrite):
                    self._marks[event.stream]["rewritten"] = event.cause  # stored, as this run may yet fail
                else:
                    reached = event.position
                    if count >= most_changes or time.monotonic() - told >= most_seconds:
                        yield held.take() + self._state_at(reached, streams)
                        count, told = 0, time.monotonic()
        yield held.take() + self._state_at(reached or end, streams)

    def _new_version(self, stream: Stream) -> int | None:
        """Rows of earlier versions go when it is activated. The clock covers bookmarks that were forgotten."""
        if stream.settings.replaces or stream.settings.write == "append":
            return None
        known = (self._marks.get(stream.id, {}).get("version"), self._request.active_versions.get(stream.id))
        return max([time.time_ns() // 10**6, *(version + 1 for version in known if version is not None)])

    def _activation(self, id: str) -> bytes:
        """Sent until it has been applied, which takes a run that ends well."""
        version = self._marks[id].get("version")
        is_due = version is not None and version != self._request.active_versions.get(id)
        return message_line("ACTIVATE_VERSION", stream=id, version=version) if is_due else b""

    def _state_at(self, position: Position, ids: Collection[str]) -> bytes:
        for id in ids:
            if self._log.order(position) > self._log.order(self._marks[id]):
                self._marks[id] |= position
        return self._state()

    def _state(self) -> bytes:
        return message_line("STATE", value={"bookmarks": self._marks})
