"""A database's tables as a Singer catalog."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tapgate.core.errors import ConfigError, SourceError
from tapgate.schema.values import dump_json
from tapgate.singer.catalog import Catalog, CatalogStream
from tapgate.sources.database.base import SourceColumn, SourceTable, TableName


def catalog_of(tables: Sequence[SourceTable], database: str | None, taken: Iterable[str] = ()) -> Catalog:
    if not tables:
        raise SourceError("The database has no table that this user may read. Check the URL, and grant SELECT.")
    uses = Counter("-".join(table.name) for table in tables) + Counter(iter(taken))
    entries = []
    for table in sorted(tables, key=lambda table: table.name):
        id = "-".join(table.name)
        # Neither keeps the plain name, or a new table could take over the stream of an older one.
        if uses[id] > 1:
            id += f"-{hashlib.sha256(dump_json(list(table.name)).encode()).hexdigest()[:6]}"
        entries.append(_entry(id, table, database))
    return Catalog.parse(dump_json({"streams": entries}), "The database's catalog")


def json_schema(columns: Iterable[SourceColumn]) -> dict[str, Any]:
    return {"type": "object", "properties": {column.name: column.schema for column in columns}}


def table_of(stream: CatalogStream) -> TableName:
    schema = stream.metadata().schema_name
    if not schema or not stream.table_name:
        raise ConfigError(f"Stream `{stream.id}`: the catalog needs its `table_name` and `schema-name`. Add them.")
    return TableName(schema, stream.table_name)


def _entry(id: str, table: SourceTable, database: str | None) -> dict[str, Any]:
    keys = () if table.has_children else table.keys  # each run checks whether they hold across the children
    own = {
        "inclusion": "available",
        "database-name": database or table.name.schema,
        "schema-name": table.name.schema,
        "is-view": table.is_view,
        "table-key-properties": list(keys),
        "replication-method": "FULL_TABLE",
    }
    own |= {} if table.row_count is None else {"row-count": table.row_count}
    metadata = [{"breadcrumb": [], "metadata": own}]
    for column in table.columns:
        about = {"inclusion": "automatic" if column.name in keys else "available"}
        about["sql-datatype"] = column.sql_type
        metadata.append({"breadcrumb": ["properties", column.name], "metadata": about})
    return {
        "tap_stream_id": id,
        "stream": id,
        "table_name": table.name.name,
        "schema": json_schema(table.columns),
        "metadata": metadata,
    }
