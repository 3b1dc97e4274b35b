"""Which rows a range or an incremental stream reads.

A transaction may commit rows whose keys the bookmark has already passed. So the keys that a run has passed stay in the
bookmark as a span, until the transactions that were open by then have ended. The server sums up a span's rows in each
run, and they are read again only where that sum has changed.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.events import ChangeBatch, Complete, Event
from tapgate.core.scopes import Range
from tapgate.core.settings import Mode
from tapgate.core.stored import Table
from tapgate.schema.scalars import MISFIT, NUMBER_TEXT, read_timestamp
from tapgate.sources.database.base import DatabaseSession, Fingerprint, RowRange, SourceColumn
from tapgate.sources.database.sent_rows import MOST_ROWS, SentRows, are_remembered, remember
from tapgate.sources.database.stream import Bookmark, TableStream

_EPOCH = datetime(1970, 1, 1)
_GRACE = timedelta(minutes=15)  # for a transaction that the server does not show
_MOST_SPANS = 4  # each costs a run some queries
_NEWEST_ROWS = MOST_ROWS // 2  # of a large read, those that get a span of their own


def of_range(stream: TableStream, within: Range) -> RowRange:
    """Read the range's ends as the destination does, since it deletes what lies between them and is not sent."""
    column = stream.column(within.field, "the range's column")
    if column.schema.get("format") == "date-time":
        within = within.of_timestamps()

    def end(text: str | None) -> str | None:
        if text is None or (_is_number(column) and NUMBER_TEXT.fullmatch(text)):
            return text
        if _is_time(column) and (moment := _moment(text)):
            return _spelt(moment, column)
        raise ConfigError(
            f"Stream `{stream.id}`: {text!r} cannot bound a range of `{column.name}` ({column.sql_type}). "
            "Give numbers, dates or timestamps, of such a column."
        )

    return RowRange(column, end(within.low), end(within.high))


class Span(msgspec.Struct, frozen=True, omit_defaults=True):
    """Keys behind the bookmark, among which rows may yet commit."""

    from_key: str | None
    below_key: str
    waits_for: tuple[str, ...] = ()  # transactions, as the session names them
    waits_until: int | None = None  # in seconds since 1970
    rows_seen: Fingerprint | None = None


@dataclass(frozen=True)
class Increment:
    """What one run reads of a stream."""

    stream: str
    where: RowRange | None  # None for all rows
    bookmark: Bookmark
    replaces: Range | None = None
    sent: SentRows | None = None

    def undoubled(self, events: Iterable[Event]) -> Iterator[Event]:
        """Pass the rows on so that those which were read before are stored once."""
        for event in events:
            if not (self.sent and isinstance(event, ChangeBatch)):
                yield event
            elif (unsent := self.sent.without_them(event)).count:
                yield unsent
        if self.replaces:
            yield Complete(self.stream, self.replaces)


class IncrementPlanner:
    """Make it before the snapshot begins, and call `plan` inside it.

    It finds the highest key, and then the open transactions. So a row with a lower key is of one of those, or is in
    the snapshot.
    """

    def __init__(
        self, session: DatabaseSession, stream: TableStream, bookmark: Mapping[str, Any], stored: Iterable[Table]
    ) -> None:
        self._session, self._stream, self._table = session, stream, stream.table
        self._column = column = _replication_key(stream)
        self._before = bookmark if bookmark.get("replication_key") == column.name else {}
        # Rows without keys are replaced by their range. Where that cannot be, those already sent are left out.
        self._replaces = not stream.keys and stream.settings.write != "append" and _is_exact(stream, column)
        self._leaves_out = not (stream.merges or self._replaces)
        # A sum of few rows would give a masked value away.
        self._summed = [each for each in stream.columns if not stream.hides(each)]
        self._has_misfits = stream.settings.contract.types is Mode.TRIM or any(
            field.variant and field.source == column.name for table in stored for field in table.row.fields
        )
        self._fingerprints: dict[object, Fingerprint] = {}

        now = datetime.now(UTC).replace(tzinfo=None)
        self._last = self._last_key(now)
        self._highest = self._highest_key(now)
        known = self._before.get("unsettled_keys", []) if self._last is not None else []
        self._earlier_spans = msgspec.convert(known, list[Span])
        spans = [*map(self._with_waits, self._earlier_spans), *map(self._with_waits, self._new_spans())]
        self._spans = [span for span in spans if span.waits_for or span.waits_until]
        while len(self._spans) > _MOST_SPANS:
            newest, next_newest = self._spans.pop(), self._spans.pop()
            waits_for = tuple(sorted({*newest.waits_for, *next_newest.waits_for}))
            until = newest.waits_until or next_newest.waits_until
            self._spans.append(Span(next_newest.from_key, newest.below_key, waits_for, until))

    def plan(self, warn: Callable[[str], None]) -> Increment:
        stream, column, last = self._stream, self._column, self._last
        late = next(filter(self._has_late_rows, self._earlier_spans), None)
        start = _looking_back(stream, column, late.from_key if late else last)
        is_edge_known = last is not None and not late and not stream.settings.lookback and self._is_edge_unchanged(last)
        where = RowRange(column, last, without_low=True) if is_edge_known else RowRange(column, start, or_null=True)
        replaces = None
        if self._replaces and last is not None and (not is_edge_known or self._session.count(self._table, where)):
            # A key that its column cannot hold is stored as null, so it goes with the nulls and must come again.
            where = RowRange(column, start, or_null=True, or_misfit=self._has_misfits)
            replaces = Range(column.name, start, None, or_null=True)
        sent = None
        if self._leaves_out and self._before:
            sent = SentRows(self._before.get("sent_rows", {}), stream.columns, where)
            if not sent.are_known and (last is not None or "sent_rows" in self._before):
                warn(
                    f"{stream.id}: rows from `{column.name}` {start} on are read again so that none is lost, and those "
                    "already loaded are now there twice. Give the stream `keys` and `write: merge`, or set "
                    "`replication: full_table`."
                )
        where = replace(where, or_in_children=self._table.has_children and not self._before.get("with_children"))
        return Increment(stream.id, None if last is None else where, self._earned(), replaces, sent)

    def _last_key(self, now: datetime) -> str | None:
        value = self._before.get("replication_key_value")
        last = None if value is None else self._usable(str(value))
        if last is None or "rows_at_value" not in self._before:
            return last
        # Release 0.1 wrote it, for a table that it only appended to. It let a date in the future be the bookmark.
        stream, column = self._stream, self._column
        is_future = _is_time(column) and (_moment(last) or now) > now + timedelta(days=1)  # past any time zone
        if is_future and self._replaces:
            raise SourceError(
                f"Stream `{stream.id}`: its bookmark, {last}, lies in the future, so rows from before that date may "
                "be missing. Sync it with --full-refresh, which also drops the rows that the source has deleted. "
                "Or set `write: append`, which keeps all stored rows and goes on from today."
            )
        if is_future:
            self._before = {name: self._before.get(name) for name in ("replication_key", "with_children")}
            return _spelt(now, column)
        if self._replaces and self._count_at(last) < self._before["rows_at_value"]:
            raise SourceError(
                f"Stream `{stream.id}` has no keys, so each run replaces its rows from the bookmark on. That would "
                f"drop stored rows whose `{column.name}` is {last} or null, as {self._table.name} has fewer of them "
                "now. Set `write: append` to keep them, or sync it with --full-refresh to make it equal to the source."
            )
        return last

    def _highest_key(self, now: datetime) -> str | None:
        """Stop at the present: one row dated in the future must not hide all that come before that date."""
        column, find = self._column, partial(self._session.highest, self._table, self._column)
        highest = self._usable(find(RowRange(column, self._last, _spelt(now, column) if _is_time(column) else None)))
        soon = now + timedelta(days=2)
        if highest and "-" in highest and not _is_time(column) and (_moment(highest) or now) > soon:  # dates as text
            highest = find(RowRange(column, self._last, soon.date().isoformat()))
        highest = highest or self._last
        if self._leaves_out and _is_time(column):  # more than can be remembered are no slip, but a clock that is ahead
            return self._usable(find(RowRange(column, highest, without_low=True), _NEWEST_ROWS)) or highest
        return highest

    def _usable(self, key: str | None) -> str | None:
        """Pass over a date that is in no calendar, such as MySQL's zero date."""
        return None if key is None or (_is_time(self._column) and not _moment(key)) else key

    def _new_spans(self) -> list[Span]:
        """Give the keys that this run passes. Of a whole table, only the newest are worth waiting for unseen."""
        low, high, column = self._last, self._highest, self._column
        if high is None or high == low:
            return []
        until = None if self._session.shows_every_transaction else int(time.time() + _GRACE.total_seconds())
        whole = Span(low, high, waits_until=until)
        if low is not None and not self._leaves_out:
            return [whole]
        if not until and not self._with_waits(whole).waits_for:
            return []
        floor = _behind(column, high, _GRACE) if low is None and _is_time(column) else low
        cut = self._usable(self._session.highest(self._table, column, RowRange(column, floor, high), _NEWEST_ROWS))
        cut = cut or floor
        return [whole] if cut is None or cut == low else [Span(low, cut), Span(cut, high, waits_until=until)]

    def _with_waits(self, span: Span) -> Span:
        """Note what the span still waits for. Until its time is up, any open transaction may be one that was unseen."""
        among = span.waits_for if span.rows_seen and not span.waits_until else None
        waits_for = self._session.open_transactions(self._table, self._rows_of(span), among)
        until = span.waits_until if span.waits_until and span.waits_until > time.time() else None
        return msgspec.structs.replace(span, waits_for=tuple(waits_for), waits_until=until)

    def _has_late_rows(self, span: Span) -> bool:
        assert span.rows_seen
        now = self._fingerprint(self._rows_of(span), span.rows_seen)
        if now.digest == span.rows_seen.digest:
            return False
        # Rows also leave a span. Without a sign of a late one, that is no cause to double or delete stored rows.
        if self._would_double(self._start_of(span)):
            return now.rows > span.rows_seen.rows
        return not self._replaces or bool(span.waits_for) or now.rows >= span.rows_seen.rows

    def _is_edge_unchanged(self, last: str) -> bool:
        """Tell whether the rows at the bookmark, and those without a key, are still as they were read."""
        if "rows_at_value" in self._before:
            return self._leaves_out and self._count_at(last) == self._before["rows_at_value"]
        if "rows_at_key" not in self._before or not (
            self._leaves_out or len(self._summed) == len(self._stream.columns)
        ):
            return False
        seen = Fingerprint(*self._before["rows_at_key"])
        now = self._fingerprint(self._edge(last), seen)
        return now.rows == seen.rows if self._would_double(last) else now == seen

    def _would_double(self, start: str | None) -> bool:
        return self._leaves_out and not are_remembered(self._before.get("sent_rows", {}), self._stream.columns, start)

    def _earned(self) -> Bookmark:
        column, highest = self._column, self._highest
        earned: Bookmark = {"replication_key": column.name, "replication_key_value": highest}
        if self._table.has_children:
            earned["with_children"] = True
        if highest is not None:
            seen = self._before.get("rows_at_key") if highest == self._last else None
            earned["rows_at_key"] = list(self._fingerprint(self._edge(highest), seen and Fingerprint(*seen)))
        for span in self._spans:
            summed = msgspec.structs.replace(span, rows_seen=self._fingerprint(self._rows_of(span), span.rows_seen))
            earned.setdefault("unsettled_keys", []).append(msgspec.to_builtins(summed))
        if self._leaves_out:
            starts = [*map(self._start_of, self._spans), _looking_back(self._stream, column, highest)]
            earned["sent_rows"] = remember(self._session, self._table, self._summed, column, starts, highest)
        return earned

    def _start_of(self, span: Span) -> str | None:
        return _looking_back(self._stream, self._column, span.from_key)

    def _rows_of(self, span: Span) -> RowRange:
        return RowRange(self._column, span.from_key, span.below_key, without_high=True)

    def _edge(self, key: str) -> RowRange:
        return RowRange(self._column, key, key, or_null=True)

    def _count_at(self, key: str) -> int:
        return self._session.count(self._table, self._edge(key))

    def _fingerprint(self, rows: RowRange, earlier: Fingerprint | None) -> Fingerprint:
        question = (rows.low, rows.high, rows.or_null, earlier)
        if question not in self._fingerprints:
            self._fingerprints[question] = self._session.fingerprint(self._table, self._summed, rows, earlier)
        return self._fingerprints[question]


def _replication_key(stream: TableStream) -> SourceColumn:
    column, lookback = (
        stream.column(stream.selected.replication_key or "", "the replication key"),
        stream.settings.lookback,
    )
    if lookback is not None and not (_is_time(column) if isinstance(lookback, timedelta) else _is_number(column)):
        raise ConfigError(
            f"Stream `{stream.id}`: `lookback` does not fit `{column.name}` ({column.sql_type}). "
            "Give a time such as 10m for a date or timestamp, and a whole number for a number."
        )
    return column


def _is_exact(stream: TableStream, column: SourceColumn) -> bool:
    """Tell whether a range of it means the same rows in the destination. Text sorts otherwise, and fractions round."""
    return stream.can_bound_scope(column) and (_is_time(column) or column.is_integer)


def _looking_back(stream: TableStream, column: SourceColumn, key: str | None) -> str | None:
    lookback = stream.settings.lookback
    return key if key is None or lookback is None else _behind(column, key, lookback)


def _behind(column: SourceColumn, key: str, distance: timedelta | int) -> str:
    if isinstance(distance, timedelta) and (moment := _moment(key)):
        return _spelt(moment - min(distance, moment - datetime.min), column)
    if isinstance(distance, int) and NUMBER_TEXT.fullmatch(key):
        return str(int(Decimal(key)) - distance)
    return key


def _is_number(column: SourceColumn) -> bool:
    return not {"integer", "number"}.isdisjoint(column.schema.get("type", ()))


def _is_time(column: SourceColumn) -> bool:
    return column.schema.get("format") in ("date", "date-time")


def _moment(text: str) -> datetime | None:
    micros = read_timestamp(text)
    return None if micros is MISFIT else _EPOCH + timedelta(microseconds=micros)


def _spelt(moment: datetime, column: SourceColumn) -> str:
    return moment.date().isoformat() if column.schema["format"] == "date" else moment.isoformat(" ")
