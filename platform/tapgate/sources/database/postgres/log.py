"""Following the write-ahead log.

A position is an LSN before which every commit has been read. The slot moves only to positions that the
destination has committed.
"""

import secrets
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial

import pyarrow as pa

from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError
from tapgate.core.events import StreamFailed
from tapgate.core.report import Observer
from tapgate.core.scopes import FieldScope
from tapgate.sources.database.base import (
    Again,
    Boundary,
    FollowedStream,
    Gap,
    LogEvent,
    LogPosition,
    Rewrite,
    Stamped,
    TableName,
    read_anew,
)
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.postgres.connection import (
    ATTEMPTS,
    PgConnection,
    RefusedValueError,
    begin_snapshot,
    no_snapshot,
    quoted,
)
from tapgate.sources.database.postgres.definitions import DefinitionWatch
from tapgate.sources.database.postgres.pgoutput import PgoutputDecoder
from tapgate.sources.database.postgres.publication import Publication, repairable_publications
from tapgate.sources.database.postgres.replication import (
    Goal,
    Slot,
    SlotStatus,
    idle_slot_warnings,
    spelt,
    stream_messages,
)
from tapgate.sources.database.postgres.rows import read_rows
from tapgate.sources.database.postgres.stamps import CatalogEntry, Comparison, Stamps

_WAY_OUT = "Changes may be missing, so nothing was read. Sync the source with --full-refresh."


class PgLog:
    def __init__(
        self, connection: PgConnection, owner: str, positions: Sequence[LogPosition], observer: Observer
    ) -> None:
        self._connection = connection
        self._observer = observer
        self._stored = [position for position in positions if "lsn" in position]
        # The stored name outlives a move of the project or of its destination.
        name = next((position["slot"] for position in positions if "slot" in position), owner)
        self._slot, self._publication = Slot(connection, name), Publication(connection, name)
        self._side = connection.another()
        self._status: SlotStatus | None = None  # of the slot, as the run found it
        self._comparisons: dict[str, Comparison] = {}  # by stream
        self._definitions: DefinitionWatch | None = None
        self._may_confirm = False  # while the log is streamed
        self._goal = Goal(0)

    def protect_server(self) -> None:
        for warning in idle_slot_warnings(self._connection, self._slot.name):
            self._observer.warning(warning)
        for name in repairable_publications(self._connection):
            for table in Publication(self._connection, name).repair():
                self._observer.warning(
                    f"Took {table} out of the publication {name}, under which Postgres could refuse updates and "
                    "deletes of it or of a new partition."
                )

    def watch(self, tables: Collection[TableName]) -> None:
        self._definitions = DefinitionWatch(self._connection, tables)
        # Under a `*` there, a reader that confirms may become the standby that the server's commits wait for.
        self._may_confirm = "*" not in self._connection.value("SELECT current_setting('synchronous_standby_names')")

    def end(self) -> LogPosition:
        level, is_standby = self._connection.rows("SELECT current_setting('wal_level'), pg_is_in_recovery()")[0]
        if is_standby:
            raise ConfigError(f"{self._connection.label} is a standby. Point log-based streams at the primary server.")
        if level != "logical":
            raise ConfigError(
                f"{self._connection.label} has wal_level = {level}, and log-based streams need logical. "
                "Run ALTER SYSTEM SET wal_level = logical, and restart the server."
            )
        return {"lsn": int(self._connection.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))}

    def open(self, is_resumed: bool) -> None:
        self._status = self._slot.when_idle()
        if is_resumed and (self._status is None or self._status.is_lost):
            raise self._lost(self._status)

    def admit(self, follow: FollowedStream) -> None:
        leaves = self._publication.leaves(follow.table.name)
        if refusal := self._publication.refusal(follow, leaves):
            raise ConfigError(f"Stream `{follow.stream}` cannot be log_based: {refusal}.")
        if follow.position and self._status:
            self._check(follow, follow.position, self._status)
        # Before the slot, which is decoded with the publication as it was at each change.
        self._publication.add(leaves)

    def prepare(self, follows: Sequence[FollowedStream]) -> Mapping[str, LogPosition]:
        if self._status is None or self._status.is_lost:
            self._observer.info(f"Creating the slot {self._slot.name}, which waits for open transactions to end.")
            self._slot.drop()
            self._slot.create()
        return {follow.stream: {"slot": self._slot.name, **self._compare(follow)} for follow in follows}

    def _compare(self, follow: FollowedStream) -> LogPosition:
        """Give no entries where the stream can go on, and else some that its bookmark lacks."""
        if not (follow.position and self._status):
            return {}
        now = CatalogEntry(self._connection, follow, self._slot.name)
        if "stamps" in follow.position:
            before = Stamps.of(follow.position)
        else:
            before = now.as_before(self._status.oldest, follow.position.get("published"))
        comparison = self._comparisons[follow.stream] = Comparison(follow, before, now)
        if cause := comparison.cause_to_read_all():
            self._observer.warning(read_anew(follow.stream, cause))
            return now.stamps.entries
        return {}

    def reaches(self, position: LogPosition) -> bool:
        status = self._status
        return bool(status and not status.is_lost and status.confirmed <= position["lsn"] <= self.end()["lsn"])

    def stamps(self, follow: FollowedStream) -> LogPosition:
        return CatalogEntry(self._connection, follow, self._slot.name).stamps.entries

    def _check(self, follow: FollowedStream, position: LogPosition, status: SlotStatus) -> None:
        stream, lsn = f"Stream `{follow.stream}`", position.get("lsn")
        if type(lsn) is not int or lsn > self.end()["lsn"]:
            raise SourceError(
                f"{stream}: its bookmark is no position in the log of {self._connection.label}. {_WAY_OUT}"
            )
        if status.confirmed > lsn:
            raise SourceError(
                f"{stream}: the slot {self._slot.name} is at {spelt(status.confirmed)}, ahead of the stored "
                f"{spelt(lsn)}. Something else has read it, or the destination or its state was put back. {_WAY_OUT}"
            )

    def _lost(self, status: SlotStatus | None) -> SourceError:
        cause = "has lost its log (see max_slot_wal_keep_size)" if status else "is gone"
        return SourceError(f"The slot {self._slot.name} of {self._connection.label} {cause}. {_WAY_OUT}")

    def snapshot(self, tables: Collection[TableName]) -> LogPosition:
        """Take it from a temporary slot, as only a new slot gives a snapshot with its exact position."""
        for _ in range(ATTEMPTS):
            name = quoted(f"{self._slot.name[:54]}_{secrets.token_hex(4)}")
            with closing(self._connection.another(replication="database")) as sender:
                created = sender.rows(f"CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")
                _, point, exported, _ = created[0]
                is_begun = begin_snapshot(self._connection, tables, exported)
                sender.rows(f"DROP_REPLICATION_SLOT {name}")
            if is_begun:
                return {"lsn": int(self._connection.value("SELECT $1::pg_lsn - '0/0'", point))}
        raise no_snapshot(self._connection)

    def changes(
        self, follows: Sequence[FollowedStream], end: LogPosition, limits: BatchLimits, again: Again | None
    ) -> Generator[LogEvent]:
        self._advance(self._stored)  # a run that was killed has not
        start = min(follow.position["lsn"] for follow in follows if follow.position)
        decoder = PgoutputDecoder([self._comparisons[follow.stream] for follow in follows], self._side, limits)
        self._goal = Goal(end["lsn"], again and partial(self._next_end, again, decoder))
        try:
            with (
                closing(self._side),
                closing(
                    stream_messages(self._connection, self._slot.name, self._publication.name, start, self._goal)
                ) as runs,
            ):
                for event in decoder.events(runs):
                    if isinstance(event, StreamFailed) and isinstance(event.error, SourceUnavailableError):
                        raise event.error
                    yield event
        except RefusedValueError:  # the server does not say of which table, and would stop there each time
            yield from (Rewrite(stream, "the log holds a value that has no UTF-8") for stream in decoder.following)
            yield Boundary({"lsn": start})
            return
        yield from map(self._outcome, decoder.following.values())
        yield Boundary({"lsn": max(end["lsn"], decoder.reached)})
        for stream, count in decoder.not_found.items():
            self._observer.warning(
                f"{stream}: {count:,} changes lack large or generated values, as their rows have since been deleted "
                "or given another key. Those values are null or old until that later change is loaded."
            )

    def _next_end(self, again: Again, decoder: PgoutputDecoder) -> int | None:
        if any(table.cause_to_read_some() for table in decoder.following.values()) or not again():
            return None
        end: int = self.end()["lsn"]
        assert self._definitions
        # Asked second, so that the answer holds for all of the log up to that end.
        return None if end != self._goal.end and self._definitions.have_changed() else end

    def note_committed(self, positions: Sequence[LogPosition]) -> None:
        if self._may_confirm:
            self._goal.committed = _earliest(positions) or 0

    def _outcome(self, comparison: Comparison) -> Gap | Stamped:
        """Give a stream its new stamps, or the gap that must be filled first."""
        follow = comparison.follow

        def rows(scopes: Sequence[FieldScope]) -> Generator[pa.RecordBatch]:
            sources = comparison.sources(self._connection, scopes)
            yield from read_rows(self._connection, follow.table.name, follow.columns, sources)

        if cause := comparison.cause_to_read_some():
            return Gap(follow.stream, cause, comparison.outdated(), rows, comparison.stamps_once_mended().entries)
        return Stamped(follow.stream, comparison.now.stamps.entries)

    def order(self, position: LogPosition) -> tuple[int, ...]:
        return (position["lsn"],)

    def warn_of_stalled_stream(self, stream: str) -> None:
        self._observer.warning(
            f"{stream}: until it loads again, the slot {self._slot.name} stays at its position, and the server keeps "
            "all its log from there. Mend the stream. If its table is gone for good, take it out of the source's "
            f"settings; or run `tapgate state reset SOURCE/{stream}`, after which the table is read anew."
        )

    def confirm(self, positions: Sequence[LogPosition], tables: Collection[TableName]) -> None:
        self._advance(positions)
        entries = [leaf.published for position in positions for leaf in Stamps.of(position).leaves.values()]
        self._publication.keep_only(tables, [*entries, *(position.get("published") for position in positions)])

    def _advance(self, positions: Sequence[LogPosition]) -> None:
        if (lsn := _earliest(positions)) is not None:
            self._slot.advance(lsn)

    def release(self) -> str | None:
        parts = {"slot": self._slot.drop(), "publication": self._publication.drop()}
        dropped = " and the ".join(part for part, existed in parts.items() if existed)
        return f"Dropped the {dropped} {self._slot.name} of {self._connection.label}." if dropped else None

    def lag(self) -> int | None:
        status = self._slot.status()
        if self._stored and (status is None or status.is_lost):
            raise self._lost(status)
        return status.kept_bytes if status else None


def _earliest(positions: Sequence[LogPosition]) -> int | None:
    """Give None where one is unusable, as its stream has failed."""
    if not all(type(position.get("lsn")) is int for position in positions):
        return None
    return min((position["lsn"] for position in positions), default=None)
