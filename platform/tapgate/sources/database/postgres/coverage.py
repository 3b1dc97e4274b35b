"""Whether the log has all changes of some tables under a publication, and the SQL that makes it so.

None of that SQL publishes a table before it has a replica identity, as Postgres would then refuse its updates.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tapgate.core.findings import Finding
from tapgate.sources.database.base import TableName
from tapgate.sources.database.postgres.connection import PgConnection, quoted
from tapgate.sources.database.postgres.publication import (
    GENERATED_FROM,
    WRITABLE,
    Leaf,
    Publication,
    leaves_of,
    relations,
)
from tapgate.sources.database.postgres.tables import PgTable

_OTHERWISE = "set `replication` to full_table or incremental"
_IF_SHARED = "If others read this publication, make one for Tapgate alone instead"
_SETTINGS = """
    SELECT pubinsert, pubupdate, pubdelete, pubviaroot, coalesce(to_jsonb(p) ->> 'pubgencols' = 's', true)
    FROM pg_publication p WHERE pubname = $1
"""
_OBSTACLE = f"""
    SELECT CASE WHEN pg_is_in_recovery() THEN 'the server is a standby'
        WHEN NOT ({WRITABLE}) THEN 'the user is read-only'
        WHEN NOT has_database_privilege(current_database(), 'CREATE') THEN 'the user lacks CREATE on the database' END
"""
# Every partition of a table with a primary key gets one too, so such a table may be published as a whole.
_ENTRIES = """
    SELECT c.oid, {stamp} <> 0, {filter}, {columns}, {entry},
        (SELECT relnamespace::regnamespace || '.' || quote_ident(relname) FROM pg_class root
         WHERE root.oid = pg_partition_root(c.oid) AND root.oid = ANY($2::oid[])
             AND EXISTS (SELECT FROM pg_index WHERE indrelid = root.oid AND indisprimary AND indimmediate))
    FROM pg_class c WHERE c.oid = ANY($1::oid[])
"""
_PUBLISHED = """
    SELECT c.oid FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
        JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
    WHERE pubname = $1 AND relkind = 'r'
"""
_OIDS = """
    SELECT c.oid FROM unnest($1::name[], $2::name[]) given (schema, name)
        JOIN pg_namespace n ON nspname = given.schema JOIN pg_class c ON relnamespace = n.oid AND relname = given.name
"""


class _Settings(NamedTuple):
    inserts: bool
    updates: bool
    deletes: bool
    via_root: bool
    takes_generated: bool  # columns in a replica identity


class _Entry(NamedTuple):
    is_published: bool
    row_filter: str | None
    columns: list[str] | None
    table: str | None  # that has those two
    root: str | None  # the partitioned table that may be published in its place


class Coverage:
    """What the catalog says of all the tables, asked once."""

    def __init__(self, connection: PgConnection, publication: Publication, tables: Collection[TableName]) -> None:
        self._connection, self._publication = connection, publication
        self._alter = f"ALTER PUBLICATION {quoted(publication.name)}"
        self._subject = f"the publication {publication.name}"
        oids = leaves_of(connection, tables)
        found = {leaf.oid: leaf for leaf in relations(connection, {oid for some in oids.values() for oid in some})}
        self._leaves = {table: [found[oid] for oid in sorted(some) if oid in found] for table, some in oids.items()}
        self._settings = next((_Settings(*row) for row in connection.rows(_SETTINGS, publication.name)), None)
        query = _ENTRIES.format(
            stamp=publication.stamp_sql,
            filter=publication.filter_sql,
            columns=publication.columns_sql,
            entry=publication.entry_sql,
        )
        roots = [oid for (oid,) in connection.rows(_OIDS, [t.schema for t in tables], [t.name for t in tables])]
        rows = connection.rows(query, list(found), roots, publication.name)
        self._entries = {oid: _Entry(*entry) for oid, *entry in rows}

    def missing(self, needs_all: bool) -> Finding | None:
        """Tell how to make the publication, unless it is there, or we can make it for some or all of the tables."""
        if self._settings:
            return None
        name, leaves = self._publication.name, self._all_leaves()
        if self._publication.is_named:
            message = f"The publication {name} of `database.publication` does not exist in {self._connection.label}"
        else:
            cause = self._connection.value(_OBSTACLE)
            foreign = [leaf.name for leaf in leaves if not leaf.is_owned]
            if foreign and (needs_all or len(foreign) == len(leaves)):
                cause = cause or f"the user does not own {foreign[0]}"
            if not cause:
                return None
            message = (
                f"Tapgate cannot make its publication in {self._connection.label}, as {cause}. Have the DBA make it "
                "on the primary server, and name it in `database.publication`; `database.slot` likewise takes a slot "
                "that the DBA has made"
            )
        leaves = [leaf for leaf in leaves if leaf.is_ordinary and not leaf.virtual]
        statement = f"CREATE PUBLICATION {quoted(name)}"
        if leaves:
            statement += f" FOR TABLE {self._listed(leaves)}"
        if self._connection.server_version >= GENERATED_FROM:
            statement += " WITH (publish_generated_columns = stored)"
        return Finding(self._subject, "failed", message, (*_identities(leaves), statement))

    def findings(
        self, table: PgTable, keys: Sequence[str], columns: Collection[str], appends: bool = False
    ) -> Iterator[Finding]:
        """Give all that keeps those columns of the table from being followed by those keys."""
        if faults := list(_table_faults(table, keys, self._leaves[table.name])):
            yield from (Finding(f"following {table.name}", "failed", message, sql) for message, sql in faults)
            if not all(sql for _, sql in faults):
                return
        if self._settings:
            for message, sql in self._publication_faults(table, columns, appends, self._settings):
                yield Finding(self._subject, "failed", message, sql)

    def unlisted(self, table: PgTable) -> list[str]:
        """Name the columns that a column list leaves out."""
        lists = [listed for leaf in self._leaves[table.name] if (listed := self._entries[leaf.oid].columns)]
        names = (column.name for column in table.columns if column.name not in table.generated)
        return [name for name in names if any(name not in listed for listed in lists)]

    def publish(self, table: TableName) -> None:
        """Add to our own publication what it lacks of the table, as far as the user may."""
        if self._publication.is_given:
            return
        if not self._settings:
            self._publication.create()
            self._settings = _Settings(True, True, True, via_root=False, takes_generated=True)
        leaves = [leaf for leaf in self._unpublished(table) if leaf.is_owned]
        self._publication.add(leaves)
        self._entries |= {leaf.oid: self._entries[leaf.oid]._replace(is_published=True) for leaf in leaves}

    def _publication_faults(
        self, table: PgTable, columns: Collection[str], appends: bool, settings: _Settings
    ) -> Iterator[tuple[str, tuple[str, ...]]]:
        publication, leaves = f"the publication {self._publication.name}", self._leaves[table.name]
        unpublished = self._unpublished(table.name)
        if not self._publication.is_given:
            if foreign := [leaf for leaf in unpublished if not leaf.is_owned]:
                message = (
                    f"the user does not own {foreign[0].name}, so Tapgate cannot publish it. Have the DBA add it, or "
                    "make a publication and name it in `database.publication`"
                )
                yield message, (f"{self._alter} ADD TABLE {', '.join(f'ONLY {leaf.sql_name}' for leaf in foreign)}",)
            return
        sql: tuple[str, ...]
        if not (settings.inserts and settings.updates and settings.deletes):
            oids = [oid for (oid,) in self._connection.rows(_PUBLISHED, self._publication.name)]
            sql = (
                *_identities(relations(self._connection, oids)),
                f"{self._alter} SET (publish = 'insert, update, delete, truncate')",
            )
            yield f"{publication} leaves out inserts, updates or deletes. {_IF_SHARED}", sql
        if settings.via_root and appends and any(leaf.is_partition for leaf in leaves):
            message = (
                f"{publication} hides which partition of {table.name} has changed, so `write: append` would store the "
                f"rows of a new one twice. {_IF_SHARED}"
            )
            yield message, (f"{self._alter} SET (publish_via_partition_root = false)",)
        if unpublished:
            sql = (f"{self._alter} ADD TABLE {self._listed(unpublished)}",)
            # One without an identity is going to get all its columns as that.
            in_identity = any(table.generated.intersection(leaf.identity or table.generated) for leaf in unpublished)
            if in_identity and not settings.takes_generated:
                sql = (f"{self._alter} SET (publish_generated_columns = stored)", *sql)
            yield f"{unpublished[0].name} is not in {publication}. Add it, or leave it out with `select`", sql
        for leaf in leaves:
            _, row_filter, listed, name, _ = self._entries[leaf.oid]
            lacking = [one for one in columns if listed and one not in listed and one not in table.generated]
            if not (row_filter or lacking):
                continue
            if lacking:
                message = f"{publication} leaves out the column `{lacking[0]}` of {name}. `exclude` it, or add it"
            else:
                message = f"{publication} has a row filter on {name}, so some changes would not come. {_IF_SHARED}"
            names = f" ({', '.join(map(quoted, [*listed, *lacking]))})" if listed else ""
            only = f"TABLE ONLY {name}"
            yield message, (f"{self._alter} DROP {only}", f"{self._alter} ADD {only}{names}")

    def _all_leaves(self) -> list[Leaf]:
        return list({leaf.oid: leaf for leaves in self._leaves.values() for leaf in leaves}.values())

    def _unpublished(self, table: TableName) -> list[Leaf]:
        return [leaf for leaf in self._leaves[table] if not self._entries[leaf.oid].is_published]

    def _listed(self, leaves: Iterable[Leaf]) -> str:
        names = (self._entries[leaf.oid].root or leaf.sql_name for leaf in leaves)
        return ", ".join(f"ONLY {name}" for name in dict.fromkeys(names))


def _identities(leaves: Iterable[Leaf]) -> list[str]:
    return [f"ALTER TABLE {leaf.sql_name} REPLICA IDENTITY FULL" for leaf in leaves if not leaf.identity]


def _table_faults(table: PgTable, keys: Sequence[str], leaves: Sequence[Leaf]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Say why the table's changes could not be applied, or it must not be published."""
    if table.has_children:
        yield (
            f"other tables inherit from {table.name}, and neither its key nor its log covers their rows. "
            f"Follow each of those as a stream of its own, or {_OTHERWISE}",
            (),
        )
    if generated := table.generated.intersection(keys):
        yield f"the key `{min(generated)}` is generated, so the log lacks it. Choose other `keys`, or {_OTHERWISE}", ()
    for leaf in leaves:
        identity = f"ALTER TABLE {leaf.sql_name} REPLICA IDENTITY"
        if not leaf.is_ordinary:
            yield f"{leaf.name} is unlogged or foreign. Make it an ordinary table, or {_OTHERWISE}", ()
        elif leaf.virtual:
            yield (
                f"{leaf.name} has REPLICA IDENTITY FULL and the virtual generated column `{leaf.virtual}`, so once it "
                "is published Postgres would refuse its updates and deletes. Give it a primary key if it has none and "
                f"the default identity, or {_OTHERWISE}",
                (f"{identity} DEFAULT",),
            )
        elif not (leaf.identity and set(keys) <= set(leaf.identity)):
            why = ", as a deferrable key is none" if leaf.has_deferrable_key else ""
            covers = f" that covers {', '.join(keys)}" if keys else ""
            yield (
                f"{leaf.name} has no replica identity{covers}{why}. Give it one, or {_OTHERWISE}",
                (f"{identity} FULL",),
            )
