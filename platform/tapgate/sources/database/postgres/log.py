"""Following the write-ahead log.

A position is an LSN before which every commit has been read. Streaming the log moves nothing: the slot is
advanced apart from that, and only to positions that the destination has committed.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.events import StreamFailed
from tapgate.core.report import Observer
from tapgate.sources.database.base import FollowedStream, LogEvent, LogPosition, TableName
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.postgres.connection import PgConnection, quoted
from tapgate.sources.database.postgres.pgoutput import PgoutputDecoder
from tapgate.sources.database.postgres.publication import Publication, repairable_publications
from tapgate.sources.database.postgres.replication import stream_messages
from tapgate.sources.database.postgres.slot import Slot, SlotStatus, idle_slot_warnings, spelt
from tapgate.sources.database.postgres.snapshot import ATTEMPTS, begin_snapshot, no_snapshot
from tapgate.sources.database.postgres.tables import as_pg_table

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
        self._not_found: Counter[str] = Counter()
        self._leaves: dict[str, list[int]] = {}  # by stream, the oids of its published tables

    def protect_server(self) -> None:
        for warning in idle_slot_warnings(self._connection, self._slot.name):
            self._observer.warning(warning)
        for name in repairable_publications(self._connection):
            for table in Publication(self._connection, name).repair():
                self._observer.warning(
                    f"Took {table} out of the publication {name}, under which Postgres could refuse updates and "
                    "deletes of it or of a new partition."
                )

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
        leaves = self._leaves[follow.stream] = self._publication.leaves(follow.table.name)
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
        marks = {}
        for follow in follows:
            published = self._published(follow)
            if follow.position and follow.position.get("published") != published:
                self._observer.warning(
                    f"{follow.stream}: a partition was not published all the time, so the table is read anew."
                )
            marks[follow.stream] = {"slot": self._slot.name, "published": published}
        return marks

    def _published(self, follow: FollowedStream) -> int | str:
        """Give a value that is another once any of the stream's tables has been out of the publication."""
        table, entries = as_pg_table(follow.table), self._publication.entries()
        if not table.is_partitioned:
            return entries.get(table.oid, 0)
        numbers = sorted(entries.get(oid, 0) for oid in self._leaves[follow.stream])
        return hashlib.sha256(repr(numbers).encode()).hexdigest()[:12]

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
        if not as_pg_table(follow.table).is_partitioned and self._published(follow) != position.get("published"):
            raise SourceError(
                f"{stream}: {follow.table.name} was dropped and made again, or taken out of the publication "
                f"{self._slot.name}. Changes may be missing, so nothing was read. "
                f"Run `tapgate state reset SOURCE/{follow.stream}` and sync, to read that table anew."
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

    def changes(self, follows: Sequence[FollowedStream], end: LogPosition, limits: BatchLimits) -> Generator[LogEvent]:
        self._advance(self._stored)  # a run that was killed has not
        start = min(follow.position["lsn"] for follow in follows if follow.position)
        decoder = PgoutputDecoder(follows, self._leaves, self._look_up, limits)
        with (
            closing(self._side),
            closing(stream_messages(self._connection, self._slot.name, start, end["lsn"])) as runs,
        ):
            for event in decoder.events(runs, end["lsn"]):
                if isinstance(event, StreamFailed) and self._side.is_lost:
                    raise event.error
                yield event
        for stream, count in self._not_found.items():
            self._observer.warning(
                f"{stream}: {count:,} changes lack large or generated values, as their rows have since been deleted "
                "or given another key. Those values are null or old until that later change is loaded."
            )

    def _look_up(self, follow: FollowedStream, key: list[str | None], names: list[str]) -> list[str | None] | None:
        """Read what the log leaves out as it is now. If that is too new, the log has the change that made it so."""
        same_key = " AND ".join(f"{quoted(name)} = ${number}" for number, name in enumerate(follow.keys, 1))
        query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(*follow.table.name)} WHERE {same_key}"
        found = self._side.printed_row(query, *key)
        if found is None:
            self._not_found[follow.stream] += 1
        return found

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
        self._publication.keep_only(tables, [position.get("published") for position in positions])

    def _advance(self, positions: Sequence[LogPosition]) -> None:
        lsns = [position.get("lsn") for position in positions]
        if lsns and all(type(lsn) is int for lsn in lsns):  # a stream without a usable one has failed
            self._slot.advance(min(position["lsn"] for position in positions))

    def release(self) -> str | None:
        parts = {"slot": self._slot.drop(), "publication": self._publication.drop()}
        dropped = " and the ".join(part for part, existed in parts.items() if existed)
        return f"Dropped the {dropped} {self._slot.name} of {self._connection.label}." if dropped else None

    def lag(self) -> int | None:
        status = self._slot.status()
        if self._stored and (status is None or status.is_lost):
            raise self._lost(status)
        return status.kept_bytes if status else None
