"""What committed events mean for the followed streams."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from tapgate.core.errors import SourceError
from tapgate.core.events import StreamFailed
from tapgate.core.report import Observer
from tapgate.sources.database.base import FollowedStream, LogEvent, Rewrite, Truncation
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.mysql.binlog.cells import UnreadableBinlogError
from tapgate.sources.database.mysql.binlog.charsets import Charsets
from tapgate.sources.database.mysql.binlog.events import BinlogEvent, BinlogOffset, table_name
from tapgate.sources.database.mysql.binlog.statements import QualifiedName, query_of, statement_of
from tapgate.sources.database.mysql.binlog.table_map import TableMap
from tapgate.sources.database.mysql.connection import MySqlConnection

REFRESH = "Then run `tapgate sync --full-refresh` for this source."
_USUAL_CELL_BYTES = 8  # rows are counted only as they are decoded, so until then their number is an estimate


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
