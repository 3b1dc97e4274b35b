"""Tables as information_schema describes them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tapgate.sources.database.base import SourceColumn, SourceTable, TableName
from tapgate.sources.database.mysql.connection import MySqlConnection, quoted
from tapgate.sources.database.mysql.values import kind_of

_SERVERS_OWN = ("information_schema", "mysql", "performance_schema", "sys")


def read_tables(connection: MySqlConnection, names: Collection[TableName] | None) -> list[SourceTable]:
    def about(view: str, fields: str, rest: str = "") -> dict[TableName, list[Any]]:
        """Read one view by table. The server would join them slowly, and without regard to case."""
        schema = "CONSTRAINT_SCHEMA" if view == "CHECK_CONSTRAINTS" else "TABLE_SCHEMA"
        sql = f"SELECT {schema}, TABLE_NAME, {fields} FROM information_schema.{view} WHERE {schema} {scope} {rest}"
        found = defaultdict(list)
        for row in connection.rows(sql, *values):
            found[TableName(*row[:2])].append([cell.decode() if type(cell) is bytes else cell for cell in row[2:]])
        return found

    values: tuple[object, ...]
    if names:
        scope, values = "IN %s AND TABLE_NAME IN %s", tuple(zip(*names, strict=True))
    elif connection.login.database:
        scope, values = "= %s", (connection.login.database,)
    else:
        scope, values = "NOT IN %s", (_SERVERS_OWN,)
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
    """Give its CREATE TABLE without names and texts. Unlike the views of constraints, that needs only SELECT."""
    sql: str = connection.rows(f"SHOW CREATE TABLE {quoted(*table)}")[0][1]
    return re.sub(r"`[^`]*`|'(?:[^'\\]|\\.)*'", "", sql)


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
