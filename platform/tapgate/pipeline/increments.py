"""A tap's increments: rows without keys that come a second time, and a bookmark that lies in the future."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.scopes import EarlierRows, Values
from tapgate.core.stored import TapStream
from tapgate.pipeline.resent import Comparison
from tapgate.pipeline.stream import Status, StreamLoader
from tapgate.pipeline.table import TableLoader
from tapgate.pipeline.tap_start import TapStart, is_plain
from tapgate.schema import types as t
from tapgate.schema.arrow import TIMESTAMP, arrow_type
from tapgate.schema.scalars import MISFIT, is_cut, reader_for
from tapgate.schema.values import parse_json
from tapgate.singer.bookmarks import has_partitions, positions, time_of, with_time
from tapgate.singer.messages import bookmarks_of, with_bookmarks


class Increment:
    """One stream's, during a run."""

    def __init__(self, stream: StreamLoader, start: TapStart, comparison: Comparison, had_rows: bool) -> None:
        self._stream = stream
        self._had_rows = had_rows
        self._start = start
        self._comparison = comparison
        self._holds_rows = comparison.destination.capabilities.holds_rows
        self._bookmark = start.bookmark(stream.id, start.state)
        self._facts = start.facts(stream.id)  # as the run found them
        self._due: dict[TableLoader, set[str]] = defaultdict(set)  # replaced once the tap is known to be past them
        self._began = pa.scalar(datetime.now(UTC), TIMESTAMP)
        self._newest = time_of(self._bookmark)  # of the replication key's values that are not in the future

    @property
    def _keyless(self) -> list[TableLoader]:
        loaders = (loader for loader in self._stream.loaders if loader.records.table_allowed)
        return [loader for loader in loaders if loader.stored and loader.stored.loaded and not loader.shape.keys]

    def _key_of(self, loader: TableLoader) -> t.Field | None:
        return self._start.key_column(self._stream.plan, loader.shape.table)

    def refusal(self) -> str | None:
        """Say why the rows that wait can neither be added nor take the place of stored ones."""
        if not self._holds_rows:
            if any(map(self._reaches_bookmark, self._keyless)):
                return "the tap has sent the rows at its bookmark again, and a Singer target cannot replace them"
            return None
        # Under `tapgate load` nothing says that such a stream is an increment at all.
        if self._start.selected.selection is None:
            return None
        waiting = [loader for loader in self._keyless if loader.sealed.rows or loader.open.rows]
        without_key = [loader for loader in waiting if not self._key_of(loader)]
        again, missing = self._comparison.overlap(without_key, self._facts.last_run)
        if again and (not missing or any(map(self._may_repeat, without_key))):
            return f"{again:,} of its new rows equal stored ones, and may be those or others like them"
        return None

    def _may_repeat(self, loader: TableLoader) -> bool:
        """Tell whether the tap may have sent rows twice. Past a place of its own, a row that looks alike is new."""
        places = positions(self._start.state if self._start.is_opaque else self._bookmark)
        columns = (field for field in loader.shape.table.row.fields if is_plain(field))
        return not places or any(self._holds_any(loader, column, places) for column in columns)

    def _reaches_bookmark(self, loader: TableLoader) -> bool:
        key = self._key_of(loader)
        return key is not None and self._holds_any(loader, key, positions(self._bookmark))

    def _holds_any(self, loader: TableLoader, column: t.Field, places: list[Any]) -> bool:
        values = pa.array([_as_value(place, column) for place in places], arrow_type(column.type)).drop_null()
        batches = self._comparison.column(loader, column, with_open=True) if len(values) else ()
        return any(pc.any(pc.is_in(batch, values)).as_py() for batch in batches)

    def replace_resent(self, facts: TapStream, state: Any) -> TapStream:
        """Have the commit of that state remove what its rows replace. Return what to remember with it."""
        for loader in self._stream.loaders if self._holds_rows else ():
            if loader.shape.keys or not (loader.sealed.table and (key := self._key_of(loader))):
                continue
            due, place, recent = self._due[loader], self._place(loader, key), None
            if self._had_rows and loader.sealed.rows and loader in self._keyless:
                recent = self._compare(loader, key, facts, place)
            if place is not None and place.is_valid and self._has_sent(loader, key, place):
                due.add(place.cast(pa.string()).as_py())
            if passed := self._passed(due, key, state):
                loader.sealed.completed.append(Values(key.source, tuple(sorted(passed))))
                due -= passed
            if recent and not due:
                facts = replace(facts, recent=recent)
        return facts

    def _has_sent(self, loader: TableLoader, key: t.Field, place: pa.Scalar) -> bool:
        """Tell whether a record with that value has come, good or bad."""
        kept = (_exactly(record.get(key.source), key) for _, record in self._sealed_bad_records(loader))
        return self._reaches_bookmark(loader) or place in kept

    def _sealed_bad_records(self, loader: TableLoader) -> Iterator[tuple[str, dict[str, Any]]]:
        for staged in loader.sealed.bad_records:
            for text in self._comparison.staging.batch(staged)["record"].to_pylist():
                with suppress(ValueError, RecursionError):
                    if isinstance(record := parse_json(text), dict):
                        yield text, record

    def _passed(self, values: set[str], key: t.Field, state: Any) -> set[str]:
        """Pick those of which the tap is known to have sent every row."""
        stream, ending = self._stream, self._start.ending
        if stream.status is Status.DONE and not (ending and ending.doubt(stream.id)):
            return set(values)
        now = positions(self._start.bookmark(stream.id, state))
        if stream.status not in (Status.READING, Status.DONE) or len(now) != 1 or now == positions(self._bookmark):
            return set()
        place = _as_value(now[0], key)
        return {value for value in values if pc.less(_as_value(value, key), place).as_py()}

    def bad_records_sent_again(self, source: str) -> Iterator[pa.RecordBatch]:
        """Yield the kept records of earlier runs that came again as they are. A replay would load each copy."""
        stream = self._stream
        if any(loader.shape.keys for loader in stream.loaders) or not any(map(self._key_of, stream.loaders)):
            return
        sent = Counter(text for loader in stream.loaders for text, _ in self._sealed_bad_records(loader))
        earlier = BadRecordFilter(streams=[stream.id], statuses=["kept"], sequences=range(stream.first_sequence))
        for batch in self._comparison.destination.bad_records(source, earlier) if sent else ():
            again = []
            for text in batch["record"].to_pylist():
                again.append(sent[text] > 0)
                sent[text] -= 1
            if any(again):
                yield batch.filter(again)

    def _compare(
        self, loader: TableLoader, key: t.Field, facts: TapStream, place: pa.Scalar | None
    ) -> tuple[str, str, int] | None:
        """Note which stored rows the sealed ones replace. Give where the recent rows then begin."""
        lows, has_nulls = [], False
        for column in self._comparison.column(loader, key):
            lows.append(pc.min(column))
            has_nulls |= bool(column.null_count)
        low = pc.min(pa.array(lows, arrow_type(key.type)))
        since = 0
        for known in () if has_nulls else (self._facts, facts):
            name, value, sequence = known.recent or ("", None, 0)
            if name == key.name and pc.less_equal(_as_value(value, key), low).as_py():
                since = max(since, sequence)
        resent = self._comparison.resent(loader, key.name, low, since, place)
        if resent.sequences:
            loader.sealed.completed.append(EarlierRows(tuple(resent.sequences)))
        self._due[loader].update(resent.values)
        if loader.is_branch or not low.is_valid:
            return None
        return key.name, low.cast(pa.string()).as_py(), resent.oldest or self._stream.first_sequence

    def _place(self, loader: TableLoader, key: t.Field) -> pa.Scalar | None:
        """Give the value from which the tap reads: None for its start, and null where that is not one known value."""
        given = positions(self._bookmark)
        if self._facts.followed and self._start.is_first_read:
            return None
        is_in_parts = has_partitions(self._bookmark) or self._start.is_child(self._stream.id)
        # Rows before, at and after the bookmark may then have one value.
        has_lost_digits = key.source in loader.sealed.approximated or key.source in loader.report.approximated
        return _exactly(given[0] if len(given) == 1 and not (is_in_parts or has_lost_digits) else None, key)

    def without_future(self, state: Any) -> Any:
        """Move a bookmark that lies in the future back to the newest row that does not, or no later row would come."""
        stream, now = self._stream, datetime.now(UTC)
        bookmark = self._start.bookmark(stream.id, state)
        time = time_of(bookmark)
        if time is None or time <= now:
            self._newest = time or self._newest
            return state
        for loader in stream.loaders:
            if not (key := self._start.time_column(stream.plan, loader.shape.table, self._holds_rows)):
                continue
            for column in self._comparison.column(loader, key):
                times = column.cast(TIMESTAMP)
                if time := pc.max(times.filter(pc.less_equal(times, self._began))).as_py():
                    self._newest = max(time, self._newest or time)
            if self._newest:
                moved = {self._start.names_of(stream.id, state)[0]: with_time(bookmark, self._newest)}
                state = with_bookmarks(state, (bookmarks_of(state) or {}) | moved)
        return state


def _exactly(given: Any, key: t.Field) -> pa.Scalar:
    """Give null for a time whose last digits the column would cut."""
    return _as_value(None if isinstance(key.type, t.Timestamp | t.Time) and is_cut(str(given)) else given, key)


def _as_value(given: Any, key: t.Field) -> pa.Scalar:
    value = MISFIT if given is None else reader_for(key.type, cast=True)(given)
    return pa.scalar(None if value is MISFIT else value, arrow_type(key.type))
