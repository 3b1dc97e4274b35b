"""A transaction in which all tables are read as of one moment."""

from collections.abc import Collection

from tapgate.core.errors import SourceError
from tapgate.sources.database.base import TableName, UnreadableTableError
from tapgate.sources.database.postgres.connection import SAVEPOINT, PgConnection, quoted

ATTEMPTS = 5
# pg_class is as the snapshot sees it, and the function tells how things are now.
_REWRITTEN = """
    WITH RECURSIVE tree (oid) AS (
        SELECT unnest($1::text[])::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
    )
    SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relfilenode <> pg_relation_filenode(oid)
"""


def begin_snapshot(connection: PgConnection, tables: Collection[TableName], exported: str | None = None) -> bool:
    """Return false where a table was truncated or rewritten before it was locked: the snapshot would see it empty."""
    names = [quoted(*table) for table in tables]
    connection.rows("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    if exported:
        connection.rows(f"SET TRANSACTION SNAPSHOT {connection.literal(exported)}")
    connection.rows(f"SAVEPOINT {SAVEPOINT}")
    for table, name in zip(tables, names, strict=True):
        try:
            connection.rows(f"SELECT FROM {name} LIMIT 0")  # LOCK would refuse some views, and need more rights
        except SourceError as error:
            raise UnreadableTableError(str(error), table) from None
    if connection.rows(_REWRITTEN, names):
        connection.roll_back()
        return False
    connection.rows(f"SAVEPOINT {SAVEPOINT}")  # going back to this one keeps the locks
    return True


def no_snapshot(connection: PgConnection) -> SourceError:
    return SourceError(
        f"Tables of {connection.label} were truncated or rewritten each time a snapshot began. Run again."
    )
