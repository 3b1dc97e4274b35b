"""Reading tables, or parts of them, as of one moment."""

from collections.abc import Collection, Generator, Mapping
from contextlib import closing
from dataclasses import replace

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.events import WHOLE, ChangeBatch, Complete, Event
from tapgate.core.scopes import Range
from tapgate.sources.database.base import (
    FILLED_AT,
    READ_AHEAD,
    Gap,
    LogPosition,
    RowRange,
    UnreadableTableError,
    read_anew,
)
from tapgate.sources.database.context import Events, ReadContext
from tapgate.sources.database.gaps import scopes_to_replace
from tapgate.sources.database.increments import IncrementPlanner, of_range
from tapgate.sources.database.stream import (
    Bookmark,
    TableStream,
    is_logged,
    read_bookmarks,
    with_checked_keys,
)


class SnapshotReader:
    def __init__(self, run: ReadContext) -> None:
        self._run = run
        self._planners: dict[str, IncrementPlanner] = {}

    def read_range(self, within: Range) -> Events:
        self._run.log.protect_server()
        ids = self._run.request.streams
        if not self._run.streams(ids):
            return
        self._run.session.snapshot(self._run.names(ids))
        for stream in self._run.streams(ids).values():
            where = of_range(stream, within)
            mark = self._run.marks.get(stream.id, {})
            yield from self._rows(with_checked_keys(self._run.session, stream, mark, where), where, mark.get("version"))

    def plan_increments(self, streams: Mapping[str, TableStream]) -> None:
        """Look for open transactions, which must be done before the snapshot begins."""
        for id, stream in streams.items():
            if stream.selected.replication == "incremental":
                with self._run.failing_alone(id):
                    mark, stored = self._run.marks.get(id, {}), self._run.request.tables.get(id, ())
                    self._planners[id] = IncrementPlanner(self._run.session, stream, mark, stored)

    def read(self, ids: Collection[str], entries: Mapping[str, LogPosition]) -> Events:
        if (start := self._begin_snapshot(ids)) is None:
            return
        for id, stream in self._run.streams(self._run.remaining(ids)).items():
            with self._run.failing_alone(id):
                if id not in self._run.gaps or not (yield from self._fill(stream, self._run.gaps[id], start)):
                    yield from self._read_table(stream, {**start, **entries.get(id, {})})
        self._run.session.end_snapshot()

    def _begin_snapshot(self, ids: Collection[str]) -> LogPosition | None:
        """Give its place in the log, which is empty where no stream needs one. Give None where no stream is left."""
        while ids := self._run.remaining(ids):
            names = self._run.names(ids)
            try:
                if any(id in self._run.logged for id in ids):
                    return self._run.log.snapshot(names)
                self._run.session.snapshot(names)
                return {}
            except UnreadableTableError as error:
                if error.table is None or not self._run.session.recover():
                    raise
                self._run.session.end_snapshot()
                self._run.fail(ids[names.index(error.table)], SourceError(str(error)))
        return None

    def _read_table(self, stream: TableStream, position: LogPosition) -> Events:
        before, where, increment = self._run.marks.get(stream.id, {}), None, None
        mark: Bookmark = {"replication": stream.selected.replication}
        if stream.selected.replication == "incremental":
            increment = self._planners[stream.id].plan(self._run.observer.warning)
            where = increment.where
            mark |= increment.bookmark
        elif stream.selected.replication == "log_based":
            mark |= {**position, **stream.outline()}
        if stream.settings.replaces:  # it starts without its bookmark, but its table keeps its keys
            before = read_bookmarks(self._run.request.stored_state).get(stream.id, {})
            before = before if before.get("keys_repeat") else {}
        stream = with_checked_keys(self._run.session, stream, before, where)
        if stream.keys_repeat:
            self._run.observer.warning(
                f"{stream.id}: rows of {stream.table.name} and the tables that inherit from it have shared a key, so "
                "it is stored without keys, and every run reads and replaces all its rows."
            )
            where, mark = None, {"replication": stream.selected.replication, "keys_repeat": True}
        version = before.get("version") if where else self._run.new_version(stream)
        rows = self._rows(stream, where, version)
        yield from increment.undoubled(rows) if increment and not stream.keys_repeat else rows
        if is_logged(mark):
            mark |= self._run.log.stamps(stream.follow(None, is_incomplete=False))
        if stream.keys_repeat or not stream.settings.replaces:
            self._run.marks[stream.id] = {**mark, "version": version}
            yield from self._run.activation(stream.id)
        yield self._run.checkpoint()

    def _fill(self, stream: TableStream, gap: Gap, start: LogPosition) -> Generator[Event, None, bool]:
        """Read only the gap's rows. Return false where the whole table must be read instead."""
        mark, scopes = self._run.marks[stream.id], scopes_to_replace(gap, stream, self._run.request)
        if scopes is None or not stream.outline().items() <= mark.items():
            self._run.observer.warning(read_anew(stream.id, gap.cause))
            return False
        self._run.observer.info(f"{stream.id}: {gap.cause}, so the rows that this concerns are read anew.")
        for scope in scopes:
            yield Complete(stream.id, scope, is_ahead=True)
        yield from self._batches(stream, gap.rows(scopes), mark.get("version"))
        mark |= {**gap.entries, FILLED_AT: start, READ_AHEAD: [[start, self._run.time]]}
        yield self._run.checkpoint()
        return True

    def _rows(self, stream: TableStream, where: RowRange | None, version: int | None) -> Events:
        yield from self._batches(stream, self._run.session.rows(stream.table, stream.columns, where), version)

    def _batches(self, stream: TableStream, rows: Generator[pa.RecordBatch], version: int | None) -> Events:
        yield stream.schema()
        with closing(rows):
            for data in rows:
                batch = ChangeBatch.of(stream.id, data, version, self._run.time)
                if stream.id in self._run.logged and stream.clears_dropped_columns:
                    batch = replace(batch, meta={**batch.meta, WHOLE: pa.repeat(True, batch.count)})
                yield batch
