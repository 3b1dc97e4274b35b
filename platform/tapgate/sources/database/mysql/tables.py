"""Tables as information_schema describes them, and their cells as Arrow."""

import base64
import hashlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import as_tokens
from tapgate.schema.types import MAX_PRECISION
from tapgate.sources.database.base import SourceColumn, SourceTable, TableName
from tapgate.sources.database.mysql.connection import MySqlConnection, quoted
from tapgate.sources.database.values import json_column, json_documents, nullable, typed

_SERVERS_OWN = ("information_schema", "mysql", "performance_schema", "sys")


MOST_DIGITS = 65  # of a decimal
_HAS_SRID = 0x20000000
# Arithmetic undoes ZEROFILL, makes a number of a BIT, and gives a FLOAT's every digit where the server would send six.
_EXACT, _APPROXIMATE = "{} + 0", "{} * 1e0"
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


# Tables as information_schema describes them.


def _scope(connection: MySqlConnection, names: Collection[TableName] | None) -> tuple[str, tuple[object, ...]]:
    """Give the condition on a schema's name that picks those tables, or all of the user's, and its values."""
    if names:
        return "IN %s AND TABLE_NAME IN %s", tuple(zip(*names, strict=True))
    if connection.login.database:
        return "= %s", (connection.login.database,)
    return "NOT IN %s", (_SERVERS_OWN,)


def read_table_names(connection: MySqlConnection) -> list[TableName]:
    scope, values = _scope(connection, None)
    sql = f"SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA {scope}"
    return [TableName(*row) for row in connection.rows(sql, *values)]


def read_tables(connection: MySqlConnection, names: Collection[TableName] | None) -> list[SourceTable]:
    def about(view: str, fields: str, rest: str = "") -> dict[TableName, list[Any]]:
        """Read one view by table. The server would join them slowly, and without regard to case."""
        schema = "CONSTRAINT_SCHEMA" if view == "CHECK_CONSTRAINTS" else "TABLE_SCHEMA"
        sql = f"SELECT {schema}, TABLE_NAME, {fields} FROM information_schema.{view} WHERE {schema} {scope} {rest}"
        found = defaultdict(list)
        for row in connection.rows(sql, *values):
            found[TableName(*row[:2])].append([cell.decode() if type(cell) is bytes else cell for cell in row[2:]])
        return found

    scope, values = _scope(connection, names)
    columns = about(
        "COLUMNS",
        "COLUMN_NAME, COLUMN_TYPE, IS_NULLABLE, COLUMN_DEFAULT, CHARACTER_SET_NAME, GENERATION_EXPRESSION",
        "AND PRIVILEGES LIKE '%%select%%' ORDER BY ORDINAL_POSITION",
    )
    keys = about("STATISTICS", "COLUMN_NAME", "AND INDEX_NAME = 'PRIMARY' ORDER BY SEQ_IN_INDEX")
    checks = about("CHECK_CONSTRAINTS", "CHECK_CLAUSE") if connection.is_mariadb else {}
    tables = []
    for name, [(type_, count)] in about("TABLES", "TABLE_TYPE, TABLE_ROWS", "AND TABLE_TYPE <> 'SEQUENCE'").items():
        if columns[name] and (names is None or name in names):
            clauses = {clause for (clause,) in checks.get(name, ())}
            readable = tuple(_column(clauses, connection.is_mariadb, *row) for row in columns[name])
            key = tuple(column for (column,) in keys[name])
            is_whole = set(key) <= {column.name for column in readable}  # a part of a key would merge distinct rows
            tables.append(SourceTable(name, readable, key if is_whole else (), type_ == "VIEW", count))
    return tables


def definition_of(connection: MySqlConnection, table: TableName) -> str:
    """Give its CREATE TABLE. Unlike the views of constraints, that needs only SELECT."""
    sql: str = connection.rows(f"SHOW CREATE TABLE {quoted(*table)}")[0][1]
    return sql


def read_rows(
    connection: MySqlConnection, table: TableName, columns: Sequence[SourceColumn], condition: str
) -> Generator[pa.RecordBatch]:
    kinds = {column.name: kind_of(column.sql_type) for column in columns}
    selected = ", ".join(kind.selected.format(quoted(name)) for name, kind in kinds.items())
    with closing(connection.batches(f"SELECT {selected} FROM {quoted(*table)} WHERE {condition}")) as batches:
        for batch in batches:
            arrays = [kind.convert(cells) for kind, cells in zip(kinds.values(), batch, strict=True)]
            yield pa.record_batch(arrays, names=list(kinds))


def checksum_of(
    connection: MySqlConnection, table: TableName, columns: Sequence[SourceColumn], condition: str
) -> tuple[int, str]:
    """Count and sum up some rows. Hash each value, as columns of different character sets cannot be joined."""
    cells = (kind_of(column.sql_type).selected.format(quoted(column.name)) for column in columns)
    row = ", ".join(f"IFNULL(CRC32({cell}), '')" for cell in cells)
    total = f"SUM(CRC32(CONCAT_WS(',', {row})))"
    [(count, digest)] = connection.rows(f"SELECT COUNT(*), {total} FROM {quoted(*table)} WHERE {condition}")
    return count, str(digest or 0)


def _column(
    checks: Collection[str],
    is_mariadb: bool,
    name: str,
    sql_type: str,
    is_nullable: str,
    default: str | None,
    charset: str | None,
    expression: str | None,
) -> SourceColumn:
    if sql_type == "longtext" and f"json_valid({quoted(name)})" in checks:  # all that MariaDB keeps of JSON
        sql_type = "json"
    kind = kind_of(sql_type)
    has_default = default is not None and not (is_mariadb and default == "NULL")
    stamp = f"{charset or ''} {hashlib.sha256(expression.encode()).hexdigest()[:8] if expression else ''}".strip()
    is_filled = has_default or is_nullable == "NO" or bool(expression)
    return SourceColumn(name, sql_type, kind.schema, kind.convert, is_filled, stamp)


# From cells to Arrow. A cell is what a SELECT sends; the binlog is decoded to the same: a value has one spelling.


class MySqlType(NamedTuple):
    schema: dict[str, Any]
    convert: Callable[[pa.Array], pa.Array]
    selected: str = "{}"  # the expression that gives the cell

    @property
    def is_number(self) -> bool:
        return self.selected in (_EXACT, _APPROXIMATE)


def _parsed(type_: pa.DataType, cells: pa.Array) -> pa.Array:
    return typed(cells.view(pa.string()), type_)


def without_negative_zero(doubles: pa.Array) -> pa.Array:
    """Drop the sign of a zero, which only some routes keep."""
    return pc.add(doubles, 0.0)


def shortest_floats(doubles: pa.Array) -> pa.Array:
    """Give each FLOAT in its shortest form: 1.1, not 1.100000023841858."""
    return doubles.cast(pa.float32()).cast(pa.string()).cast(pa.float64())


def _double(cells: pa.Array) -> pa.Array:
    return without_negative_zero(_parsed(pa.float64(), cells))


def _float(cells: pa.Array) -> pa.Array:
    return shortest_floats(_double(cells))


def _base64(cells: pa.Array) -> pa.Array:
    return pa.array([cell and base64.b64encode(cell) for cell in cells.to_pylist()], pa.string())


def _text(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:  # MySQL takes half a surrogate pair, which only a JSON escape can carry to the contract
        texts = (cell if cell is None else _with_surrogates(cell) for cell in cells.to_pylist())
        return pa.array([text if text is None else json.dumps(text) for text in texts], pa.json_())


def _with_surrogates(cell: bytes) -> str:
    try:
        return cell.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # a byte that is no character
        return cell.decode(errors="surrogateescape")


def _json(cells: pa.Array) -> pa.Array:
    """Make a JSON string of what is no JSON: MariaDB's check lets some such texts pass, and can be turned off."""
    texts = _text(cells)
    if texts.type == pa.json_():
        return texts
    try:
        for cell in cells.drop_null().to_pylist():
            _check_json(cell)
    except (ValueError, RecursionError):
        return json_column(json_values(as_tokens(texts)))
    return json_documents(texts)


def _extended_wkb(cell: bytes) -> str:
    """Spell a geometry as PostGIS does. The server keeps the SRID ahead of little-endian WKB."""
    if any(cell[:4]):
        srid, order, shape = struct.unpack_from("<IBI", cell)
        return (struct.pack("<BII", order, shape | _HAS_SRID, srid) + cell[9:]).hex().upper()
    return cell[4:].hex().upper()


def _geometry(cells: pa.Array) -> pa.Array:
    return pa.array([cell if cell is None else _extended_wkb(cell) for cell in cells.to_pylist()], pa.string())


FLOAT = MySqlType(nullable("number"), _float, _APPROXIMATE)
BYTES = MySqlType(nullable("string", contentEncoding="base64"), _base64)
JSON = MySqlType({}, _json)
GEOMETRY = MySqlType(nullable("string"), _geometry)
_INTEGER = MySqlType(nullable("integer"), partial(_parsed, pa.int64()), _EXACT)
_UNSIGNED = MySqlType(nullable("integer", maximum=2**64 - 1), partial(_parsed, pa.uint64()), _EXACT)
_BOOLEAN = MySqlType(nullable("boolean"), partial(_parsed, pa.bool_()), _EXACT)
_TEXT = MySqlType(nullable("string"), _text)
_TIMESTAMP = MySqlType(nullable("string", format="date-time"), partial(_parsed, pa.timestamp("us")))
_KINDS = {
    name: kind
    for names, kind in (
        ("tinyint smallint mediumint int bigint year bit", _INTEGER),
        ("float", FLOAT),
        ("double", MySqlType(nullable("number"), _double, _APPROXIMATE)),
        ("date", MySqlType(nullable("string", format="date"), partial(_parsed, pa.date32()))),
        ("time", MySqlType(nullable("string", format="time"), partial(_parsed, pa.time64("us")))),
        ("datetime timestamp", _TIMESTAMP),
        ("binary varbinary tinyblob blob mediumblob longblob vector", BYTES),
        ("json", JSON),
        ("geometry point linestring polygon multipoint multilinestring multipolygon", GEOMETRY),
        ("geometrycollection geomcollection", GEOMETRY),
    )
    for name in names.split()
}


def kind_of(sql_type: str) -> MySqlType:
    name, *sizes = re.findall(r"^\w+|\d+", sql_type)
    if name == "decimal":
        precision, scale = map(int, sizes[:2])
        if precision > MAX_PRECISION:  # no destination's decimal is wide enough
            return MySqlType(nullable("string"), _text, _EXACT)
        schema = nullable("number", format=f"decimal({precision},{scale})")
        return MySqlType(schema, partial(_parsed, pa.decimal128(precision, scale)), _EXACT)
    if sql_type == "bit(64)" or (name == "bigint" and "unsigned" in sql_type):
        return _UNSIGNED
    if sql_type == "year(2)":
        return _INTEGER._replace(selected="YEAR({})")
    return _BOOLEAN if sql_type == "bit(1)" else _KINDS.get(name, _TEXT)
