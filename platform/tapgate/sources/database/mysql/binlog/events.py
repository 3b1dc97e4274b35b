"""The binlog as a sequence of events, with compression undone."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.sources.database.mysql.connection import Connection
from tapgate.sources.database.mysql.login import Login
from tapgate.sources.database.mysql.wire import Bytes

QUERY, ROTATE, FORMAT, XID, LOAD_QUERY, TABLE_MAP, INCIDENT, XA_PREPARE = 2, 4, 15, 16, 18, 19, 26, 38
PARTIAL_UPDATE, MARIADB_GTID, COMPRESSED_QUERY = 39, 162, 165
MYSQL_GTIDS = {33, 34, 42}
INSERTS, UPDATES, DELETES = {23, 30, 166, 169}, {24, 31, 167, 170}, {25, 32, 168, 171}
ROWS = INSERTS | UPDATES | DELETES | {PARTIAL_UPDATE}
ROWS_WITH_EXTRA = {30, 31, 32, 169, 170, 171}
COMPRESSED_ROWS = range(166, 172)
# Stops, the context of statements, and the servers' own bookkeeping.
HARMLESS = {3, ROTATE, 5, 9, 11, 13, 14, FORMAT, 17, 28, 29, 35, 36, 37, 160, 161, 163, 164}
FIRST_OFFSET = 4
LAST_OFFSET = 2**32 - 1  # that a reader can ask for; one huge transaction can take a file past it

_PAYLOAD, _IGNORED, _HEARTBEATS = 40, 28, (27, 41)
_ARTIFICIAL, _IGNORABLE = 0x20, 0x80
_HEADER = struct.Struct("<IBIIIH")


class Place(NamedTuple):
    file: str
    offset: int

    @property
    def order(self) -> tuple[int, int]:
        return int(self.file.rpartition(".")[2]), self.offset

    def __str__(self) -> str:
        return f"{self.file}:{self.offset}"


class Event(NamedTuple):
    type: int
    body: bytes
    time: int
    end: Place
    origin: str  # the server that began this file, and when: another file of the same name has another


def events_from(login: Login, start: Place) -> Iterator[Event]:
    """Up to the end of the log. The first is the FORMAT of the file, wherever in it `start` is."""
    (file, offset), origin = start, ""
    with Connection(login) as connection:
        trailer = 0 if connection.rows("SELECT @@global.binlog_checksum")[0][0] == "NONE" else 4
        for packet in connection.binlog_packets(file, offset):
            time, type_, server, size, end, flags = _HEADER.unpack_from(packet, 1)
            if type_ == FORMAT:
                trailer, origin = 4 * packet[-5], f"{server}@{time}"
            body = packet[1 + _HEADER.size : len(packet) - trailer]
            if type_ == ROTATE:
                file, offset = _rotation(packet)
            elif type_ == FORMAT:
                offset = max(offset, end)
            elif type_ in _HEARTBEATS or flags & _ARTIFICIAL:
                continue
            else:
                offset += size  # an event's own end has 32 bits, and newer MariaDBs leave most at 0
                offset += (end - offset) & LAST_OFFSET if end else 0
                if trailer and not _has_checksum(packet):
                    raise SourceError(
                        f"{login.label}: the binlog is damaged before {file}:{offset}. Sync with --full-refresh."
                    )
            if type_ == _PAYLOAD:
                yield from _unpacked(body, Place(file, offset), origin)
            elif type_ != ROTATE:
                yield Event(_IGNORED if flags & _IGNORABLE else type_, body, time, Place(file, offset), origin)


def inflated(data: bytes) -> bytes:
    """MariaDB's compression: a flag byte, the full size, and zlib's stream."""
    return zlib.decompress(data[1 + (data[0] & 7) :], -15 if data[0] & 8 else 15)


def _has_checksum(packet: bytes) -> bool:
    return zlib.crc32(memoryview(packet)[1:-4]) == int.from_bytes(packet[-4:], "little")


def _rotation(packet: bytes) -> tuple[str, int]:
    """One that the server makes up has a checksum or not by rules that vary, so look."""
    body = Bytes(packet[: -4 if _has_checksum(packet) else None], 1 + _HEADER.size)
    offset = body.integer(8)
    return body.rest().decode(), offset


def _unpacked(body: bytes, end: Place, origin: str) -> Iterator[Event]:
    """MySQL's compression: a whole transaction in one event."""
    head, fields = Bytes(body), {}
    while field := head.packed():
        fields[field] = Bytes(head.counted()).packed()
    stream = pa.input_stream(pa.py_buffer(head.rest()), compression=None if fields[2] else "zstd")
    while header := stream.read(_HEADER.size):
        time, type_, _, size, _, flags = _HEADER.unpack(header)
        yield Event(_IGNORED if flags & _IGNORABLE else type_, stream.read(size - _HEADER.size), time, end, origin)
