"""Global transaction ids, which name a transaction alike on a primary and on its replicas."""

import re
import uuid
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.connection import MySqlConnection, PacketReader

_OF_MARIADB = re.compile(r"(\d+-\d+)-(\d+)")
_LAST_NUMBER = 2**64


class Gtid(NamedTuple):
    """MySQL's source is a server's UUID, with any tag. MariaDB's is a domain and a server id, such as `0-1`."""

    source: str
    number: int

    @property
    def domain(self) -> str | None:
        """Give None on MySQL."""
        domain, *rest = self.source.split("-")
        return domain if len(rest) == 1 else None


ANONYMOUS = Gtid("", 0)


def gtid_of(event: events.BinlogEvent) -> Gtid:
    body = event.body
    if event.type == events.MARIADB_GTID:
        return Gtid(_mariadb_source(body[8:12], event.server), int.from_bytes(body[:8], "little"))
    if event.type == events.MYSQL_GTID:
        return Gtid(_uuid(body[1:17]), int.from_bytes(body[17:25], "little"))
    return _tagged_gtid(PacketReader(body)) if event.type == events.TAGGED_GTID else ANONYMOUS


@lru_cache(256)
def _mariadb_source(domain: bytes, server: int) -> str:
    return f"{int.from_bytes(domain, 'little')}-{server}"


@lru_cache(256)
def _uuid(data: bytes) -> str:
    return str(uuid.UUID(bytes=data))


def _tagged_gtid(body: PacketReader) -> Gtid:
    """Read MySQL's newer serialization, in which each field follows its number."""

    def number() -> int:
        first = body.data[body.at]
        width = (~first & first + 1).bit_length()  # one more than the ones at its low end
        return body.integer(width) >> min(width, 8)

    for _ in range(6):  # the version, the size, the last field needed; the flags; the UUID's field
        number()
    server = _uuid(bytes(number() for _ in range(16)))
    _, signed, _, size = (number() for _ in range(4))
    return Gtid(f"{server}:{body.take(size).decode()}".rstrip(":"), signed >> 1)


class GtidSet:
    """By source, spans of numbers. A GTID of MariaDB stands for the earlier ones of its source too."""

    def __init__(self, text: str = "") -> None:
        """Parse it as either server prints it."""
        self._spans: dict[str, list[tuple[int, int]]] = {}  # in order and apart, with both ends included
        for entry in re.findall(r"[^,\s\[\]]+", text.lower()):
            if found := _OF_MARIADB.fullmatch(entry):
                self.add_span(found[1], 1, int(found[2]))
                continue
            server, *parts = entry.split(":")
            source = server = str(uuid.UUID(server))
            for part in parts:
                if part[:1].isdigit():
                    first, _, last = part.partition("-")
                    self.add_span(source, int(first), int(last or first))
                else:
                    source = f"{server}:{part}"

    def __str__(self) -> str:
        entries = []
        for source, spans in sorted(self._spans.items()):
            if Gtid(source, 0).domain:
                entries.append(f"{source}-{spans[-1][1]}")
            else:
                entries.append(":".join([source, *(f"{a}-{b}" if a < b else str(a) for a, b in spans)]))
        return ",".join(entries)

    def __bool__(self) -> bool:
        return bool(self._spans)

    def __contains__(self, gtid: Gtid) -> bool:
        return any(first <= gtid.number <= last for first, last in self._spans.get(gtid.source, ()))

    def __le__(self, other: "GtidSet") -> bool:
        return not self - other

    def __or__(self, other: "GtidSet") -> "GtidSet":
        united = GtidSet()
        for span in (*self._each_span(), *other._each_span()):
            united.add_span(*span)
        return united

    def __sub__(self, other: "GtidSet") -> "GtidSet":
        rest = GtidSet()
        for source, first, last in self._each_span():
            start = first
            for low, high in other._spans.get(source, ()):
                rest.add_span(source, start, min(last, low - 1))
                start = max(start, high + 1)
            rest.add_span(source, start, last)
        return rest

    def add(self, gtid: Gtid) -> None:
        source, number = gtid
        spans = self._spans.get(source)
        if spans and spans[-1][1] + 1 == number:  # as nearly every transaction of a log
            spans[-1] = spans[-1][0], number
        elif source:
            self.add_span(source, 1 if gtid.domain else number, number)

    def add_span(self, source: str, first: int, last: int) -> None:
        if first > last:
            return
        apart = []
        for low, high in self._spans.get(source, ()):
            if low <= last + 1 and first <= high + 1:
                first, last = min(first, low), max(last, high)
            else:
                apart.append((low, high))
        self._spans[source] = sorted([*apart, (first, last)])

    def before(self, later: Iterable[Gtid]) -> "GtidSet":
        """Give the set as it was before those transactions."""
        added = GtidSet()
        for gtid in later:
            added.add_span(gtid.source, gtid.number, _LAST_NUMBER if gtid.domain else gtid.number)
        return self - added

    def latest_of_domains(self) -> dict[str, Gtid]:
        """Give MariaDB's position. Each domain counts its transactions, whichever server wrote them."""
        lasts = (Gtid(source, spans[-1][1]) for source, spans in self._spans.items())
        return {gtid.domain: gtid for gtid in sorted(lasts, key=lambda gtid: gtid.number) if gtid.domain}

    def _each_span(self) -> Iterator[tuple[str, int, int]]:
        return ((source, *span) for source, spans in self._spans.items() for span in spans)


# What a server has.


def executed_gtids(connection: MySqlConnection) -> GtidSet | None:
    """Give None where its transactions have no GTIDs."""
    if connection.is_mariadb:
        return GtidSet(",".join(connection.rows("SELECT @@global.gtid_slave_pos, @@global.gtid_binlog_state")[0]))
    [(mode, executed)] = connection.rows("SELECT @@global.gtid_mode, @@global.gtid_executed")
    return GtidSet(executed) if mode == "ON" else None


def unlogged_gtids(connection: MySqlConnection) -> GtidSet:
    """Give those that the server knows not to be in its binlog."""
    if not connection.is_mariadb:
        return GtidSet(connection.rows("SELECT @@global.gtid_purged")[0][0])
    if connection.variables["log_slave_updates"] == "ON":
        return GtidSet()
    [(replicated, logged)] = connection.rows("SELECT @@global.gtid_slave_pos, @@global.gtid_binlog_state")
    return GtidSet(replicated) - GtidSet(logged)


def gtids_before_file(connection: MySqlConnection, file: str) -> GtidSet:
    heading = connection.rows("SHOW BINLOG EVENTS IN %s LIMIT 3", file)
    return GtidSet(",".join(row[5] for row in heading if row[2] in ("Previous_gtids", "Gtid_list")))
