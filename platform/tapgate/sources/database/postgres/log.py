"""Following the write-ahead log.

A position is an LSN before which every commit has been read. Streaming the log moves nothing: the slot is
advanced apart from that, and only to positions that the destination has committed.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.events import StreamFailed
from tapgate.core.report import Observer
from tapgate.sources.database.base import FollowedStream, LogEvent, LogPosition, TableName
from tapgate.sources.database.changes import BatchLimits
from tapgate.sources.database.postgres.connection import ATTEMPTS, PgConnection, begin_snapshot, no_snapshot, quoted
from tapgate.sources.database.postgres.pgoutput import PgoutputDecoder
from tapgate.sources.database.postgres.replication import Slot, SlotStatus, idle_slot_warnings, spelt, stream_messages
from tapgate.sources.database.postgres.tables import as_pg_table

_WAY_OUT = "Changes may be missing, so nothing was read. Sync the source with --full-refresh."


_OTHERWISE = "set `replication` to full_table or incremental"
_PUBLISHES_GENERATED_FROM = 180000
_REPAIRABLE = """
    SELECT pubname FROM pg_publication
    WHERE pubname ~ '^tapgate_.+_[0-9a-f]{12}$' AND pg_has_role(pubowner, 'USAGE') AND NOT pg_is_in_recovery()
"""
_ENTRIES = """
    SELECT r.prrelid, r.oid FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid WHERE p.pubname = $1
"""
_LEAVES = """
    SELECT leaf.oid
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
        LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid)) tree JOIN pg_class leaf USING (oid)
    WHERE n.nspname = $1 AND c.relname = $2 AND leaf.relkind <> 'p'
"""
_RELATIONS = """
    SELECT c.oid, c.oid::regclass::text, c.relkind = 'r' AND c.relpersistence = 'p',
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND NOT indimmediate),
        coalesce(identity.columns, '{}'), identity.virtual
    FROM pg_class c, LATERAL (
        SELECT array_agg(attname::text) AS columns, min(attname::text) FILTER (WHERE attgenerated = 'v') AS virtual
        FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND (c.relreplident = 'f' OR attnum IN (
            SELECT unnest(indkey[:indnkeyatts - 1]) FROM pg_index
            WHERE indrelid = c.oid AND indisvalid AND indimmediate
                AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END))
    ) identity
    WHERE c.oid = ANY($1::oid[]) ORDER BY 2
"""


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


# The publication, which names the tables that the log is decoded for.
#
# Postgres refuses every UPDATE and DELETE of a published table whose replica identity it cannot send. So only tables
# that hold rows are published, each once it has been checked. A partitioned table never is: its future partitions would
# be published with it, unchecked.


class _PublishedTable(NamedTuple):
    oid: int
    name: str  # as SQL
    is_ordinary: bool  # not partitioned, unlogged or foreign
    has_deferrable_key: bool
    identity: list[str]  # the columns that the log gives for a deleted row
    virtual: str | None  # a virtual generated column among those

    @property
    def stays_writable(self) -> bool:
        """Tell whether it and all its partitions, present and future, take writes while it is published."""
        return self.is_ordinary and bool(self.identity) and self.virtual is None


def repairable_publications(connection: PgConnection) -> list[str]:
    """Name all that Tapgate made in this database and the user may alter. That of a renamed source has no other run."""
    return [name for (name,) in connection.rows(_REPAIRABLE)]


class Publication:
    def __init__(self, connection: PgConnection, name: str) -> None:
        self._connection = connection
        self._name = name

    def entries(self) -> dict[int, int]:
        """Give a number for each table's oid, which is another once the table has been out of the publication."""
        return dict(self._connection.rows(_ENTRIES, self._name))

    def leaves(self, table: TableName) -> list[int]:
        """Give the oids of the tables that hold its rows: itself, or its partitions."""
        return [oid for (oid,) in self._connection.rows(_LEAVES, *table)]

    def refusal(self, follow: FollowedStream, leaves: Collection[int]) -> str | None:
        """Say why the stream's changes cannot be applied, or its tables not published."""
        table = as_pg_table(follow.table)
        if table.has_children:
            return (
                f"other tables inherit from {table.name}, and neither its key nor its log covers their rows. "
                f"Follow each of those as a stream of its own, or {_OTHERWISE}"
            )
        if generated := table.generated.intersection(follow.keys):
            return f"the key `{min(generated)}` is generated, so the log lacks it. Choose other `keys`, or {_OTHERWISE}"
        for leaf in self._relations(leaves):
            name = leaf.name
            if not leaf.is_ordinary:
                return f"{name} is unlogged or foreign. Make it an ordinary table, or {_OTHERWISE}"
            if leaf.has_deferrable_key:
                return f"the primary key of {name} is deferrable, so rows may share it. Change that, or {_OTHERWISE}"
            if leaf.virtual:
                return (
                    f"{name} has REPLICA IDENTITY FULL and the virtual generated column `{leaf.virtual}`, so once it "
                    "is published Postgres would refuse its updates and deletes. Give it a primary key if it has none "
                    f"and run ALTER TABLE {name} REPLICA IDENTITY DEFAULT, or {_OTHERWISE}"
                )
            if not set(follow.keys) <= set(leaf.identity):
                return (
                    f"{name} has no replica identity that covers {', '.join(follow.keys)}. "
                    f"Run ALTER TABLE {name} REPLICA IDENTITY FULL, or {_OTHERWISE}"
                )
        return None

    def add(self, oids: Collection[int]) -> None:
        if not self._exists():
            self._connection.rows(f"CREATE PUBLICATION {quoted(self._name)}")
            self._publish_generated_columns()
        self._alter("ADD", self._relations(set(oids) - self.entries().keys()))

    def keep_only(self, tables: Collection[TableName], numbers: Collection[object]) -> None:
        """Keep those tables, and the entries with those numbers: a followed table may have another name for a while."""
        wanted = {oid for table in tables for oid in self.leaves(table)}
        unwanted = [oid for oid, number in self.entries().items() if oid not in wanted and number not in numbers]
        self._alter("DROP", self._relations(unwanted))

    def repair(self) -> list[str]:
        """Make every published table writable, and name those that had to be taken out for that."""
        self._publish_generated_columns()
        unsafe = [table for table in self._relations(self.entries()) if not table.stays_writable]
        self._alter("DROP", unsafe)
        return [table.name for table in unsafe]

    def drop(self) -> bool:
        if existed := self._exists():
            self._connection.rows(f"DROP PUBLICATION {quoted(self._name)}")
        return existed

    def _exists(self) -> bool:
        return bool(self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1", self._name))

    def _publish_generated_columns(self) -> None:
        """Publish stored generated columns, which Postgres 18 demands of those in a replica identity."""
        if int(self._connection.value("SHOW server_version_num")) < _PUBLISHES_GENERATED_FROM:
            return
        if self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1 AND pubgencols <> 's'", self._name):
            self._connection.rows(f"ALTER PUBLICATION {quoted(self._name)} SET (publish_generated_columns = stored)")

    def _relations(self, oids: Collection[int]) -> list[_PublishedTable]:
        return [_PublishedTable(*row) for row in self._connection.rows(_RELATIONS, list(oids))]

    def _alter(self, verb: str, tables: Collection[_PublishedTable]) -> None:
        if tables:
            names = ", ".join(f"ONLY {table.name}" for table in tables)
            self._connection.rows(f"ALTER PUBLICATION {quoted(self._name)} {verb} TABLE {names}")
