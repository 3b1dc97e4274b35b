"""Noticing that a followed table has been redefined, with one query. The log does not tell."""

from collections.abc import Collection

from tapgate.sources.database.base import TableName
from tapgate.sources.database.postgres.connection import PgConnection

# Each catalog row that says what the tables and their types are, by the transaction that last wrote it.
_WRITERS = """
    WITH RECURSIVE tree (oid) AS (
        SELECT c.oid FROM unnest($1::name[], $2::name[]) given (schema, name)
            JOIN pg_namespace n ON nspname = given.schema JOIN pg_class c ON relnamespace = n.oid AND relname = name
        UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
    ), used (type) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = ANY(ARRAY(TABLE tree)) AND atttypid >= 16384
        UNION SELECT part FROM used, LATERAL (
            SELECT refobjid FROM pg_depend
            WHERE classid = 'pg_type'::regclass AND objid = used.type AND refclassid = classid
            UNION ALL SELECT atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
            WHERE t.oid = used.type AND attnum > 0
        ) parts (part)
    ), writers (oid, writer) AS (
        SELECT oid, xmin FROM pg_class WHERE oid = ANY(ARRAY(TABLE tree))
        UNION ALL SELECT inhrelid, xmin FROM pg_inherits WHERE inhrelid = ANY(ARRAY(TABLE tree))
        UNION ALL SELECT oid, xmin FROM pg_publication_rel WHERE prrelid = ANY(ARRAY(TABLE tree))
        UNION ALL SELECT oid, xmin FROM pg_publication
        UNION ALL SELECT oid, xmin FROM pg_enum WHERE enumtypid = ANY(ARRAY(TABLE used))
        UNION ALL SELECT attrelid, xmin FROM pg_attribute WHERE attnum > 0 AND attrelid = ANY(ARRAY(
            TABLE tree UNION ALL SELECT typrelid FROM pg_type WHERE oid = ANY(ARRAY(TABLE used))))
    )
    SELECT sum(hashtextextended(concat(oid, ' ', writer), 0)) FROM writers
"""


class DefinitionWatch:
    def __init__(self, connection: PgConnection, tables: Collection[TableName]) -> None:
        self._connection, self._tables = connection, tables
        self._at_first = self._digest()

    def have_changed(self) -> bool:
        return self._digest() != self._at_first

    def _digest(self) -> object:
        schemas, names = [table.schema for table in self._tables], [table.name for table in self._tables]
        return self._connection.value(_WRITERS, schemas, names)
