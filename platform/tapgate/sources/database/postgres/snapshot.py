"""A transaction in which all tables are read as of one moment."""

from collections.abc import Collection

from tapgate.core.errors import SourceError
from tapgate.sources.database.engine import TableName, UnreadableTableError
from tapgate.sources.database.postgres.link import SAVEPOINT, Link, quoted

ATTEMPTS = 5
# pg_class is as the snapshot sees it, and the function tells how things are now.
_REWRITTEN = """
    WITH RECURSIVE tree (oid) AS (
        SELECT unnest($1::text[])::regclass::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid
    )
    SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relfilenode <> pg_relation_filenode(oid)
"""


def begin_snapshot(link: Link, tables: Collection[TableName], exported: str | None = None) -> bool:
    """False where a table was truncated or rewritten before it could be locked: the snapshot would see it empty."""
    names = [quoted(*table) for table in tables]
    link.rows("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    if exported:
        link.rows(f"SET TRANSACTION SNAPSHOT {link.literal(exported)}")
    link.rows(f"SAVEPOINT {SAVEPOINT}")
    for table, name in zip(tables, names, strict=True):
        try:
            link.rows(f"SELECT FROM {name} LIMIT 0")  # LOCK would refuse some views, and need more rights
        except SourceError as error:
            raise UnreadableTableError(str(error), table) from None
    if link.rows(_REWRITTEN, names):
        link.roll_back()
        return False
    link.rows(f"SAVEPOINT {SAVEPOINT}")  # going back to this one keeps the locks
    return True


def no_snapshot(link: Link) -> SourceError:
    return SourceError(f"Tables of {link.label} were truncated or rewritten each time a snapshot began. Run again.")
