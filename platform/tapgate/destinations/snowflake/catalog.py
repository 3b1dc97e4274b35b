"""What a schema holds now."""

import re
from collections.abc import Collection
from typing import Any

from tapgate.destinations.snowflake.columns import LiveColumn, literal, ours, quoted, upper
from tapgate.destinations.snowflake.connection import SnowflakeConnection
from tapgate.destinations.sql.session import Policy

_FACTS = (
    "data_type, character_maximum_length, character_octet_length, numeric_precision, numeric_scale, "
    "datetime_precision, collation_name, is_nullable = 'YES'"
)


ROW_POLICY = "the row access policy"

_QUOTED = r'"(?:[^"]|"")*"'
_QUOTED_OR_TEXT = re.compile(rf"({_QUOTED})|'(?:[^'\\]|\\.|'')*'", re.DOTALL)
_COLUMN = re.compile(rf"\s+({_QUOTED}|\S+)")
_POLICY = re.compile(rf"\bWITH ((?:[A-Z]+ )+?)POLICY ((?:{_QUOTED}|[^\s,;])+)")
_TAGS = re.compile(r"\bWITH TAG \(([^)]*)\)")


class SnowflakeCatalog:
    def __init__(self, connection: SnowflakeConnection, database: str, dataset: str) -> None:
        self._connection = connection
        self._schema = upper(dataset)
        self._database = quoted(database)
        self._views = f"{self._database}.INFORMATION_SCHEMA"
        self.schema = f"{self._database}.{quoted(self._schema)}"
        self.is_iceberg: dict[str, bool] = {}  # by table, as of `tables`
        self._columns: dict[str, dict[str, LiveColumn]] | None = None
        self._catalogs: dict[str | None, str] | None = None

    def table(self, name: str) -> str:
        return f"{self.schema}.{quoted(upper(name))}"

    def exists(self) -> bool:
        return bool(self._select(f"SELECT 1 FROM {self._views}.SCHEMATA WHERE schema_name = ?"))

    def tables(self) -> Collection[str]:
        found = self._select(
            f"SELECT table_name, is_iceberg FROM {self._views}.TABLES "
            "WHERE table_schema = ? AND table_type <> 'TEMPORARY TABLE'"
        )
        self.is_iceberg = {name: flag == "YES" for stored, flag in found if (name := ours(stored))}
        self._columns = self._catalogs = None
        return set(self.is_iceberg)

    def is_shown(self) -> bool:
        """Tell whether the schema exists, without a warehouse."""
        schemas = self._connection.records(f"SHOW SCHEMAS LIKE {literal(self._schema)} IN DATABASE {self._database}")
        return any(row["name"] == self._schema for row in schemas)

    def own_table_sizes(self) -> dict[str, str]:
        """Give each one's age and rows by SHOW, which unlike the information schema wakes no warehouse."""
        if not self.is_shown():
            return {}
        found = self._connection.records(f"SHOW TABLES LIKE '_TAPGATE_%' IN SCHEMA {self.schema}")
        return {row["name"].lower(): f"{row['created_on']} {row['rows']}" for row in found}

    def columns(self, table: str) -> dict[str, LiveColumn]:
        """Give a table's columns. The information schema is slow, so one query serves all of a load's tables."""
        if self._columns is None:
            self._columns = {}
            query = f"SELECT table_name, column_name, {_FACTS} FROM {self._views}.COLUMNS WHERE table_schema = ?"
            for stored_table, stored_column, *facts in self._select(query):
                if (name := ours(stored_table)) and (column := ours(stored_column)):
                    self._columns.setdefault(name, {})[column] = LiveColumn(*facts)
        return self._columns.get(table, {})

    def columns_in_order(self, table: str) -> dict[str, LiveColumn]:
        """Give all of a table's columns by their stored names, those that Tapgate would not give too."""
        own = "table_schema = ? AND table_name = ?"
        query = f"SELECT column_name, {_FACTS} FROM {self._views}.COLUMNS WHERE {own} ORDER BY ordinal_position"
        return {name: LiveColumn(*facts) for name, *facts in self._connection.rows(query, [self._schema, upper(table)])}

    def forget_columns(self) -> None:
        self._columns = None

    def policies(self, table: str) -> list[Policy]:
        if table not in (self.is_iceberg or self.tables()):
            return []
        return policies_in(self._connection.rows(f"SELECT GET_DDL('TABLE', {literal(self.table(table))})")[0][0])

    def hidden_rows(self, table: str) -> int:
        """Count the rows that the table holds by its metadata, and that this role does not see."""
        unseen = f"row_count - (SELECT count(*) FROM {self.table(table)})"
        query = f"SELECT {unseen} FROM {self._views}.TABLES WHERE table_schema = ? AND table_name = ?"
        return max(0, self._connection.rows(query, [self._schema, upper(table)])[0][0] or 0)

    def iceberg_catalog(self, table: str) -> str | None:
        if self._catalogs is None:
            found = self._connection.records(f"SHOW ICEBERG TABLES IN SCHEMA {self.schema}")
            self._catalogs = {ours(row["name"]): row["catalog_name"] for row in found}
        return self._catalogs.get(table)

    def iceberg_parameters(self, table: str) -> dict[str, dict[str, Any]]:
        found = self._connection.records(f"SHOW PARAMETERS LIKE 'ICEBERG%' IN TABLE {self.table(table)}")
        return {row["key"]: row for row in found}

    def _select(self, sql: str) -> list[tuple[Any, ...]]:
        return self._connection.rows(sql, [self._schema])


# A table's policies and tags, from its DDL.
#
# POLICY_REFERENCES shows a policy only to a role with a right on it. GET_DDL shows it to any, as `#unknown_policy`.


def policies_in(ddl: str) -> list[Policy]:
    """Read them from the DDL, which has each column on a line of its own and the table's clauses after them."""
    found = []
    are_columns = True
    for line in _QUOTED_OR_TEXT.sub(r"\1", ddl).splitlines():  # without comments, which may say anything
        are_columns = are_columns and not line.startswith(")")
        start = _COLUMN.match(line) if are_columns else None
        column = None
        if start:
            stored = start[1].strip('"')
            column = ours(stored) or stored
        found += [Policy(f"the {kind.lower()}policy {name}", column) for kind, name in _POLICY.findall(line)]
        for tags in _TAGS.findall(line):  # a tag may carry a masking policy
            found += [Policy(f"the tag {tag.strip(' =')}", column) for tag in tags.split(",")]
    return found
