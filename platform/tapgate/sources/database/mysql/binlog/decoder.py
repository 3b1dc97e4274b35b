"""What committed events mean for the followed streams."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.events import ChangeBatch, StreamFailed
from tapgate.core.report import Observer
from tapgate.sources.database.base import FollowedStream, LogEvent, Rewrite, Truncation
from tapgate.sources.database.changes import NULL, BatchLimits, Cells, RowImages, join_messages, numbers_at
from tapgate.sources.database.mysql.binlog import cells as c
from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.binlog.cells import LoggedColumn, UnreadableBinlogError, format_of
from tapgate.sources.database.mysql.binlog.charsets import Charsets
from tapgate.sources.database.mysql.binlog.events import BinlogEvent, BinlogOffset, table_name
from tapgate.sources.database.mysql.binlog.transactions import QualifiedName, query_of, statement_of
from tapgate.sources.database.mysql.connection import MySqlConnection, PacketReader

REFRESH = "Then run `tapgate sync --full-refresh` for this source."
_USUAL_CELL_BYTES = 8  # rows are counted only as they are decoded, so until then their number is an estimate


_ONE_BYTE = {c.FLOAT, c.DOUBLE, c.TIMESTAMP, c.DATETIME, c.TIME, c.JSON, c.BLOB, c.COMPRESSED_BLOB}
_TWO_BYTES = {c.VARCHAR, c.COMPRESSED_VARCHAR, c.BIT, c.DECIMAL, c.CHAR}
_TEXTUAL = {c.CHAR, c.VARCHAR, c.BLOB, c.COMPRESSED_BLOB, c.COMPRESSED_VARCHAR, c.VECTOR}
_USUAL_CHARSET, _CHARSETS, _NAMES, _SET_LABELS, _ENUM_LABELS = 2, 3, 4, 5, 6
_USUAL_LABEL_CHARSET, _LABEL_CHARSETS = 10, 11


# A table as it was when its rows were logged, which need not be how it is now.


_ONE_BYTE |= {c.GEOMETRY, c.VECTOR}


class TableMap:
    def __init__(self, description: bytes, follow: FollowedStream, charsets: Charsets, is_mariadb: bool) -> None:
        self._follow = follow
        self._selected = {column.name: column for column in follow.columns}
        sql_types = {column.name: column.sql_type for column in follow.columns}
        self._formats = {
            column.name: format_of(column, sql_types.get(column.name, ""), charsets)
            for column in _columns(PacketReader(description), is_mariadb)
        }
        self._bitmap_bytes = (len(self._formats) + 7) // 8

    def batches(self, packets: Sequence[bytes], most_rows: int) -> Iterator[ChangeBatch]:
        """Decode row events, all at once."""
        data, starts, ends = join_messages(packets)
        types, times = numbers_at(data, starts + 5, "u1"), numbers_at(data, starts + 1, "<u4").astype(np.int64) * 10**6
        is_update = np.isin(types, list(events.UPDATES))
        has_before, has_after = ~np.isin(types, list(events.INSERTS)), ~np.isin(types, list(events.DELETES))
        images = self._find_images(data, self._skip_headers(data, starts, types, is_update), ends)
        # An update has two images: before, then after.
        owners = np.searchsorted(ends, images)
        is_second = (np.arange(len(images)) - np.searchsorted(owners, owners)) % 2 == 1
        firsts = np.flatnonzero(~(is_update[owners] & is_second))
        for start in range(0, len(firsts), most_rows):
            rows = firsts[start : start + most_rows]
            event = owners[rows]
            before = {key: Cells.absent(len(rows)) for key in self._follow.keys}
            after: dict[str, Cells] = {}
            self._step_over(data, images[rows], before)
            self._step_over(data, images[rows + is_update[event]], after)
            after = {name: after.get(name) or Cells.absent(len(rows)) for name in self._selected}
            changes = RowImages(data, before, after, has_before[event], has_after[event], times[event])
            yield changes.to_batch(self._follow.stream, self._follow.keys, self._decode)

    def _decode(self, name: str, data: bytes, cells: Cells) -> pa.Array:
        return self._formats[name].decode(data, cells, self._selected[name].to_arrow)

    def _skip_headers(self, data: bytes, starts: np.ndarray, types: np.ndarray, is_update: np.ndarray) -> np.ndarray:
        """Give the place of each event's first row, having checked that the rows are whole."""
        if (types == events.PARTIAL_UPDATE).any():
            raise UnreadableBinlogError("only the changed part of a JSON value. Set binlog_row_value_options=''")
        count = len(self._formats)
        places = starts + events.AFTER_TABLE_ID
        places += numbers_at(data, places, "<u2") * np.isin(types, list(events.ROWS_WITH_EXTRA))
        places += 1 if count < 251 else 3  # the number of columns
        last_bitmaps = places + self._bitmap_bytes * is_update
        for byte, every in enumerate(((1 << count) - 1).to_bytes(self._bitmap_bytes, "little")):
            logged = numbers_at(data, places + byte, "u1") & numbers_at(data, last_bitmaps + byte, "u1")
            if (logged & every != every).any():
                raise UnreadableBinlogError(
                    "rows without all their columns. Set binlog_row_image=FULL, in every session"
                )
        first_rows: np.ndarray = last_bitmaps + self._bitmap_bytes
        return first_rows

    def _find_images(self, data: bytes, places: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Give the place of every row image. One starts where the last ends, so the events advance side by side."""
        found = []
        while len(places):
            has_more = places < ends
            found.append(places[has_more])
            places, ends = self._step_over(data, found[-1], None), ends[has_more]
        return np.sort(np.concatenate(found))

    def _step_over(self, data: bytes, images: np.ndarray, found: dict[str, Cells] | None) -> np.ndarray:
        """Give the ends of the images at those places, and put each column's cells in `found`."""
        places: np.ndarray = images + self._bitmap_bytes
        for number, (name, cell) in enumerate(self._formats.items()):
            if number % 8 == 0:
                null_bits = numbers_at(data, images + number // 8, "u1")
            is_null, sizes = null_bits & 1 << number % 8, cell.size
            if cell.prefix:
                sizes = numbers_at(data, places, "<i8") & 256**cell.prefix - 1
            if found is not None:
                found[name] = Cells(places + cell.prefix, np.where(is_null, NULL, sizes))
            places = np.where(is_null, places, places + (cell.prefix + sizes))
        return places


def _columns(data: PacketReader, is_mariadb: bool) -> list[LoggedColumn]:
    events.read_table_name(data)
    types, metadata = data.counted(), PacketReader(data.counted())
    columns = [_column(type_, metadata) for type_ in types]
    data.take((len(columns) + 7) // 8)  # which may be null
    more = {}
    while data:
        field = data.integer(1)
        more[field] = PacketReader(data.counted())
    if _NAMES not in more:
        raise UnreadableBinlogError("rows without the names of their columns. Set binlog_row_metadata=FULL")

    def of_type(*wanted: int) -> list[LoggedColumn]:
        return [column for column in columns if column.type in wanted]

    for column in columns:
        column.name = more[_NAMES].counted().decode()
    for type_, field in ((c.ENUM, _ENUM_LABELS), (c.SET, _SET_LABELS)):
        for column in of_type(type_):
            column.labels = [more[field].counted() for _ in range(more[field].packed())]
    geometry = [c.GEOMETRY] if is_mariadb else []
    _collate(of_type(*_TEXTUAL, *geometry), more.get(_USUAL_CHARSET), more.get(_CHARSETS))
    _collate(of_type(c.ENUM, c.SET), more.get(_USUAL_LABEL_CHARSET), more.get(_LABEL_CHARSETS))
    return columns


def _column(type_: int, metadata: PacketReader) -> LoggedColumn:
    size = metadata.integer(1 if type_ in _ONE_BYTE else 2 if type_ in _TWO_BYTES else 0)
    if type_ != c.CHAR:
        return LoggedColumn(type_, size)
    # The first byte is the real type, two of whose bits hold the top of a long length.
    return LoggedColumn(size & 0xFF | 0x30, size >> 8 | (~size & 0x30) << 4)


def _collate(columns: Sequence[LoggedColumn], usual: PacketReader | None, own: PacketReader | None) -> None:
    """Set the columns' collations, which are logged one for each, or as the usual one and the exceptions."""
    if own:
        for column in columns:
            column.collation = own.packed()
    elif usual:
        collation = usual.packed()
        for column in columns:
            column.collation = collation
        while usual:
            index = usual.packed()
            columns[index].collation = usual.packed()


# What committed events mean for the followed streams.


class BinlogDecoder:
    def __init__(
        self,
        connection: MySqlConnection,
        follows: Sequence[FollowedStream],
        start: BinlogOffset,
        limits: BatchLimits,
        observer: Observer,
    ) -> None:
        self.checkpoint = start  # the last one
        self._connection, self._limits, self._observer = connection, limits, observer
        self._charsets = Charsets(connection)
        self._ignores_case = connection.variables["lower_case_table_names"] != "0"
        self._follows = {self._folded(follow.table.name): follow for follow in follows}
        self._follow_of = lru_cache(4 * len(follows))(lambda table: self._follows[self._folded(table_name(table))])
        self._table_map = lru_cache(4 * len(follows))(self._read_table_map)
        self._gathered: dict[str, tuple[bytes, list[bytes]]] = {}  # by stream, a table map and its row events
        self._rewritten: set[str] = set()
        self._failed: set[str] = set()
        self._has_warned = False

    def is_followed(self, table: QualifiedName) -> bool:
        return self._folded(table) in self._follows

    def add_transaction(self, events: Iterable[BinlogEvent], streams: set[str]) -> Iterator[LogEvent]:
        """Apply it to those streams only: the others have it in their snapshots."""
        for event in events:
            if event.rows is None:
                yield from self._add_statement(event, streams - self._failed)
                continue
            for table, packets in event.rows.items():
                follow = self._follow_of(table)
                stream = follow.stream
                if stream in self._gathered and self._gathered[stream][0] != table:
                    yield from self.decode_gathered()
                if stream in streams and stream not in self._rewritten and stream not in self._failed:
                    self._gathered.setdefault(stream, (table, []))[1].extend(packets)
                    size = sum(map(len, packets))
                    estimate = max(len(packets), size // (_USUAL_CELL_BYTES * len(follow.table.columns)))
                    if self._limits.add(estimate, size):
                        yield from self.decode_gathered()

    def decode_gathered(self) -> Iterator[LogEvent]:
        gathered, self._gathered = self._gathered, {}
        for table, packets in gathered.values():
            follow = self._follow_of(table)
            try:
                yield from self._table_map(table).batches(packets, self._limits.most_rows)
            except UnreadableBinlogError as error:
                yield self._fail(follow, f"for {follow.table.name} {error}")

    def unreadable(self, what: str) -> SourceError:
        label = self._connection.login.label
        return SourceError(f"{label}: after {self.checkpoint}, the binlog has {what}. {REFRESH}")

    def _fail(self, follow: FollowedStream, what: str) -> StreamFailed:
        self._failed.add(follow.stream)
        self._gathered.pop(follow.stream, None)
        return StreamFailed(follow.stream, self.unreadable(what))

    def _add_statement(self, event: BinlogEvent, streams: set[str]) -> Iterator[LogEvent]:
        """Apply a statement to the streams that it names. No message quotes it: it may hold masked values."""
        sql, schema, collation = query_of(event)
        text = (sql if sql.isascii() else self._charsets.to_utf8(collation)(sql)).decode(errors="replace")
        if (statement := statement_of(text, schema)) is None:
            return
        named = set(map(self._folded, statement.tables))
        for name, follow in self._follows.items():
            if follow.stream not in streams or named.isdisjoint([name, (name[0], "")]):
                continue
            table = follow.table.name
            if statement.effect == "written":
                yield self._fail(
                    follow,
                    f"a change to {table} as a statement, without its rows. Set binlog_format=ROW, in every session",
                )
            elif statement.effect == "replaced":
                yield self._fail(
                    follow,
                    f"a DROP, RENAME or CREATE of {table}, whose rows may now be any. Check that it is the right table",
                )
            elif statement.effect == "truncated":
                yield from self.decode_gathered()
                yield Truncation(follow.stream)
            elif statement.effect == "rewritten" or any(c.name.lower() in statement.columns for c in follow.columns):
                self._rewritten.add(follow.stream)
                yield Rewrite(follow.stream, "an ALTER TABLE may have changed its rows")
        # Managed servers log their heartbeats as statements, in the server's own schema, which allows no triggers.
        is_housekeeping = {schema for schema, _ in named} == {"mysql"}
        is_of_others = named.isdisjoint(self._follows)
        if statement.effect == "written" and is_of_others and not is_housekeeping and not self._has_warned:
            self._has_warned = True
            self._observer.warning(
                f"{self._connection.login.label}: before {event.end}, a change to another table is logged as a "
                "statement. What it did to selected tables through a trigger, view or function is not loaded. "
                "Set binlog_format=ROW in every session."
            )

    def _read_table_map(self, table: bytes) -> TableMap:
        return TableMap(table, self._follow_of(table), self._charsets, self._connection.is_mariadb)

    def _folded(self, name: QualifiedName) -> QualifiedName:
        return (name[0].lower(), name[1].lower()) if self._ignores_case else name
