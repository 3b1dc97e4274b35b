"""The publication, which names the tables that the log is decoded for. It is our own, or else the DBA's.

Postgres refuses every UPDATE and DELETE of a published table whose replica identity it cannot send. So our own has only
tables that hold rows, each once it has been checked. A partitioned table never is: its future partitions would be
published with it, unchecked.
"""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from tapgate.sources.database.base import TableName
from tapgate.sources.database.postgres.connection import PgConnection, quoted

OWN_NAMES = "'^tapgate_.+_[0-9a-f]{12}$'"
WRITABLE = "NOT (pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool)"
FILTERS_FROM, GENERATED_FROM = 150000, 180000  # server versions. The first also publishes whole schemas

_ALTERABLE = f"pg_has_role(pubowner, 'USAGE') AND {WRITABLE}"
_REPAIRABLE = f"SELECT pubname FROM pg_publication WHERE pubname ~ {OWN_NAMES} AND {_ALTERABLE}"
_ENTRIES = """
    SELECT r.prrelid, r.oid FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid WHERE p.pubname = $1
"""
_LEAVES = """
    SELECT n.nspname, c.relname, leaf.oid
    FROM unnest($1::name[], $2::name[]) given (schema, name) JOIN pg_namespace n ON n.nspname = given.schema
        JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = given.name,
        LATERAL (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid)) tree JOIN pg_class leaf USING (oid)
    WHERE leaf.relkind <> 'p'
"""
_RELATIONS = """
    SELECT c.oid, c.oid::regclass::text, c.relnamespace::regnamespace || '.' || quote_ident(c.relname),
        c.relkind = 'r' AND c.relpersistence = 'p', c.relispartition, pg_has_role(c.relowner, 'USAGE'),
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

# These ask of the row `c` of pg_class, and of the publication with the name $3.
_ENTRY = "FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid AND pubname = $3"
_LISTED = """
    (SELECT array_agg(attname ORDER BY attnum) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY(prattrs))
"""
_WITH_PARENTS = "ARRAY(SELECT c.oid UNION SELECT relid FROM pg_partition_ancestors(c.oid))"
# Under publish_via_partition_root, the row filter and the column list are those of the topmost published table.
_RULING_ENTRY = f"""
    FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
    WHERE pubname = $3 AND (prrelid = c.oid OR pubviaroot AND prrelid = ANY({_WITH_PARENTS}))
    ORDER BY (SELECT count(*) FROM pg_partition_ancestors(prrelid)) LIMIT 1
"""
_ENTRY_NAME = "(SELECT relnamespace::regnamespace || '.' || quote_ident(relname) FROM pg_class WHERE oid = prrelid)"
# The row in pg_depend is written again when a table changes its schema.
_BY_SCHEMA = f"""
    UNION ALL SELECT concat(s.oid, '.', d.xmin) FROM pg_publication_namespace s JOIN pg_depend d ON refobjid = pnnspid
    WHERE pnpubid = p.oid AND classid = 'pg_class'::regclass AND objid = ANY({_WITH_PARENTS})
        AND refclassid = 'pg_namespace'::regclass
"""
# A truncate that is not published shows in the table's file. So does a time as an unlogged table, which Postgres
# prevents only for one that is published by its own name. Only the second replaces the TOAST table.
_GIVEN_STAMP = f"""
    SELECT 1 | 4503599627370495 & hashtextextended(concat_ws(' ', p.oid, p.xmin, routes, CASE
        WHEN NOT pubtruncate OR pubviaroot AND c.relispartition THEN c.relfilenode
        WHEN NOT EXISTS (SELECT {_ENTRY}) THEN coalesce(nullif(c.reltoastrelid, 0), c.relfilenode) END), 0)
    FROM pg_publication p, LATERAL (SELECT string_agg(route, ' ' ORDER BY route) AS routes FROM (
        SELECT 'all' WHERE puballtables
        UNION ALL SELECT oid::text FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = ANY({_WITH_PARENTS})
        {{by_schema}}
    ) ways (route)) joined
    WHERE pubname = $3 AND routes IS NOT NULL
"""


class Leaf(NamedTuple):
    """A table that holds rows: a plain one, or a partition."""

    oid: int
    name: str
    sql_name: str  # with its schema
    is_ordinary: bool  # not partitioned, unlogged or foreign
    is_partition: bool
    is_owned: bool
    has_deferrable_key: bool
    identity: list[str]  # the columns that the log gives for a deleted row
    virtual: str | None  # a virtual generated column among those

    @property
    def stays_writable(self) -> bool:
        """Tell whether it and all its partitions, present and future, take writes while it is published."""
        return self.is_ordinary and bool(self.identity) and self.virtual is None


def relations(connection: PgConnection, oids: Collection[int]) -> list[Leaf]:
    return [Leaf(*row) for row in connection.rows(_RELATIONS, list(oids))] if oids else []


def leaves_of(connection: PgConnection, tables: Collection[TableName]) -> dict[TableName, list[int]]:
    """Give for each table the oids of those that hold its rows: itself, or its partitions."""
    leaves: dict[TableName, list[int]] = {table: [] for table in tables}
    for schema, name, oid in connection.rows(_LEAVES, [t.schema for t in tables], [t.name for t in tables]):
        leaves[TableName(schema, name)].append(oid)
    return leaves


def repairable_publications(connection: PgConnection) -> list[str]:
    """Name all that Tapgate made in this database and the user may alter. That of a renamed source has no other run."""
    return [name for (name,) in connection.rows(_REPAIRABLE)]


class Publication:
    """The methods that alter it are only for one that is not given."""

    def __init__(self, connection: PgConnection, name: str, is_named: bool = False) -> None:
        self._connection = connection
        self.name = name
        self.is_named = is_named  # in the settings

    @cached_property
    def is_given(self) -> bool:
        """Tell whether it is the DBA's, as is one with our own name that this user cannot alter."""
        is_foreign = f"SELECT NOT ({_ALTERABLE}) FROM pg_publication WHERE pubname = $1"
        return self.is_named or bool(self._connection.value(is_foreign, self.name))

    @property
    def stamp_sql(self) -> str:
        """Ask for a number that is another once some of a table's changes may have gone unpublished, or for 0."""
        if not self.is_given:
            return f"coalesce((SELECT r.oid {_ENTRY}), 0)"
        by_schema = _BY_SCHEMA if self._connection.server_version >= FILTERS_FROM else ""
        return f"coalesce(({_GIVEN_STAMP.format(by_schema=by_schema)}), 0)"

    @property
    def filter_sql(self) -> str:
        return self._of_entry("pg_get_expr(prqual, prrelid)", "text")

    @property
    def columns_sql(self) -> str:
        """Ask for a table's column list, which is null where all are published."""
        return self._of_entry(_LISTED, "text[]")

    @property
    def entry_sql(self) -> str:
        """Ask for the table that has that filter and list."""
        return self._of_entry(_ENTRY_NAME, "text")

    def _of_entry(self, expression: str, type_: str) -> str:
        has_them = self.is_given and self._connection.server_version >= FILTERS_FROM
        return f"(SELECT {expression} {_RULING_ENTRY})::{type_}" if has_them else f"NULL::{type_}"

    def exists(self) -> bool:
        return bool(self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1", self.name))

    def create(self) -> None:
        self._connection.rows(f"CREATE PUBLICATION {quoted(self.name)}")
        self._publish_generated_columns()

    def add(self, leaves: Collection[Leaf]) -> None:
        self._alter("ADD", leaves)

    def keep_only(self, tables: Collection[TableName], numbers: Collection[object]) -> None:
        """Keep those tables, and the entries with those numbers: a followed table may have another name for a while."""
        wanted = {oid for oids in leaves_of(self._connection, tables).values() for oid in oids}
        unwanted = [oid for oid, number in self._entries().items() if oid not in wanted and number not in numbers]
        self._alter("DROP", relations(self._connection, unwanted))

    def repair(self) -> list[str]:
        """Make every published table writable, and name those that had to be taken out for that."""
        self._publish_generated_columns()
        unsafe = [table for table in relations(self._connection, self._entries()) if not table.stays_writable]
        self._alter("DROP", unsafe)
        return [table.name for table in unsafe]

    def drop(self) -> bool:
        if existed := self.exists():
            self._connection.rows(f"DROP PUBLICATION {quoted(self.name)}")
        return existed

    def _entries(self) -> dict[int, int]:
        """Give a number for each table's oid, which is another once the table has been out of the publication."""
        return dict(self._connection.rows(_ENTRIES, self.name))

    def _publish_generated_columns(self) -> None:
        """Publish stored generated columns, which Postgres 18 demands of those in a replica identity."""
        if self._connection.server_version < GENERATED_FROM:
            return
        if self._connection.rows("SELECT 1 FROM pg_publication WHERE pubname = $1 AND pubgencols <> 's'", self.name):
            self._connection.rows(f"ALTER PUBLICATION {quoted(self.name)} SET (publish_generated_columns = stored)")

    def _alter(self, verb: str, tables: Collection[Leaf]) -> None:
        if tables:
            names = ", ".join(f"ONLY {table.sql_name}" for table in tables)
            self._connection.rows(f"ALTER PUBLICATION {quoted(self.name)} {verb} TABLE {names}")
