"""One run: a snapshot for the streams that need one, and then the log for the others. Each stream fails alone."""

import threading
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace

import pyarrow as pa

from tapgate.core.errors import ConfigError, SourceError, TapgateError
from tapgate.core.events import TIME_EXTRACTED, VERSION, WHOLE, ChangeBatch, Checkpoint, Complete, Event, StreamFailed
from tapgate.core.report import Observer
from tapgate.core.scopes import Range, Version
from tapgate.schema.arrow import TIMESTAMP
from tapgate.schema.values import dump_json
from tapgate.sources.base import Request
from tapgate.sources.database.base import (
    FILLED_AT,
    Boundary,
    DatabaseSession,
    FollowedStream,
    Gap,
    LogPosition,
    Rewrite,
    RowRange,
    Stamped,
    TableName,
    Truncation,
    UnreadableTableError,
    read_anew,
)
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.discovery import table_of
from tapgate.sources.database.gaps import scopes_to_replace
from tapgate.sources.database.increments import IncrementPlanner, of_range
from tapgate.sources.database.stream import (
    Bookmark,
    TableStream,
    check_hidden_columns,
    is_logged,
    log_positions,
    read_bookmarks,
    with_checked_keys,
)

Events = Generator[Event, None, None]


class DatabaseReading:
    def __init__(self, session: DatabaseSession, request: Request, observer: Observer) -> None:
        self._session = session
        self._request = request
        self._observer = observer
        self._marks = read_bookmarks(request.state)
        self._logged = [id for id, stream in request.selection.streams.items() if stream.replication == "log_based"]
        self._log = session.log(request.owner, log_positions(request.stored_state))
        self._time = time.time_ns() // 1000
        self._planners: dict[str, IncrementPlanner] = {}
        self._failed: set[str] = set()
        self._gaps: dict[str, Gap] = {}  # by stream
        self._unsent_failures: list[StreamFailed] = []
        self._acknowledged: str | None = None
        self._has_ended = False
        self._in_use = threading.Lock()
        self._events = self._read_range(request.range) if request.range else self._read_streams()

    def events(self) -> Iterator[Event]:
        while True:
            with self._in_use:
                event = next(self._events, None)
            # First, or a checkpoint would commit the part that a failed stream has sent.
            while self._unsent_failures:
                yield self._unsent_failures.pop(0)
            if event is None:
                return
            yield event

    def acknowledge(self, state: str) -> None:
        self._acknowledged = state

    def close(self) -> None:
        while not self._in_use.acquire(timeout=0.2):  # the buffer's thread waits for the server
            self._session.interrupt()
        try:
            self._events.close()
            self._warn_of_streams_left_behind()
            if self._acknowledged is not None:
                self._session.end_snapshot()
                self._confirm(self._acknowledged)
        except SourceError as error:
            if self._logged:
                self._observer.warning(f"What was loaded is safe, but the server keeps its log until later. {error}")
        finally:
            self._in_use.release()

    def _confirm(self, state: str) -> None:
        """Go by the committed state alone, in which a failed stream has its old position."""
        if self._logged:
            self._log.confirm(log_positions(state, self._logged), self._names(self._logged))
        elif released := self._log.release():
            self._observer.info(f"No stream is log-based any more. {released}")

    def _warn_of_streams_left_behind(self) -> None:
        for id, mark in read_bookmarks(self._acknowledged or self._request.stored_state).items():
            if id in self._logged and id in self._request.streams and is_logged(mark):
                was_refused = self._has_ended and self._acknowledged is not None and mark != self._marks.get(id)
                if id in self._failed or was_refused:
                    self._log.warn_of_stalled_stream(id)

    def _fail(self, id: str, error: TapgateError) -> None:
        self._failed.add(id)
        self._unsent_failures.append(StreamFailed(id, error))

    @contextmanager
    def _failing_alone(self, id: str) -> Iterator[None]:
        """Let an error fail only this stream, unless it has cost the connection."""
        try:
            yield
        except (ConfigError, SourceError) as error:
            if not self._session.recover():
                raise
            self._fail(id, error)

    def _remaining(self, ids: Collection[str]) -> list[str]:
        return [id for id in ids if id not in self._failed]

    def _names(self, ids: Collection[str]) -> list[TableName]:
        return [table_of(self._request.selection.catalog.streams[id]) for id in ids]

    def _streams(self, ids: Collection[str]) -> dict[str, TableStream]:
        """Give those streams with their tables as they are now, and fail the ones that cannot be read."""
        names, request = self._names(ids), self._request
        tables = {table.name: table for table in self._session.tables(names)}
        streams = {}
        for id, name in zip(ids, names, strict=True):
            with self._failing_alone(id):
                if name not in tables:
                    raise SourceError(
                        f"Stream `{id}`: {name} is gone, or this user may not read it. "
                        "Grant SELECT on it, or run `tapgate discover` and take it out of the source's settings."
                    )
                stream = TableStream(request.selection.streams[id], request.settings.of(id), tables[name])
                check_hidden_columns(stream, request)
                streams[id] = replace(stream, takes_scopes=request.takes_scopes)
        return streams

    def _read_range(self, within: Range) -> Events:
        self._log.protect_server()
        ids = self._request.streams
        if not self._streams(ids):
            return
        self._session.snapshot(self._names(ids))
        for stream in self._streams(ids).values():
            where = of_range(stream, within)
            mark = self._marks.get(stream.id, {})
            yield from self._rows(with_checked_keys(self._session, stream, mark, where), where, mark.get("version"))

    def _read_streams(self) -> Events:
        self._log.protect_server()
        ids = self._request.streams
        # First, so that the columns read next cover the log up to here.
        end = self._log.end() if any(id in self._logged for id in ids) else {}
        streams = self._streams(ids)
        follows = self._admit([stream for id, stream in streams.items() if id in self._logged])
        entries = self._log.prepare(follows) if follows else {}
        going_on = {
            follow.stream: follow
            for follow in follows
            if follow.position is not None and entries.get(follow.stream, {}).items() <= follow.position.items()
        }
        self._plan_increments(streams)
        yield from self._read_snapshot([id for id in ids if id not in going_on], entries)
        if going_on:
            yield from self._read_log({id: streams[id] for id in going_on}, going_on, end)
        rewritten = [id for id in self._remaining(going_on) if self._position(streams[id]) is None]
        self._gaps = {id: gap for id, gap in self._gaps.items() if id not in rewritten}
        yield from self._read_snapshot([*rewritten, *self._gaps], entries)
        self._has_ended = True

    def _plan_increments(self, streams: Mapping[str, TableStream]) -> None:
        """Look for open transactions, which must be done before the snapshot begins."""
        for id, stream in streams.items():
            if stream.selected.replication == "incremental":
                with self._failing_alone(id):
                    mark, stored = self._marks.get(id, {}), self._request.tables.get(id, ())
                    self._planners[id] = IncrementPlanner(self._session, stream, mark, stored)

    def _admit(self, streams: list[TableStream]) -> list[FollowedStream]:
        """Give the log-based streams that can be followed, and fail the others."""
        positions = {stream.id: self._position(stream) for stream in streams}
        if streams:
            self._log.open(is_resumed=any(positions.values()))
        follows = []
        for stream in streams:
            with self._failing_alone(stream.id):
                follow = stream.follow(positions[stream.id], stream.id in self._request.incomplete)
                self._log.admit(follow)
                follows.append(follow)
        return follows

    def _position(self, stream: TableStream) -> LogPosition | None:
        mark = self._marks.get(stream.id, {})
        if not is_logged(mark):
            return None
        if cause := mark.get("rewritten") or stream.unlogged_change(mark, self._request):
            self._observer.warning(read_anew(stream.id, cause))
            return None
        return dict(mark)

    def _read_snapshot(self, ids: Collection[str], entries: Mapping[str, LogPosition]) -> Events:
        if (start := self._begin_snapshot(ids)) is None:
            return
        for id, stream in self._streams(self._remaining(ids)).items():
            with self._failing_alone(id):
                if id not in self._gaps or not (yield from self._fill(stream, self._gaps[id], start)):
                    yield from self._read_table(stream, {**start, **entries.get(id, {})})
        self._session.end_snapshot()

    def _begin_snapshot(self, ids: Collection[str]) -> LogPosition | None:
        """Give its place in the log, which is empty where no stream needs one. Give None where no stream is left."""
        while ids := self._remaining(ids):
            names = self._names(ids)
            try:
                if any(id in self._logged for id in ids):
                    return self._log.snapshot(names)
                self._session.snapshot(names)
                return {}
            except UnreadableTableError as error:
                if error.table is None or not self._session.recover():
                    raise
                self._session.end_snapshot()
                self._fail(ids[names.index(error.table)], SourceError(str(error)))
        return None

    def _read_table(self, stream: TableStream, position: LogPosition) -> Events:
        before, where, increment = self._marks.get(stream.id, {}), None, None
        mark: Bookmark = {"replication": stream.selected.replication}
        if stream.selected.replication == "incremental":
            increment = self._planners[stream.id].plan(self._observer.warning)
            where = increment.where
            mark |= increment.bookmark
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
        rows = self._rows(stream, where, version)
        yield from increment.undoubled(rows) if increment and not stream.keys_repeat else rows
        if is_logged(mark):
            mark |= self._log.stamps(stream.follow(None, is_incomplete=False))
        if stream.keys_repeat or not stream.settings.replaces:
            self._marks[stream.id] = {**mark, "version": version}
            yield from self._activation(stream.id)
        yield self._checkpoint()

    def _fill(self, stream: TableStream, gap: Gap, start: LogPosition) -> Generator[Event, None, bool]:
        """Read only the gap's rows. Return false where the whole table must be read instead."""
        mark, scopes = self._marks[stream.id], scopes_to_replace(gap, stream, self._request)
        if scopes is None or not stream.outline().items() <= mark.items():
            self._observer.warning(read_anew(stream.id, gap.cause))
            return False
        self._observer.info(f"{stream.id}: {gap.cause}, so the rows that this concerns are read anew.")
        for scope in scopes:
            yield Complete(stream.id, scope, is_ahead=True)
        yield from self._batches(stream, gap.rows(scopes), mark.get("version"))
        mark |= {**gap.entries, FILLED_AT: start}
        yield self._checkpoint()
        return True

    def _rows(self, stream: TableStream, where: RowRange | None, version: int | None) -> Events:
        yield from self._batches(stream, self._session.rows(stream.table, stream.columns, where), version)

    def _batches(self, stream: TableStream, rows: Generator[pa.RecordBatch], version: int | None) -> Events:
        yield stream.schema()
        with closing(rows):
            for data in rows:
                batch = ChangeBatch.of(stream.id, data, version, self._time)
                if stream.id in self._logged and stream.clears_dropped_columns:
                    batch = replace(batch, meta={**batch.meta, WHOLE: pa.repeat(True, batch.count)})
                yield batch

    def _read_log(
        self, streams: Mapping[str, TableStream], follows: Mapping[str, FollowedStream], end: LogPosition
    ) -> Events:
        for id, stream in streams.items():
            yield replace(stream.schema(), dropped=stream.dropped_since(self._marks[id]))
            self._marks[id] |= stream.outline()
            yield from self._activation(id)
        widest = max(len(stream.table.columns) for stream in streams.values())
        limits = BatchLimits(self._request.settings.checkpoint, widest)
        with closing(self._log.changes(list(follows.values()), end, limits)) as events:
            for event in events:
                match event:
                    case ChangeBatch():
                        yield self._with_meta(event)
                    case Complete():
                        yield event
                    case Truncation(id):
                        if streams[id].settings.write == "append":
                            self._observer.warning(
                                f"{id}: its table was truncated. Under `write: append` no row shows that."
                            )
                        self._marks[id]["version"] = self._new_version(streams[id])
                        yield from self._activation(id)
                    case Rewrite(id, cause):
                        self._marks[id]["rewritten"] = cause  # stored, as this run may yet fail
                    case Gap():
                        self._gaps[event.stream] = event
                    case Stamped(id, entries):
                        self._marks[id] |= entries
                    case StreamFailed():
                        self._fail(event.stream, event.error)
                        if not self._remaining(streams):
                            return
                    case Boundary(position):
                        for id in self._remaining(streams):
                            if self._log.order(position) > self._log.order(self._marks[id]):
                                self._marks[id] |= position
                        yield self._checkpoint()

    def _with_meta(self, batch: ChangeBatch) -> ChangeBatch:
        meta = {TIME_EXTRACTED: pa.repeat(pa.scalar(self._time, TIMESTAMP), batch.count)}
        if (version := self._marks[batch.stream].get("version")) is not None:
            meta[VERSION] = pa.repeat(pa.scalar(version, pa.int64()), batch.count)
        return replace(batch, meta=meta)

    def _new_version(self, stream: TableStream) -> int | None:
        """Pick the version whose activation retires all stored rows. The clock covers bookmarks that were forgotten."""
        if stream.settings.replaces or stream.settings.write == "append":
            return None
        known = (self._marks.get(stream.id, {}).get("version"), self._request.active_versions.get(stream.id))
        return max([time.time_ns() // 10**6, *(version + 1 for version in known if version is not None)])

    def _activation(self, id: str) -> Events:
        """Send the version until it has been applied, which takes a run in which the stream ends well."""
        version = self._marks[id].get("version")
        if version is not None and version != self._request.active_versions.get(id):
            yield Complete(id, Version(version))

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(dump_json({"bookmarks": self._marks}))
