"""A table as it was when its rows were logged, which need not be how it is now."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from tapgate.sources.database.mysql.binlog import cells as c
from tapgate.sources.database.mysql.binlog import events
from tapgate.sources.database.mysql.binlog.cells import Logged, UnreadableError, cell_of
from tapgate.sources.database.mysql.binlog.charsets import Charsets
from tapgate.sources.database.mysql.wire import Bytes

Row: TypeAlias = dict[str, bytes | None]

_ONE_BYTE = {c.FLOAT, c.DOUBLE, c.TIMESTAMP, c.DATETIME, c.TIME, c.JSON, c.BLOB, c.COMPRESSED_BLOB}
_ONE_BYTE |= {c.GEOMETRY, c.VECTOR}
_TWO_BYTES = {c.VARCHAR, c.COMPRESSED_VARCHAR, c.BIT, c.DECIMAL, c.CHAR}
_TEXTUAL = {c.CHAR, c.VARCHAR, c.BLOB, c.COMPRESSED_BLOB, c.COMPRESSED_VARCHAR, c.VECTOR}
_USUAL_CHARSET, _CHARSETS, _NAMES, _SET_LABELS, _ENUM_LABELS = 2, 3, 4, 5, 6
_USUAL_LABEL_CHARSET, _LABEL_CHARSETS = 10, 11
TABLE_ID = slice(6)  # of a table map and of its row events


def table_name(body: bytes) -> tuple[str, str]:
    return _name(Bytes(body, 8))


class TableMap:
    def __init__(self, body: bytes, sql_types: Mapping[str, str], charsets: Charsets, is_mariadb: bool) -> None:
        """Its rows have only the columns of `sql_types`."""
        columns = _columns(Bytes(body, 8), is_mariadb)
        self._cells = [
            (column.name, column.name in sql_types, *cell_of(column, sql_types.get(column.name, ""), charsets))
            for column in columns
        ]

    def rows(self, event: events.Event) -> Iterator[Row]:
        """An update gives two: before, then after."""
        if event.type == events.PARTIAL_UPDATE:
            raise UnreadableError("only the changed part of a JSON value. Set binlog_row_value_options=''")
        head = Bytes(event.body, 8)
        if event.type in events.ROWS_WITH_EXTRA:
            head.take(head.integer(2) - 2)
        count = head.packed()
        width, every = (count + 7) // 8, (1 << count) - 1
        if any(head.integer(width) & every != every for _ in range(2 if event.type in events.UPDATES else 1)):
            raise UnreadableError("rows without all their columns. Set binlog_row_image=FULL, in every session")
        data = events.inflated(head.rest()) if event.type in events.COMPRESSED_ROWS else head.rest()
        at = 0
        while at < len(data):
            nulls = int.from_bytes(data[at : at + width], "little")
            at += width
            row: Row = {}
            for name, is_wanted, spell, size, prefix in self._cells:
                if nulls & 1:
                    size = 0
                elif prefix:
                    size = int.from_bytes(data[at : at + prefix], "little")
                    at += prefix
                if is_wanted:
                    row[name] = None if nulls & 1 else spell(data[at : at + size])
                at += size
                nulls >>= 1
            yield row


def _name(data: Bytes) -> tuple[str, str]:
    schema, table = (data.take(data.integer(1) + 1)[:-1].decode() for _ in range(2))
    return schema, table


def _columns(data: Bytes, is_mariadb: bool) -> list[Logged]:
    _name(data)
    types, metadata = data.counted(), Bytes(data.counted())
    columns = [_column(type_, metadata) for type_ in types]
    data.take((len(columns) + 7) // 8)  # which may be null
    more = {}
    while data:
        field = data.integer(1)
        more[field] = Bytes(data.counted())
    if _NAMES not in more:
        raise UnreadableError("rows without the names of their columns. Set binlog_row_metadata=FULL")

    def of_type(*wanted: int) -> list[Logged]:
        return [column for column in columns if column.type in wanted]

    for column in columns:
        column.name = more[_NAMES].counted().decode()
    for type_, field in ((c.ENUM, _ENUM_LABELS), (c.SET, _SET_LABELS)):
        for column in of_type(type_):
            column.labels = [more[field].counted() for _ in range(more[field].packed())]
    _collate(of_type(*_TEXTUAL, *[c.GEOMETRY] * is_mariadb), more.get(_USUAL_CHARSET), more.get(_CHARSETS))
    _collate(of_type(c.ENUM, c.SET), more.get(_USUAL_LABEL_CHARSET), more.get(_LABEL_CHARSETS))
    return columns


def _column(type_: int, metadata: Bytes) -> Logged:
    size = metadata.integer(1 if type_ in _ONE_BYTE else 2 if type_ in _TWO_BYTES else 0)
    if type_ != c.CHAR:
        return Logged(type_, size)
    # The first byte is the real type, two of whose bits hold the top of a long length.
    return Logged(size & 0xFF | 0x30, size >> 8 | (~size & 0x30) << 4)


def _collate(columns: Sequence[Logged], usual: Bytes | None, each: Bytes | None) -> None:
    """The server writes whichever is shorter: one for each column, or the usual one and the exceptions."""
    if each:
        for column in columns:
            column.collation = each.packed()
    elif usual:
        collation = usual.packed()
        for column in columns:
            column.collation = collation
        while usual:
            index = usual.packed()
            columns[index].collation = usual.packed()
