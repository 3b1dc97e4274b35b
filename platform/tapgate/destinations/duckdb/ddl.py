"""The statements that take a table from its stored shape to its new one."""

from collections.abc import Collection, Iterator

from tapgate.destinations.duckdb.sql import definition, quote, sql_type
from tapgate.model.load import OUR_COLUMNS, TableLoad
from tapgate.model.stored import Table


def _not_null(table: Table) -> set[str]:
    return set(table.key_columns) if table.keys_required else set()


def statements(name: str, load: TableLoad, live_columns: Collection[str]) -> Iterator[str]:
    table, before = load.table, load.before
    fields = (*table.row.fields, *OUR_COLUMNS)
    if before is None or load.swap == "table":
        if before:
            yield f"DROP TABLE {name}"
        columns = (definition(field) + (" NOT NULL" if field.name in _not_null(table) else "") for field in fields)
        yield f"CREATE TABLE {name} ({', '.join(columns)})"
        return
    stored = {field.name: field.type for field in (*before.row.fields, *OUR_COLUMNS)}
    for field in fields:
        if field.name not in stored or field.name not in live_columns:
            yield f"ALTER TABLE {name} ADD COLUMN {definition(field)}"
        elif field.type != stored[field.name] and sql_type(field.type) != sql_type(stored[field.name]):
            yield f"ALTER TABLE {name} ALTER COLUMN {quote(field.name)} TYPE {sql_type(field.type)}"
    for column in sorted(_not_null(before) - _not_null(table)):
        yield f"ALTER TABLE {name} ALTER COLUMN {quote(column)} DROP NOT NULL"
