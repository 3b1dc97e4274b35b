"""Where a set of GTIDs ends in the binlog of another server, whose files, offsets and even order are its own."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tapgate.sources.database.mysql.binlog.events import (
    FIRST_OFFSET,
    LAST_OFFSET,
    BinlogEvent,
    BinlogOffset,
    UnreadableBinlogError,
    table_name,
)
from tapgate.sources.database.mysql.binlog.gtids import ANONYMOUS, GtidSet, gtids_before_file
from tapgate.sources.database.mysql.binlog.statements import QualifiedName, query_of, statement_of
from tapgate.sources.database.mysql.binlog.transactions import TransactionReader
from tapgate.sources.database.mysql.connection import MySqlConnection

MISSING = (
    "lost or never had some of the transactions since the last sync. Keep binlogs for longer than the gap between "
    "syncs (binlog_expire_logs_seconds), and set log_slave_updates=ON on every replica"
)


class Found(NamedTuple):
    start: BinlogOffset  # before the first transaction that is not in the set
    last_had: BinlogOffset  # after the last that is, which may be later
    reordered: frozenset[QualifiedName]  # in lower case: tables that one in the set changed after one that is not


def lacking(had: GtidSet, executed: GtidSet) -> GtidSet:
    """Give what the server certainly lacks. A MariaDB that began as a copy knows only each domain's latest GTID."""
    if latest := had.latest_of_domains():
        had = GtidSet(",".join(f"{source}-{number}" for source, number in latest.values()))
    return had - executed


def find_gtids(
    connection: MySqlConnection, had: GtidSet, second: int, executed: GtidSet, files: Sequence[str], end: BinlogOffset
) -> Found:
    """Read the log up to `end`, to be sure that it has all the rest. No transaction of `had` is later than `second`."""
    if not had <= executed:
        raise UnreadableBinlogError(f"no sign of the loaded transactions {had - executed}")
    start = last_had = BinlogOffset(_first_file(connection, had, files[: files.index(end.file) + 1]), FIRST_OFFSET)
    has_begun = has_anonymous = False
    changed: set[QualifiedName] = set()
    reordered: set[QualifiedName] = set()
    by_domain = GtidSet()
    for events, closing, gtid in TransactionReader(connection.login, files, lambda _: True).since(start, end):
        if gtid == ANONYMOUS:
            has_anonymous = True
        elif gtid and gtid in had:
            if closing.second > second:
                raise UnreadableBinlogError("new transactions under GTIDs that were loaded, as after a restore")
            last_had, has_anonymous = closing.end, has_anonymous and has_begun
            reordered.update(changed.intersection(_tables(events)) if has_begun else ())
        elif gtid:
            has_begun = True
            changed.update(_tables(events))
            if gtid.domain:
                by_domain.add_span(gtid.domain, gtid.number, gtid.number)
        if not has_begun and closing.end.offset <= LAST_OFFSET:
            start = closing.end
    if has_anonymous:
        raise UnreadableBinlogError("transactions without GTIDs, which may not have been loaded. Keep gtid_mode=ON")
    if not _numbers_since(had, executed) <= by_domain:
        raise UnreadableBinlogError(MISSING)
    return Found(start, last_had, frozenset(reordered))


def _first_file(connection: MySqlConnection, had: GtidSet, files: Sequence[str]) -> str:
    """Go back to the last transaction that was had, as those without a GTID would not show in a later file's set."""
    for file in reversed(files):
        before = gtids_before_file(connection, file)
        if before <= had and (file == files[0] or not had <= before):
            return file
    raise UnreadableBinlogError(MISSING)


def _numbers_since(had: GtidSet, executed: GtidSet) -> GtidSet:
    """Give, by domain, the numbers that the log must have. MariaDB keeps no list of what it has not logged."""
    numbers, known = GtidSet(), had.latest_of_domains()
    for domain, latest in executed.latest_of_domains().items():
        numbers.add_span(domain, known[domain].number + 1 if domain in known else 1, latest.number)
    return numbers


def _tables(events: Iterable[BinlogEvent]) -> Iterator[QualifiedName]:
    for event in events:
        if event.rows is not None:
            names = tuple(map(table_name, event.rows))
        else:
            query = query_of(event)
            statement = statement_of(query.sql.decode(errors="replace"), query.schema)
            names = statement.tables if statement else ()
        yield from ((schema.lower(), table.lower()) for schema, table in names)
