"""The binlog as a change log. The server keeps nothing for us, so a position is checked before each use."""

import re
from collections.abc import Collection, Generator, Mapping, Sequence
from functools import cache, partial

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.sources.database.base import Boundary, FollowedStream, LogEvent, LogPosition, TableName
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.mysql.binlog.cells import UnreadableBinlogError
from tapgate.sources.database.mysql.binlog.decoder import REFRESH, BinlogDecoder
from tapgate.sources.database.mysql.binlog.events import FIRST_OFFSET, LAST_OFFSET, BinlogOffset
from tapgate.sources.database.mysql.binlog.transactions import TransactionReader
from tapgate.sources.database.mysql.connection import MySqlConnection
from tapgate.sources.database.mysql.snapshot import (
    begin_placed_snapshot,
    check_logging,
    check_schemas,
    end_of_log,
    log_files,
    origin_of,
)
from tapgate.sources.database.mysql.tables import definition_of


class Binlog:
    def __init__(self, connection: MySqlConnection, observer: Observer, positions: Sequence[LogPosition]) -> None:
        self._connection, self._observer, self._stored = connection, observer, positions
        self._label = connection.login.label
        self._origin_of = cache(partial(origin_of, connection))

    def protect_server(self) -> None:
        """Do nothing, as we leave nothing on the server."""

    def end(self) -> LogPosition:
        check_logging(self._connection)
        return self._position_at(end_of_log(self._connection))

    def open(self, is_resumed: bool) -> None:
        """Do nothing, as the server keeps nothing for us. Each stream's own position is checked."""

    def admit(self, follow: FollowedStream) -> None:
        check_schemas(self._connection, [follow.table.name.schema])
        if follow.position is not None:
            self._check([follow.position])
        self._check_table(follow)

    def prepare(self, follows: Sequence[FollowedStream]) -> Mapping[str, LogPosition]:
        return {}

    def snapshot(self, tables: Collection[TableName]) -> LogPosition:
        return self._position_at(begin_placed_snapshot(self._connection, tables))

    def changes(self, follows: Sequence[FollowedStream], end: LogPosition, limits: BatchLimits) -> Generator[LogEvent]:
        starts = {follow.stream: self.order(follow.position or end) for follow in follows}
        position = min((follow.position or end for follow in follows), key=self.order)
        reached, origin, last = _place(position), position["log_origin"], self.order(end)
        decoder = BinlogDecoder(self._connection, follows, reached, limits, self._observer)
        transactions = TransactionReader(self._connection.login, list(log_files(self._connection)), decoder.is_followed)
        try:
            for events, closing in transactions.since(reached):
                order = closing.end.order
                yield from decoder.add_transaction(events, {id for id, start in starts.items() if start < order})
                if closing.end.offset > LAST_OFFSET:
                    continue
                reached, origin = closing.end, closing.origin
                if order >= last:
                    break
                if limits.is_checkpoint_due:
                    yield from decoder.decode_gathered()
                    yield Boundary(_position(reached, origin))
                    decoder.checkpoint = reached
                    limits.restart()
        except UnreadableBinlogError as error:
            raise decoder.unreadable(str(error)) from None
        yield from decoder.decode_gathered()
        yield Boundary(_position(reached, origin))

    def stamps(self, follow: FollowedStream) -> LogPosition:
        """Give none, as the binlog has the statements that change a table."""
        return {}

    def order(self, position: LogPosition) -> tuple[int, ...]:
        return _place(position).order

    def warn_of_stalled_stream(self, stream: str) -> None:
        """Say nothing, as it holds nothing back on the server."""

    def confirm(self, positions: Sequence[LogPosition], tables: Collection[TableName]) -> None:
        """Do nothing: the server purges its binlogs by age, whoever has read them."""

    def release(self) -> None:
        """Do nothing, as there is nothing to give up."""

    def lag(self) -> None:
        self._check(self._stored)

    def _position_at(self, place: BinlogOffset) -> LogPosition:
        return _position(place, origin_of(self._connection, place.file))

    def _check(self, positions: Sequence[LogPosition]) -> None:
        sizes = log_files(self._connection) if positions else {}
        for file, offset, origin in {tuple(map(mark.get, ("log_file", "log_pos", "log_origin"))) for mark in positions}:
            if not (isinstance(file, str) and isinstance(offset, int) and file in sizes):
                raise SourceError(
                    f"{self._label}: the server no longer has {file or 'the binlog'}, where the last sync ended, so "
                    "changes may be missing. Check that it is the same server, and keep binlogs for longer than the "
                    f"gap between syncs (binlog_expire_logs_seconds). {REFRESH}"
                )
            if not FIRST_OFFSET <= offset <= sizes[file] or origin != self._origin_of(file):
                raise SourceError(
                    f"{self._label}: {file} is not the file in which the last sync ended: the binlog was reset, or "
                    f"this is another server. Check the URL. {REFRESH}"
                )

    def _check_table(self, follow: FollowedStream) -> None:
        definition = definition_of(self._connection, follow.table.name)
        if "WITH SYSTEM VERSIONING" in definition:
            raise ConfigError(
                f"Stream `{follow.stream}` cannot be log_based: {follow.table.name} is system-versioned, so its log "
                "mixes history with current rows. Set `replication` to full_table or incremental."
            )
        if actions := re.findall("ON (?:DELETE|UPDATE) (?:CASCADE|SET NULL)", definition):
            self._observer.warning(
                f"{follow.stream}: {follow.table.name} has a foreign key {actions[0]}. The binlog omits the changes "
                "that this makes, so they are not loaded. Sync with --full-refresh now and then, or use full_table."
            )


def _position(place: BinlogOffset, origin: str) -> LogPosition:
    return {"log_file": place.file, "log_pos": place.offset, "log_origin": origin}


def _place(position: LogPosition) -> BinlogOffset:
    return BinlogOffset(position["log_file"], position["log_pos"])
