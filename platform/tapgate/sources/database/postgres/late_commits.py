"""Which transactions are open, and whether rows have arrived in a range. Any user may ask both."""

from collections.abc import Sequence

from tapgate.sources.database.base import Fingerprint, SourceColumn, SourceTable
from tapgate.sources.database.postgres.connection import PgConnection, quoted

# Each holds a lock on its virtual id from BEGIN on, so also before it writes. Autovacuum has no user.
_BEGUN = """
    SELECT virtualxid FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'virtualxid' AND mode = 'ExclusiveLock' AND pid <> pg_backend_pid()
        AND datname = current_database() AND usesysid IS NOT NULL
"""
_PREPARED = "SELECT 'prepared ' || transaction FROM pg_prepared_xacts WHERE database = current_database()"
# The oldest id that is still open, and the next to be given out.
_IDS = """
    SELECT txid_snapshot_xmin(s), txid_snapshot_xmax(s) + age((txid_snapshot_xmax(s) % 4294967296)::text::xid)
    FROM txid_current_snapshot() s
"""
_HAS_XMIN = """
    SELECT has_table_privilege($1::regclass, 'SELECT') AND bool_and(relkind IN ('r', 'p')) FROM pg_class
    WHERE oid = $1::regclass OR oid IN (SELECT relid FROM pg_partition_tree($1::regclass))
"""
_COMPARABLE_IDS = 2**30  # a row's id has 32 bits, and wraps around


def is_replica(connection: PgConnection) -> bool:
    return bool(connection.value("SELECT pg_is_in_recovery()"))


def open_transactions(connection: PgConnection, among: Sequence[str] | None) -> list[str]:
    if is_replica(connection):
        return _open_on_the_primary(connection, among)
    begun = {name for (name,) in connection.rows(_BEGUN)}
    prepared = {name for (name,) in connection.rows(_PREPARED)}
    if among is None or not all(name[0].isdigit() or name.startswith("prepared") for name in among):
        return sorted(begun | prepared)
    still_open = (begun | prepared).intersection(among)
    may_be_prepared = any(name[0].isdigit() and name not in begun for name in among)  # which gives it another name
    return sorted(still_open | prepared if may_be_prepared else still_open)


def _open_on_the_primary(connection: PgConnection, among: Sequence[str] | None) -> list[str]:
    """Name them all by one id that they are below. A replica knows only of those that have written."""
    [(oldest, limit)] = connection.rows(_IDS)
    if among and all(name.startswith("below ") for name in among):
        limit = min(limit, max(int(name.removeprefix("below ")) for name in among))
    return [f"below {limit}"] if oldest < limit else []


def fingerprint(
    connection: PgConnection,
    table: SourceTable,
    columns: Sequence[SourceColumn],
    rows: str,
    earlier: Fingerprint | None,
) -> Fingerprint:
    """Hash only rows as young as the oldest open transaction, so that changes to older ones go unnoticed.

    `rows` is a FROM clause.
    """
    since = oldest = connection.rows(_IDS)[0][0]
    if earlier and 0 <= oldest - int(earlier.digest.partition(":")[0]) < _COMPARABLE_IDS:
        since = int(earlier.digest.partition(":")[0])
    total = f"sum(hashtextextended(ROW({', '.join(quoted(column.name) for column in columns)})::text, 0))"
    if not table.has_children and connection.value(_HAS_XMIN, quoted(*table.name)):
        total += f" FILTER (WHERE age(xmin) <= age('{since % 2**32}'::xid))"
    [(count, digest)] = connection.rows(f"SELECT count(*), coalesce({total}, 0)::text {rows}")
    return Fingerprint(count, f"{since}:{digest}")
