"""Which rows a range or an incremental stream reads."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.core.scopes import Range
from tapgate.schema.scalars import MISFIT, NUMBER_TEXT, read_timestamp
from tapgate.sources.database.base import DatabaseSession, RowRange, SourceColumn
from tapgate.sources.database.stream import TableStream

_EPOCH = datetime(1970, 1, 1)


def of_range(stream: TableStream, within: Range) -> RowRange:
    """Read the range's ends as the destination does, since it deletes what lies between them and is not sent."""
    column = stream.column(within.field, "the range's column")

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


def increment(
    session: DatabaseSession, stream: TableStream, bookmark: Mapping[str, Any], warn: Callable[[str], None]
) -> tuple[RowRange | None, dict[str, Any]]:
    """Give the rows to read, None for all, and the bookmark that they earn. The session must be in its snapshot."""
    column = stream.column(stream.selected.replication_key or "", "the replication key")
    if stream.settings.lookback is not None and not (
        _is_time(column) if isinstance(stream.settings.lookback, timedelta) else _is_number(column)
    ):
        raise ConfigError(
            f"Stream `{stream.id}`: `lookback` does not fit `{column.name}` ({column.sql_type}). "
            "Give a time such as 10m for a date or timestamp, and a whole number for a number."
        )
    last = bookmark.get("replication_key_value") if bookmark.get("replication_key") == column.name else None
    last = None if last is None else str(last)
    # One row dated in the future must not hide all that come before that date.
    now = _spelt(datetime.now(UTC).replace(tzinfo=None), column) if _is_time(column) and stream.merges else None
    highest = session.highest(stream.table, column, RowRange(column, last, now)) or last
    earned: dict[str, Any] = {"replication_key": column.name, "replication_key_value": highest}
    if stream.table.has_children:
        earned["with_children"] = True
    lacks_children = stream.table.has_children and not bookmark.get("with_children")
    where = None
    if last is not None:
        where = RowRange(column, _looking_back(stream, column, last), or_null=True, or_in_children=lacks_children)
    if stream.merges or highest is None:
        return where, earned

    # Appended rows cannot be told apart, so those at the bookmark are read again only if there are more of them now.
    def edge(value: str) -> int:
        return session.count(stream.table, RowRange(column, value, value, or_null=True))

    earned["rows_at_value"] = edge(highest)
    advice = "Give the stream `keys`, or set `replication: full_table`."
    if session.count(stream.table, RowRange(column, highest, without_low=True)):
        warn(f"{stream.id}: rows whose `{column.name}` is infinite are appended again by every run. {advice}")
    if last is not None and not stream.settings.lookback and edge(last) == bookmark.get("rows_at_value"):
        return RowRange(column, last, without_low=True, or_in_children=lacks_children), earned
    if where:
        warn(
            f"{stream.id}: rows whose `{column.name}` is null or from {where.low} to {last} are read again so that "
            f"none is lost, and those already loaded are now there twice. {advice}"
        )
    return where, earned


def _looking_back(stream: TableStream, column: SourceColumn, last: str) -> str:
    lookback = stream.settings.lookback
    if isinstance(lookback, timedelta) and (moment := _moment(last)):
        return _spelt(moment - min(lookback, moment - datetime.min), column)
    if isinstance(lookback, int) and NUMBER_TEXT.fullmatch(last):
        return str(int(Decimal(last)) - lookback)
    return last


def _is_number(column: SourceColumn) -> bool:
    return not {"integer", "number"}.isdisjoint(column.schema.get("type", ()))


def _is_time(column: SourceColumn) -> bool:
    return column.schema.get("format") in ("date", "date-time")


def _moment(text: str) -> datetime | None:
    micros = read_timestamp(text)
    return None if micros is MISFIT else _EPOCH + timedelta(microseconds=micros)


def _spelt(moment: datetime, column: SourceColumn) -> str:
    return moment.date().isoformat() if column.schema["format"] == "date" else moment.isoformat(" ")
