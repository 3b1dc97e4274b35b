"""What was committed, in the order of its commits. The binlog also holds work that was undone, or only prepared."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tapgate.core.errors import SourceUnavailableError
from tapgate.sources.database.mysql.binlog import events as e
from tapgate.sources.database.mysql.binlog.events import BinlogEvent, BinlogOffset, UnreadableBinlogError
from tapgate.sources.database.mysql.binlog.gtids import Gtid, gtid_of
from tapgate.sources.database.mysql.binlog.statements import QUERIES, query_of
from tapgate.sources.database.mysql.login import MySqlLogin

HELD_BYTES = 32 << 20  # a larger transaction is read twice: a file of ours would hold values before their masks
_EVENT_OVERHEAD = 250
_STEERING = (b"BEGIN", b"COMMIT", b"ROLLBACK", b"SAVEPOINT ", b"XA ")


class Transaction(NamedTuple):
    events: Iterable[BinlogEvent]  # statements, and the rows of the wanted tables
    last: BinlogEvent  # a reader may start at its end
    gtid: Gtid | None  # None for the server's own events between transactions


@dataclass
class _LoggedTransaction:
    start: BinlogOffset
    is_open: bool = False  # or else its first statement ends it
    gtid: Gtid | None = None
    held: list[BinlogEvent] = field(default_factory=list)
    count: int = 0
    size: int = 0
    savepoints: dict[bytes, int] = field(default_factory=dict)
    undone: list[range] = field(default_factory=list)
    xid: bytes = b""
    is_prepared: bool = False
    settles: bytes = b""  # the XA COMMIT or XA ROLLBACK that it consists of


class TransactionReader:
    def __init__(self, login: MySqlLogin, files: Sequence[str], wants: Callable[[tuple[str, str]], bool]) -> None:
        self._login, self._files, self._wants = login, files, wants
        self._prepared: dict[bytes, _LoggedTransaction] = {}

    def since(self, start: BinlogOffset, end: BinlogOffset | None) -> Iterator[Transaction]:
        """Give one for each place between two transactions up to any `end`, so most may be empty."""
        earlier = self._prepared_before(start)
        for work, last in self._ended_until(start, end) if end else self._ended(start):
            if work.is_prepared:
                self._prepared[work.xid] = work
                yield Transaction((), last, work.gtid)
            elif work.settles.startswith(b"XA ROLLBACK"):
                self._prepared.pop(work.xid, None)
                yield Transaction((), last, work.gtid)
            elif work.settles:
                while work.xid not in self._prepared:
                    if (found := next(earlier, None)) is None:
                        raise UnreadableBinlogError(
                            "the commit of an XA transaction whose changes were in a file since purged. Keep binlogs "
                            "for longer than a transaction stays prepared"
                        )
                    self._prepared = found | self._prepared
                yield Transaction(self._surviving(self._prepared.pop(work.xid)), last, work.gtid)
            else:
                yield Transaction(self._surviving(work), last, work.gtid)

    def gtids(self, start: BinlogOffset, end: BinlogOffset) -> Iterator[Gtid]:
        if start.order < end.order:
            yield from (work.gtid for work, _ in self._ended_until(start, end) if work.gtid)

    def _ended_until(self, start: BinlogOffset, end: BinlogOffset) -> Iterator[tuple[_LoggedTransaction, BinlogEvent]]:
        """Ask again where the log ends early: the server sends nothing that it has yet to flush to its disk."""
        last_order = end.order
        for pause in (0, 0.05, 0.5, 5):
            time.sleep(pause)
            for work, last in self._ended(start):
                yield work, last
                start = last.end
                if start.order >= last_order and start.offset <= e.LAST_OFFSET:
                    return
        raise SourceUnavailableError(
            f"{self._login.label}: the server stopped sending its binlog at {start}. Sync again: nothing is lost."
        )

    def _prepared_before(self, start: BinlogOffset) -> Iterator[dict[bytes, _LoggedTransaction]]:
        """Search the files backwards, as a transaction may be prepared before a run and commit after it."""
        for file in reversed(self._files[: self._files.index(start.file) + 1]):
            found: dict[bytes, _LoggedTransaction] = {}
            for work, last in self._ended(BinlogOffset(file, e.FIRST_OFFSET)):
                if last.end.file != file or last.end.order > start.order:
                    break
                if work.is_prepared:
                    found[work.xid] = work
                elif work.settles:
                    found.pop(work.xid, None)
            yield found

    def _ended(self, start: BinlogOffset) -> Iterator[tuple[_LoggedTransaction, BinlogEvent]]:
        work, is_between = _LoggedTransaction(start), True
        for event, matters in self._sorted(start):
            type_, ends = event.type, False
            if matters:
                work.count += 1
                work.size += event.size + _EVENT_OVERHEAD
                work.held.append(event)
                if work.size > HELD_BYTES:
                    work.held.clear()
            if type_ in e.GTIDS:
                is_open = type_ == e.MARIADB_GTID and not event.body[12] & 1
                work, is_between = _LoggedTransaction(start, is_open, gtid_of(event)), False
            elif type_ in QUERIES:
                ends = _steer(work, query_of(event).sql)
            elif type_ in (e.XID, e.XA_PREPARE):
                ends, work.is_prepared = True, type_ == e.XA_PREPARE and not event.body[0]
            elif type_ == e.INCIDENT:
                raise UnreadableBinlogError("a notice that the server failed to log some changes. See its error log")
            elif type_ in e.HARMLESS:
                ends = is_between
            elif type_ != e.ROW_RUN:
                raise UnreadableBinlogError(
                    f"an event of the unknown type {type_}. Turn off the setting that writes it"
                )
            if ends:
                yield work, event
                start, work, is_between = event.end, _LoggedTransaction(event.end), True

    def _sorted(self, start: BinlogOffset) -> Iterator[tuple[BinlogEvent, bool]]:
        """Give each event, and whether it may change a wanted table."""
        for event in e.events_from(self._login, start, self._wants):
            is_statement = event.type in QUERIES and not query_of(event).sql.startswith(_STEERING)
            yield event, is_statement or event.type == e.ROW_RUN

    def _surviving(self, work: _LoggedTransaction) -> Iterator[BinlogEvent]:
        again = (event for event, matters in self._sorted(work.start) if matters)
        source = iter(work.held) if work.size <= HELD_BYTES else again
        for index in range(work.count):
            if (event := next(source, None)) is None:
                raise UnreadableBinlogError("less than it had a moment ago. Do not reset it during a sync")
            if event.type != e.ROW_RUN or not any(index in span for span in work.undone):
                yield event


def _steer(work: _LoggedTransaction, sql: bytes) -> bool:
    """Tell whether the statement ends the work. The server writes these itself, so their spelling is fixed."""
    if sql == b"BEGIN" or sql.startswith(b"XA START"):
        work.is_open = True
    elif sql.startswith(b"XA "):
        _, verb, work.xid, *_ = sql.split()
        work.settles = b"" if verb == b"END" else sql
        return bool(work.settles)
    elif sql.startswith(b"SAVEPOINT "):
        work.savepoints[_savepoint(sql.removeprefix(b"SAVEPOINT "))] = work.count
    elif sql.startswith(b"ROLLBACK"):
        name = _savepoint(sql.removeprefix(b"ROLLBACK").removeprefix(b" TO "))
        work.undone.append(range(work.savepoints.get(name, 0), work.count))
    return sql in (b"COMMIT", b"ROLLBACK") or not work.is_open


def _savepoint(name: bytes) -> bytes:
    return name.strip(b'`"').lower()
