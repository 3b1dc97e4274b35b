"""The publication, which names the tables that the log is decoded for.

Postgres refuses every UPDATE and DELETE of a published table whose replica identity it cannot send. So only tables
that hold rows are published, each once it has been checked. A partitioned table never is: its future partitions would
be published with it, unchecked.
"""

from collections.abc import Collection
from typing import NamedTuple

from tapgate.sources.database.base import FollowedStream, TableName
from tapgate.sources.database.postgres.connection import PgConnection, quoted
from tapgate.sources.database.postgres.tables import as_pg_table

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
        self.name = name

    def entries(self) -> dict[int, int]:
        """Give a number for each table's oid, which is another once the table has been out of the publication."""
        return dict(self._connection.rows(_ENTRIES, self.name))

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
            if leaf.virtual:
                return (
                    f"{name} has REPLICA IDENTITY FULL and the virtual generated column `{leaf.virtual}`, so once it "
                    "is published Postgres would refuse its updates and deletes. Give it a primary key if it has none "
                    f"and run ALTER TABLE {name} REPLICA IDENTITY DEFAULT, or {_OTHERWISE}"
                )
            if not set(follow.keys) <= set(leaf.identity):
                why = ", as a deferrable key is none" if leaf.has_deferrable_key else ""
                return (
                    f"{name} has no replica identity that covers {', '.join(follow.keys)}{why}. "
                    f"Run ALTER TABLE {name} REPLICA IDENTITY FULL, or {_OTHERWISE}"
                )
        return None

    def add(self, oids: Collection[int]) -> None:
        if not self._exists():
            self._connection.rows(f"CREATE PUBLICATION {quoted(self.name)}")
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
            self._connection.rows(f"DROP PUBLICATION {quoted(self.name)}")
        return existed

    def _exists(self) -> bool:
        return bool(self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1", self.name))

    def _publish_generated_columns(self) -> None:
        """Publish stored generated columns, which Postgres 18 demands of those in a replica identity."""
        if int(self._connection.value("SHOW server_version_num")) < _PUBLISHES_GENERATED_FROM:
            return
        if self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1 AND pubgencols <> 's'", self.name):
            self._connection.rows(f"ALTER PUBLICATION {quoted(self.name)} SET (publish_generated_columns = stored)")

    def _relations(self, oids: Collection[int]) -> list[_PublishedTable]:
        return [_PublishedTable(*row) for row in self._connection.rows(_RELATIONS, list(oids))]

    def _alter(self, verb: str, tables: Collection[_PublishedTable]) -> None:
        if tables:
            names = ", ".join(f"ONLY {table.name}" for table in tables)
            self._connection.rows(f"ALTER PUBLICATION {quoted(self.name)} {verb} TABLE {names}")
