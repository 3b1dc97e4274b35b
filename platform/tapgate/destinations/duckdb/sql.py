"""DuckDB's names and types, and a session that knows the dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from tapgate.model.load import Rows
from tapgate.schema import types as t

_TYPES = {
    t.Integer: "BIGINT",
    t.Double: "DOUBLE",
    t.Boolean: "BOOLEAN",
    t.Text: "VARCHAR",  # DuckDB has no widths
    t.Date: "DATE",
    t.Time: "TIME",
    t.Timestamp: "TIMESTAMPTZ",
    t.Json: "JSON",
}


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def sql_type(type_: t.Type) -> str:
    match type_:
        case t.Numeric():
            return f"DECIMAL({type_.precision},{type_.scale})"
        case t.Struct():
            return f"STRUCT({', '.join(map(definition, type_.fields))})"
        case t.List():
            return f"{sql_type(type_.item)}[]"
    return _TYPES[type(type_)]


def definition(field: t.Field) -> str:
    return f"{quote(field.name)} {sql_type(field.type)}"


class Session:
    def __init__(self, connection: duckdb.DuckDBPyConnection, dataset: str) -> None:
        self.connection = connection
        self.dataset = dataset
        # With the database's name, or a dataset named like the file would be ambiguous.
        self.schema = f"{quote(self.value('SELECT current_database()'))}.{quote(dataset)}"

    def table(self, name: str) -> str:
        return f"{self.schema}.{quote(name)}"

    def run(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, values or None).fetchall()

    def value(self, sql: str, *values: Any) -> Any:
        return self.run(sql, *values)[0][0]

    def live_columns(self) -> dict[str, set[str]]:
        """Every table and view of the dataset with its columns, in lower case as DuckDB ignores case."""
        found = self.run(
            "SELECT lower(table_name), list(lower(column_name)) FROM duckdb_columns() "
            "WHERE database_name = current_database() AND lower(schema_name) = lower(?) GROUP BY ALL",
            self.dataset,
        )
        return {table: set(columns) for table, columns in found}

    @contextmanager
    def staged(self, rows: Rows) -> Iterator[str]:
        """The name by which SQL reads the rows."""
        self.connection.register("_tapgate_staged", rows)
        yield "_tapgate_staged"
        self.connection.unregister("_tapgate_staged")
