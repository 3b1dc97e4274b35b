"""How each type of column is laid out in a row event."""

import ipaddress
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.schema.types import MAX_PRECISION
from tapgate.sources.database.changes import Cells
from tapgate.sources.database.mysql.binlog import columns, packed
from tapgate.sources.database.mysql.binlog.binary_json import json_text
from tapgate.sources.database.mysql.binlog.charsets import BINARY, Charsets
from tapgate.sources.database.mysql.binlog.events import inflated

INTEGER_SIZES = {1: 1, 2: 2, 9: 3, 3: 4, 8: 8}
FLOAT, DOUBLE, DATE, YEAR, VARCHAR, BIT, TIMESTAMP, DATETIME, TIME = 4, 5, 10, 13, 15, 16, 17, 18, 19
COMPRESSED_BLOB, COMPRESSED_VARCHAR, VECTOR = 140, 141, 242
JSON, DECIMAL, ENUM, SET, BLOB, CHAR, GEOMETRY = 245, 246, 247, 248, 252, 254, 255


class UnreadableBinlogError(Exception):
    """Says what the binlog has that cannot be read, and what prevents more of it."""


@dataclass
class LoggedColumn:
    """A column as the binlog describes it."""

    type: int
    size: int  # its metadata, whose meaning varies with the type
    name: str = ""
    collation: int = BINARY
    labels: Sequence[bytes] = ()


class CellFormat(NamedTuple):
    spell: Callable[[bytes], bytes]  # as a SELECT would
    size: int = 0
    prefix: int = 0  # the width of the size that comes first, where that varies
    read_column: Callable[[bytes, Cells], pa.Array | None] | None = None
    is_padded: bool = False  # with spaces, which a SELECT leaves out

    def decode(self, data: bytes, cells: Cells, to_arrow: Callable[[pa.Array], pa.Array]) -> pa.Array:
        """Read a column. Where that takes spelling, each different value is spelt once."""
        if self.read_column and (column := self.read_column(data, cells)) is not None:
            return column
        texts = cells.cut_from(data)
        if self.spell is not bytes:
            distinct = texts.dictionary_encode()
            spelt = list(map(self.spell, distinct.dictionary.to_pylist()))
            texts = pa.array(spelt, pa.binary()).take(distinct.indices)
        if self.is_padded:
            texts = pc.ascii_rtrim(texts.view(pa.string()), " ").view(pa.binary())
        return to_arrow(texts)


def format_of(column: LoggedColumn, sql_type: str, charsets: Charsets) -> CellFormat:
    """Choose how to read the column. `sql_type` is today's; had it changed, the table would be read anew.

    It tells what the log does not: MariaDB logs its UUIDs and addresses as bytes, and servers disagree on whether a
    YEAR has a bit among the signs, which shifts those of all later columns.
    """
    type_, size = column.type, column.size
    low, high = size & 0xFF, size >> 8
    if type_ in INTEGER_SIZES:
        size = INTEGER_SIZES[type_]
        return CellFormat(bytes, size, read_column=partial(columns.integers, size, "unsigned" not in sql_type))
    if type_ in (FLOAT, DOUBLE):
        return CellFormat(bytes, size, read_column=partial(columns.floats, size))
    if type_ == DECIMAL:
        read = partial(columns.decimals, low, high) if low <= MAX_PRECISION else None
        return CellFormat(partial(packed.decimal, low, high), packed.decimal_size(low, high), read_column=read)
    if type_ == BIT:
        return CellFormat(lambda data: b"%d" % int.from_bytes(data), high + bool(low))
    if type_ == YEAR:
        return CellFormat(lambda data: b"%d" % (data[0] and 1900 + data[0]), 1)
    if type_ == DATE:
        return CellFormat(packed.date, 3, read_column=columns.dates)
    if type_ == DATETIME:
        read = partial(columns.datetimes, size)
        return CellFormat(partial(packed.datetime, size), 5 + (size + 1) // 2, read_column=read)
    if type_ == TIMESTAMP:
        read = partial(columns.timestamps, size)
        return CellFormat(partial(packed.timestamp, size), 4 + (size + 1) // 2, read_column=read)
    if type_ == TIME:
        return CellFormat(partial(packed.duration, size), 3 + (size + 1) // 2)
    if type_ == JSON:
        return CellFormat(json_text, prefix=size)
    if type_ in (GEOMETRY, VECTOR):
        return CellFormat(bytes, prefix=size)
    if type_ in (ENUM, SET):
        labels = list(map(charsets.to_utf8(column.collation), column.labels))
        return CellFormat(partial(_choice, [b"", *labels]) if type_ == ENUM else partial(_choices, labels), size)
    if type_ in (CHAR, VARCHAR, BLOB, COMPRESSED_BLOB, COMPRESSED_VARCHAR):
        return _string(column, sql_type, charsets)
    raise UnreadableBinlogError(
        f"the column {column.name} in an old or unknown format (type {type_}). Rebuild the table: ALTER TABLE … FORCE"
    )


def _string(column: LoggedColumn, sql_type: str, charsets: Charsets) -> CellFormat:
    size = column.size
    prefix = size if column.type in (BLOB, COMPRESSED_BLOB) else 1 + (size > 255)
    recode = charsets.to_utf8(column.collation)
    if column.type in (COMPRESSED_BLOB, COMPRESSED_VARCHAR):
        return CellFormat(lambda data: recode(inflated(data) if any(data[:1]) else data[1:]), prefix=prefix)
    if column.type != CHAR:
        return CellFormat(recode, prefix=prefix)
    if column.collation != BINARY:
        return CellFormat(recode, prefix=prefix, is_padded=True)
    # The log drops the zeros that pad it.
    if spell := _SPELLINGS.get((sql_type, size)):
        return CellFormat(lambda data: spell(data.ljust(size, b"\0")).encode(), prefix=prefix)
    return CellFormat(lambda data: data.ljust(size, b"\0"), prefix=prefix)


def _choice(labels: Sequence[bytes], data: bytes) -> bytes:
    return labels[int.from_bytes(data, "little")]


def _choices(labels: Sequence[bytes], data: bytes) -> bytes:
    chosen = int.from_bytes(data, "little")
    return b",".join(label for bit, label in enumerate(labels) if chosen >> bit & 1)


def _inet6(data: bytes) -> str:
    """Spell it as MariaDB does, which shortens a lone zero group too, and shows an IPv4 address as one."""
    groups = [f"{group:x}" for group in struct.unpack(">8H", data)]
    if not any(data[:10]) and (groups[5] == "ffff" or (groups[5] == "0" and groups[6] != "0")):
        prefix = "::ffff:" if groups[5] == "ffff" else "::"
        return f"{prefix}{ipaddress.IPv4Address(data[12:])}"
    for length in range(8, 0, -1):
        for start in range(9 - length):
            if groups[start : start + length] == ["0"] * length:
                return f"{':'.join(groups[:start])}::{':'.join(groups[start + length :])}"
    return ":".join(groups)


_SPELLINGS: dict[tuple[str, int], Callable[[bytes], str]] = {
    ("uuid", 16): lambda data: str(UUID(bytes=data)),
    ("inet4", 4): lambda data: str(ipaddress.IPv4Address(data)),
    ("inet6", 16): _inet6,
}
