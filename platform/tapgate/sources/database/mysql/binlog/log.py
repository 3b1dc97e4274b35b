"""The binlog as a change log. The server keeps nothing for us, so a position is checked before each use."""

from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.sources.database.base import Again, Boundary, FollowedStream, LogEvent, LogPosition, Rewrite, TableName
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.mysql.binlog.cascades import Cascade, ForeignKeys
from tapgate.sources.database.mysql.binlog.decoder import AlteredTableError, BinlogDecoder, what_is_wrong
from tapgate.sources.database.mysql.binlog.events import (
    FIRST_OFFSET,
    GARBLED,
    LAST_OFFSET,
    BinlogOffset,
    UnreadableBinlogError,
)
from tapgate.sources.database.mysql.binlog.statements import Words
from tapgate.sources.database.mysql.binlog.transactions import TransactionReader
from tapgate.sources.database.mysql.connection import MySqlConnection, ServerError
from tapgate.sources.database.mysql.snapshot import (
    begin_placed_snapshot,
    check_logging,
    check_schemas,
    end_of_log,
    log_files,
    origin_of,
)

_CANNOT_SEND_BINLOG = 1236


class Binlog:
    def __init__(self, connection: MySqlConnection, observer: Observer, positions: Sequence[LogPosition]) -> None:
        self._connection, self._observer, self._stored = connection, observer, positions
        self._label = connection.login.label
        self._origin_of = cache(partial(origin_of, connection))
        self._foreign_keys = ForeignKeys(connection, observer)
        self._cascades: dict[str, list[Cascade]] = {}  # by stream

    def protect_server(self) -> None:
        """Do nothing, as we leave nothing on the server."""

    def watch(self, tables: Collection[TableName]) -> None:
        """Do nothing, as the binlog has the statements that change a table."""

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
        self._cascades[follow.stream] = self._foreign_keys.cascades_into(follow)

    def prepare(self, follows: Sequence[FollowedStream]) -> Mapping[str, LogPosition]:
        return {}

    def snapshot(self, tables: Collection[TableName]) -> LogPosition:
        return self._position_at(begin_placed_snapshot(self._connection, tables))

    def changes(
        self, follows: Sequence[FollowedStream], end: LogPosition, limits: BatchLimits, again: Again | None
    ) -> Generator[LogEvent]:
        files = list(log_files(self._connection))
        going_on = []
        for follow in follows:
            if (file := _place(follow.position or end).file) in files:
                going_on.append(follow)
            else:
                advice = "Keep binlogs for longer than the gap between syncs (binlog_expire_logs_seconds)"
                yield Rewrite(follow.stream, f"the server has purged {file}. {advice}")
        try:
            yield from self._follow(going_on, files, end, limits, again) if going_on else [Boundary(end)]
        except (UnreadableBinlogError, ServerError, *GARBLED) as error:
            if isinstance(error, ServerError) and error.code != _CANNOT_SEND_BINLOG:
                raise
            yield from (Rewrite(follow.stream, f"the binlog has {what_is_wrong(error)}") for follow in going_on)
            yield Boundary(end)

    def _follow(
        self,
        follows: Sequence[FollowedStream],
        files: Sequence[str],
        end: LogPosition,
        limits: BatchLimits,
        again: Again | None,
    ) -> Generator[LogEvent]:
        starts = {follow.stream: self.order(follow.position or end) for follow in follows}
        position = min((follow.position or end for follow in follows), key=self.order)
        reached, origin, last = _place(position), position["log_origin"], self.order(end)
        cascades = [cascade for follow in follows for cascade in self._cascades[follow.stream]]
        decoder = BinlogDecoder(self._connection, follows, cascades, limits, self._observer)
        login = replace(self._connection.login, waits_for_log=bool(again))
        for events, closing in TransactionReader(login, files, decoder.wants).since(reached):
            order = closing.end.order
            try:
                yield from decoder.add_transaction(events, closing, {id for id, at in starts.items() if at < order})
            except AlteredTableError:
                break
            if closing.end.offset > LAST_OFFSET:
                continue
            reached, origin = closing.end, closing.origin
            while again and order >= last:
                yield from decoder.catch_up()
                yield Boundary(_position(reached, origin), is_caught_up=True)
                limits.restart()
                decoder.knows_columns = False
                if not again() or (newest := end_of_log(self._connection).order) < last:  # or the log was reset
                    break
                last = newest
            if order >= last:
                break
            if limits.is_checkpoint_due:
                yield from decoder.catch_up()
                yield Boundary(_position(reached, origin))
                limits.restart()
        else:
            raise UnreadableBinlogError(f"nothing that can be read after {reached}")
        yield from decoder.catch_up()
        yield Boundary(_position(reached, origin))

    def reaches(self, position: LogPosition) -> bool:
        with suppress(SourceError):
            self._check([position])
            return _place(position).file in log_files(self._connection)
        return False

    def note_committed(self, positions: Sequence[LogPosition]) -> None:
        """Do nothing, as in `confirm`."""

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
        """Fail where the server may not be the one that was followed, whose rows must not replace the stored ones."""
        sizes = log_files(self._connection) if positions else {}
        for file, offset, origin in {tuple(map(mark.get, ("log_file", "log_pos", "log_origin"))) for mark in positions}:
            if not (isinstance(file, str) and isinstance(offset, int)):
                is_same_log = False
            elif file in sizes:
                is_same_log = FIRST_OFFSET <= offset <= sizes[file] and origin == self._origin_of(file)
            else:
                is_same_log = self._is_purged(BinlogOffset(file, offset), str(origin), next(iter(sizes)))
            if not is_same_log:
                raise SourceError(
                    f"{self._label}: the server lacks the binlog in which the last sync ended ({file}): it was reset, "
                    "or this is another server. Check the URL. Then run `tapgate sync --full-refresh` for this source."
                )

    def _is_purged(self, place: BinlogOffset, origin: str, oldest: str) -> bool:
        is_same_server = origin.partition("@")[0] == self._origin_of(oldest).partition("@")[0]
        is_same_name = place.file.rpartition(".")[0] == oldest.rpartition(".")[0]
        return is_same_server and is_same_name and place.order < BinlogOffset(oldest, 0).order

    def _check_table(self, follow: FollowedStream) -> None:
        keywords = " ".join(Words(self._foreign_keys.definition_of(follow.table.name), "").keywords)
        if "WITH SYSTEM VERSIONING" in keywords:
            raise ConfigError(
                f"Stream `{follow.stream}` cannot be log_based: {follow.table.name} is system-versioned, so its log "
                "mixes history with current rows. Set `replication` to full_table or incremental."
            )


def _position(place: BinlogOffset, origin: str) -> LogPosition:
    return {"log_file": place.file, "log_pos": place.offset, "log_origin": origin}


def _place(position: LogPosition) -> BinlogOffset:
    return BinlogOffset(position["log_file"], position["log_pos"])
