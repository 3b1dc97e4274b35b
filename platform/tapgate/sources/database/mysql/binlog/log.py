"""The binlog as a change log. The server keeps nothing for us, so a position is checked before each use."""

import re
from collections.abc import Collection, Generator, Mapping, Sequence

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.observer import Observer
from tapgate.sources.database.engine import Boundary, Change, Follow, Position, Rewrite, TableName, Truncation
from tapgate.sources.database.mysql.binlog.cells import UnreadableError
from tapgate.sources.database.mysql.binlog.effects import Effects
from tapgate.sources.database.mysql.binlog.events import FIRST_OFFSET, LAST_OFFSET, Place
from tapgate.sources.database.mysql.binlog.position import (
    check_logging,
    check_schemas,
    end_of_log,
    log_files,
    origin_of,
)
from tapgate.sources.database.mysql.binlog.transactions import Transactions
from tapgate.sources.database.mysql.connection import Connection
from tapgate.sources.database.mysql.snapshot import begin_placed_snapshot
from tapgate.sources.database.mysql.tables import definition_of

_REFRESH = "Then run `tapgate sync --full-refresh` for this source."


class Binlog:
    def __init__(self, connection: Connection, observer: Observer, positions: Sequence[Position]) -> None:
        self._connection, self._observer, self._stored = connection, observer, positions
        self._label = connection.login.label

    def protect_server(self) -> None:
        """Do nothing, as we leave nothing on the server."""

    def end(self) -> Position:
        check_logging(self._connection)
        return self._position_at(end_of_log(self._connection))

    def prepare(self, follows: Sequence[Follow]) -> Mapping[str, Position]:
        check_schemas(self._connection, {follow.table.name.schema for follow in follows})
        self._check([follow.position for follow in follows if follow.position is not None])
        for follow in follows:
            self._check_table(follow)
        return {}

    def snapshot(self, tables: Collection[TableName]) -> Position:
        return self._position_at(begin_placed_snapshot(self._connection, tables))

    def changes(self, follows: Sequence[Follow], end: Position) -> Generator[Change | Truncation | Rewrite | Boundary]:
        starts = {follow.stream: _place(follow.position or end) for follow in follows}
        reached, last = min(starts.values(), key=lambda place: place.order), self.order(end)
        effects = Effects(self._connection, follows, self._observer)
        transactions = Transactions(self._connection.login, list(log_files(self._connection)), effects.concern)
        try:
            for events, closing in transactions.since(reached):
                order = closing.end.order
                yield from effects.of(events, {stream for stream, start in starts.items() if start.order < order})
                reached = closing.end
                if reached.offset <= LAST_OFFSET:
                    yield Boundary(_position(reached, closing.origin))
                    if order >= last:
                        return
        except UnreadableError as error:
            raise SourceError(f"{self._label}: after {reached}, the binlog has {error}. {_REFRESH}") from None

    def order(self, position: Position) -> tuple[int, ...]:
        return _place(position).order

    def confirm(self, positions: Sequence[Position], tables: Collection[TableName]) -> None:
        """The server purges its binlogs by age, whoever has read them."""

    def release(self) -> None:
        """There is nothing to give up."""

    def lag(self) -> None:
        self._check(self._stored)

    def _position_at(self, place: Place) -> Position:
        return _position(place, origin_of(self._connection, place.file))

    def _check(self, positions: Sequence[Position]) -> None:
        sizes = log_files(self._connection) if positions else {}
        for file, offset, origin in {tuple(map(each.get, ("log_file", "log_pos", "log_origin"))) for each in positions}:
            if not (isinstance(file, str) and isinstance(offset, int) and file in sizes):
                raise SourceError(
                    f"{self._label}: the server no longer has {file or 'the binlog'}, where the last sync ended, so "
                    "changes may be missing. Check that it is the same server, and keep binlogs for longer than the "
                    f"gap between syncs (binlog_expire_logs_seconds). {_REFRESH}"
                )
            if not FIRST_OFFSET <= offset <= sizes[file] or origin != origin_of(self._connection, file):
                raise SourceError(
                    f"{self._label}: {file} is not the file in which the last sync ended: the binlog was reset, or "
                    f"this is another server. Check the URL. {_REFRESH}"
                )

    def _check_table(self, follow: Follow) -> None:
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


def _position(place: Place, origin: str) -> Position:
    return {"log_file": place.file, "log_pos": place.offset, "log_origin": origin}


def _place(position: Position) -> Place:
    return Place(position["log_file"], position["log_pos"])
