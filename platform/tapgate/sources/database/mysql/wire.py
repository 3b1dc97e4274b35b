"""The protocol below PyMySQL's cursors, which cost a Python object a cell. Nothing else uses PyMySQL's internals."""

import socket
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pymysql
from pymysql.constants import COMMAND, CR

from tapgate.sources.database.changes import NULL, Cells, join_messages, numbers_at

_CONTINUED = 0xFFFFFF  # a packet of this size goes on in the next
_NULL, _TWO_BYTES, _THREE_BYTES, _EIGHT_BYTES = 251, 252, 253, 254
_WIDTHS = {_TWO_BYTES: 2, _THREE_BYTES: 3, _EIGHT_BYTES: 8}
_BATCH_ROWS = 50_000
_BATCH_BYTES = 8 << 20
_READ_BYTES = 2**20
_STOP_AT_END, _WITH_ANNOTATIONS = 1, 2


class PacketReader:
    """Reads a packet from front to back."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def packed(self) -> int:
        first = self.integer(1)
        return self.integer(_WIDTHS[first]) if first in _WIDTHS else first

    def counted(self) -> bytes:
        return self.take(self.packed())

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.at)


def prepare_for_long_reads(connection: Any) -> None:
    """Read in large pieces. A query may take any time, so after the greeting only a peer that has gone ends a wait."""
    connection._rfile.close()
    connection._rfile = connection._sock.makefile("rb", _READ_BYTES)
    connection._read_timeout = None
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection._sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def batches(connection: Any, sql: str) -> Iterator[list[pa.Array]]:
    """Give the result as columns of cells, each the bytes that the server sent."""
    connection._execute_command(COMMAND.COM_QUERY, sql)
    width = len(list(_packets(connection))) - 1  # their number, then one for each column
    rows: list[bytes] = []
    size = 0
    for row in _packets(connection):
        rows.append(row)
        size += len(row)
        if size >= _BATCH_BYTES or len(rows) >= _BATCH_ROWS:
            yield _columns(rows, width)
            rows, size = [], 0
    if rows:
        yield _columns(rows, width)


def binlog_packets(connection: Any, file: str, offset: int, is_mariadb: bool) -> Iterator[bytes]:
    """Read the binlog as server 0, like mysqlbinlog: any other id would disconnect the replica that has it."""
    flags = _STOP_AT_END | (_WITH_ANNOTATIONS if is_mariadb else 0)
    connection._execute_command(COMMAND.COM_BINLOG_DUMP, struct.pack("<IHI", offset, flags, 0) + file.encode())
    return _packets(connection)


def _packets(connection: Any) -> Iterator[bytes]:
    """Give the packets up to the next end marker."""
    read = connection._rfile.read
    parts: list[bytes] = []
    try:
        while True:
            head = read(4)
            size = int.from_bytes(head, "little") & _CONTINUED
            packet = read(size)
            if len(head) < 4 or len(packet) < size:
                raise ConnectionResetError("the server closed it")
            if parts or size == _CONTINUED:
                parts.append(packet)
                if size == _CONTINUED:
                    continue
                packet, parts = b"".join(parts), []
            if packet[0] == 0xFF:
                pymysql.err.raise_mysql_exception(packet)
            if packet[0] == 0xFE and len(packet) < 9:
                return
            yield packet
    except OSError as error:
        raise pymysql.OperationalError(CR.CR_SERVER_LOST, f"Lost the connection: {error}") from None


def _columns(rows: list[bytes], width: int) -> list[pa.Array]:
    """Step through all the rows at once, a column at a time."""
    data, places, _ = join_messages(rows)
    columns = []
    for _ in range(width):
        firsts, places = numbers_at(data, places, "u1").astype(np.int64), places + 1
        sizes = np.where(firsts == _NULL, NULL, firsts)
        for marker, length in _WIDTHS.items():
            long = np.flatnonzero(firsts == marker)
            sizes[long] = numbers_at(data, places[long], "<i8") & 256 ** min(length, 4) - 1
            places[long] += length
        columns.append(Cells(places, sizes).cut_from(data))
        places = places + np.maximum(sizes, 0)
    return columns
