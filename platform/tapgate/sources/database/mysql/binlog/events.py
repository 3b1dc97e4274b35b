"""The binlog as a sequence of events, with compression undone."""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from tapgate.sources.database.changes import RUN_BYTES
from tapgate.sources.database.mysql.connection import MySqlConnection, PacketReader
from tapgate.sources.database.mysql.login import MySqlLogin

QUERY, ROTATE, FORMAT, XID, LOAD_QUERY, TABLE_MAP, INCIDENT, XA_PREPARE = 2, 4, 15, 16, 18, 19, 26, 38
ROW_RUN = -1  # ours: the row events between two events of other types
PARTIAL_UPDATE, MARIADB_GTID, COMPRESSED_QUERY = 39, 162, 165
MYSQL_GTID, ANONYMOUS_GTID, TAGGED_GTID = 33, 34, 42
GTIDS = {MYSQL_GTID, ANONYMOUS_GTID, TAGGED_GTID, MARIADB_GTID}
INSERTS, UPDATES, DELETES = {23, 30, 166, 169}, {24, 31, 167, 170}, {25, 32, 168, 171}
ANY_UPDATES = UPDATES | {PARTIAL_UPDATE}
ROWS = INSERTS | ANY_UPDATES | DELETES
ROWS_WITH_EXTRA = {30, 31, 32, 169, 170, 171}
COMPRESSED_ROWS = range(166, 172)
# Stops, the context of statements, and the servers' own bookkeeping.
HARMLESS = {3, ROTATE, 5, 9, 11, 13, 14, FORMAT, 17, 28, 35, 36, 37, 161, 163, 164}
FIRST_OFFSET = 4
LAST_OFFSET = 2**32 - 1  # that a reader can ask for; one huge transaction can take a file past it

_PAYLOAD, _IGNORED, _HEARTBEATS = 40, 28, (27, 41)
_OF_ONE_SESSION, _ARTIFICIAL, _IGNORABLE = 0x04, 0x20, 0x80
_ANNOTATIONS = (29, 160)  # the statement that made the rows
_HEADER = struct.Struct("<IBIIIH")
_BODY = 1 + _HEADER.size  # in a packet
AFTER_TABLE_ID = _BODY + 8  # and the flags, in the packet of a table map or of rows
_TABLE_ID = slice(_BODY, _BODY + 6)
_CRC_OF_CHECKED = 0x2144DF1C  # that of any data with its own CRC-32 behind it


class UnreadableBinlogError(Exception):
    """Says what the binlog has that cannot be read, and what prevents more of it."""


# What bytes raise that are not as the format says.
GARBLED = (ValueError, LookupError, struct.error, zlib.error)


class BinlogOffset(NamedTuple):
    file: str
    offset: int

    @property
    def order(self) -> tuple[int, int]:
        return int(self.file.rpartition(".")[2]), self.offset

    def __str__(self) -> str:
        return f"{self.file}:{self.offset}"


class BinlogEvent(NamedTuple):
    type: int
    body: bytes
    end: BinlogOffset
    origin: str  # the server that began this file, and when: another file of the same name has another
    rows: dict[bytes, list[bytes]] | None = None  # of a ROW_RUN: by a table's description, the packets of its rows
    size: int = 0
    may_use_temporary: bool = False  # of a statement, which may then mean a temporary table by a name
    second: int = 0  # since 1970, when it was written
    server: int = 0  # the id of the one that first wrote it


def events_from(
    login: MySqlLogin, start: BinlogOffset, wants: Callable[[tuple[str, str]], bool] = lambda _: False
) -> Iterator[BinlogEvent]:
    """Give the events up to the end of the log, with the rows of the wanted tables. The first is the file's FORMAT."""
    wanted = lru_cache(1024)(lambda table: table if wants(table_name(table)) else None)
    tables: dict[bytes, bytes | None] = {}  # by id
    rows: dict[bytes, list[bytes]] = {}
    size = 0
    for type_, packet, file, offset, origin in _checked_packets(login, start):
        if type_ == TABLE_MAP:
            tables[packet[_TABLE_ID]] = wanted(packet[AFTER_TABLE_ID:])
            continue
        if type_ in ROWS:
            if table := tables[packet[_TABLE_ID]]:
                if type_ in COMPRESSED_ROWS:
                    packet = _with_inflated_rows(type_, packet)
                rows.setdefault(table, []).append(packet)
                size += len(packet)
            if size < RUN_BYTES:
                continue
        if rows:
            yield BinlogEvent(ROW_RUN, b"", BinlogOffset(file, offset), origin, rows, size)
            rows, size = {}, 0
        if type_ not in ROWS:
            second, _, server, _, _, flags = _HEADER.unpack_from(packet, 1)
            end, may_use_temporary = BinlogOffset(file, offset), bool(flags & _OF_ONE_SESSION)
            yield BinlogEvent(type_, packet[_BODY:], end, origin, None, len(packet), may_use_temporary, second, server)


def _checked_packets(login: MySqlLogin, start: BinlogOffset) -> Iterator[tuple[int, bytes, str, int, str]]:
    """Give each event's type, its packet without the checksum, the file and offset of its end, and its origin."""
    (file, offset), origin = start, ""
    with MySqlConnection(login) as connection:
        trailer = 0 if connection.rows("SELECT @@global.binlog_checksum")[0][0] == "NONE" else 4
        for packet in connection.binlog_packets(file, offset):
            time, type_, server, size, end, flags = _HEADER.unpack_from(packet, 1)
            if type_ == ROTATE:
                file, offset = _rotation(packet)
                continue
            if type_ == FORMAT:
                trailer, origin, offset = 4 * packet[-5], f"{server}@{time}", max(offset, end)
            elif type_ in _HEARTBEATS or flags & _ARTIFICIAL:
                continue
            else:
                offset += size  # an event's own end has 32 bits, and newer MariaDBs leave most at 0
                offset += (end - offset) & LAST_OFFSET if end else 0
                if type_ in _ANNOTATIONS:
                    continue
                if trailer and not _has_checksum(packet):
                    raise UnreadableBinlogError(f"damage before {file}:{offset}")
            if trailer:
                packet = packet[:-trailer]
            if type_ == _PAYLOAD:
                for inner_type, inner_packet in _unpacked(packet[_BODY:]):
                    yield inner_type, inner_packet, file, offset, origin
            else:
                yield _IGNORED if flags & _IGNORABLE else type_, packet, file, offset, origin


def type_of(packet: bytes) -> int:
    return packet[5]


def table_name(description: bytes) -> tuple[str, str]:
    return read_table_name(PacketReader(description))


def read_table_name(description: PacketReader) -> tuple[str, str]:
    schema, table = (description.take(description.integer(1) + 1)[:-1].decode() for _ in range(2))
    return schema, table


def _with_inflated_rows(type_: int, packet: bytes) -> bytes:
    head = PacketReader(packet, AFTER_TABLE_ID)
    if type_ in ROWS_WITH_EXTRA:
        head.take(head.integer(2) - 2)
    head.take((head.packed() + 7) // 8 * (2 if type_ in UPDATES else 1))  # which columns are logged
    return packet[: head.at] + inflated(head.rest())


def inflated(data: bytes) -> bytes:
    """Undo MariaDB's compression: a flag byte, the full size, and zlib's stream."""
    return zlib.decompress(data[1 + (data[0] & 7) :], -15 if data[0] & 8 else 15)


def _has_checksum(packet: bytes) -> bool:
    return zlib.crc32(packet[1:]) == _CRC_OF_CHECKED


def _rotation(packet: bytes) -> tuple[str, int]:
    """Give the next file and offset. Whether the event has a checksum varies by server, so look."""
    body = PacketReader(packet[: -4 if _has_checksum(packet) else None], _BODY)
    offset = body.integer(8)
    return body.rest().decode(), offset


def _unpacked(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Undo MySQL's compression, which puts a whole transaction in one event."""
    head, fields = PacketReader(body), {}
    while field := head.packed():
        fields[field] = PacketReader(head.counted()).packed()
    stream = pa.input_stream(pa.py_buffer(head.rest()), compression=None if fields[2] else "zstd")
    while header := stream.read(_HEADER.size):
        _, type_, _, size, _, flags = _HEADER.unpack(header)
        packet = b"\0" + header + stream.read(size - _HEADER.size)
        if type_ not in _ANNOTATIONS:
            yield _IGNORED if flags & _IGNORABLE else type_, packet
