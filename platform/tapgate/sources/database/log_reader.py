"""Reading the log for the streams that have a position in it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.events import SEEN_AT, TIME_EXTRACTED, VERSION, ChangeBatch, Complete, StreamFailed
from tapgate.schema.arrow import TIMESTAMP
from tapgate.sources.database.base import (
    READ_AHEAD,
    Boundary,
    FollowedStream,
    Gap,
    LogPosition,
    Rewrite,
    Stamped,
    Truncation,
)
from tapgate.sources.database.changes import PLACE, BatchLimits, place_of
from tapgate.sources.database.context import Events, ReadContext
from tapgate.sources.database.stream import (
    TableStream,
)


class LogReader:
    def __init__(self, run: ReadContext) -> None:
        self._run = run

    def read(
        self, streams: Mapping[str, TableStream], follows: Mapping[str, FollowedStream], end: LogPosition
    ) -> Events:
        for id, stream in streams.items():
            yield replace(stream.schema(), dropped=stream.dropped_since(self._run.marks[id]))
            self._run.marks[id] |= stream.outline()
            yield from self._run.activation(id)
        widest = max(len(stream.table.columns) for stream in streams.values())
        limits = BatchLimits(self._run.request.settings.checkpoint, widest)
        with closing(self._run.log.changes(list(follows.values()), end, limits)) as events:
            for event in events:
                match event:
                    case ChangeBatch():
                        yield self._with_meta(event)
                    case Complete():
                        yield event
                    case Truncation(id, time):
                        if streams[id].settings.write == "append":
                            self._run.observer.warning(
                                f"{id}: its table was truncated. Under `write: append` no row shows that."
                            )
                        self._run.marks[id]["version"] = self._run.new_version(streams[id])
                        yield from self._run.activation(id, truncated_at=time)
                    case Rewrite(id, cause):
                        self._run.marks[id]["rewritten"] = cause  # stored, as this run may yet fail
                    case Gap():
                        self._run.gaps[event.stream] = event
                    case Stamped(id, entries):
                        self._run.marks[id] |= entries
                    case StreamFailed():
                        self._run.fail(event.stream, event.error)
                        if not self._run.remaining(streams):
                            return
                    case Boundary(position):
                        for id in self._run.remaining(streams):
                            if self._run.log.order(position) > self._run.log.order(self._run.marks[id]):
                                self._run.marks[id] |= position
                        yield self._run.checkpoint()

    def _with_meta(self, batch: ChangeBatch) -> ChangeBatch:
        meta = {**batch.meta, TIME_EXTRACTED: pa.repeat(pa.scalar(self._run.time, TIMESTAMP), batch.count)}
        if (places := meta.pop(PLACE, None)) is not None:
            for position, time in reversed(self._run.marks[batch.stream].get(READ_AHEAD, ())):
                is_seen = pc.less(places, place_of(self._run.log.order(position)))
                meta[SEEN_AT] = pc.if_else(is_seen, pa.scalar(time, TIMESTAMP), meta.get(SEEN_AT))
        if (version := self._run.marks[batch.stream].get("version")) is not None:
            meta[VERSION] = pa.repeat(pa.scalar(version, pa.int64()), batch.count)
        return replace(batch, meta=meta)
