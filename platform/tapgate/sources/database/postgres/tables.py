"""What the system catalogs say of tables."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

from tapgate.sources.database.base import SourceColumn, SourceTable, TableName
from tapgate.sources.database.postgres.connection import PgConnection
from tapgate.sources.database.postgres.types import PgType, conversion

_TABLES = """
    SELECT c.oid, n.nspname, c.relname, c.relkind, c.reltuples::bigint,
        ARRAY(SELECT a.attname::text FROM pg_constraint k, unnest(k.conkey) WITH ORDINALITY u(number, place),
                  pg_attribute a
              WHERE k.conrelid = c.oid AND k.contype = 'p' AND a.attrelid = c.oid AND a.attnum = u.number
              ORDER BY u.place),
        CASE c.relkind WHEN 'p' THEN
            (SELECT left(encode(sha256(string_agg(concat(p.oid, ':', p.relfilenode), ',' ORDER BY p.oid)::bytea),
                                'hex'), 12)
             FROM pg_partition_tree(c.oid) t JOIN pg_class p ON p.oid = t.relid) END,
        c.relkind <> 'p' AND EXISTS (SELECT FROM pg_inherits JOIN pg_class child ON child.oid = inhrelid
                                     WHERE inhparent = c.oid AND child.relpersistence <> 't'),
        ARRAY(SELECT DISTINCT attname::text
              FROM (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p') tree
                  JOIN pg_attribute ON attrelid = tree.oid
              WHERE attgenerated <> '' AND NOT attisdropped)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND has_schema_privilege(n.oid, 'USAGE') AND
"""
# TimescaleDB's chunks, like partitions, come and go, and are read with their parent.
_OF_USERS = """
    n.nspname !~ '^(pg_|_timescaledb_|information_schema$)' AND c.relname !~ '^_tapgate_' AND NOT c.relispartition
    AND c.relispopulated
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
"""
_NAMED = "(n.nspname::text, c.relname::text) IN (SELECT * FROM unnest($1::text[], $2::text[]))"
_COLUMNS = """
    SELECT attrelid, attname, attnum, format_type(atttypid, atttypmod), atttypid, atttypmod,
        atthasmissing OR atthasdef OR attnotnull OR attidentity <> '' OR typdefault IS NOT NULL
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = ANY($1::oid[]) AND attnum > 0 AND NOT attisdropped
        AND has_column_privilege(attrelid, attnum, 'SELECT')
    ORDER BY attrelid, attnum
"""
_LINEAGE = """
    WITH RECURSIVE link AS (
        SELECT inhparent AS parent, inhrelid AS child FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
        WHERE NOT c.relispartition
    ), line AS (
        TABLE link UNION SELECT line.parent, link.child FROM line JOIN link ON link.parent = line.child
    )
    SELECT own, n.nspname, c.relname
    FROM (TABLE line UNION ALL SELECT child, parent FROM line) pair (own, other)
        JOIN pg_class c ON c.oid = other JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE own = ANY($1::oid[])
"""
_TYPES = """
    SELECT oid, CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname END, typbasetype, typtypmod,
        CASE WHEN typinput = 'array_in'::regproc THEN typelem ELSE 0 END, typdelim
    FROM pg_type WHERE oid = ANY($1::oid[])
"""


@dataclass(frozen=True, kw_only=True)
class PgTable(SourceTable):
    oid: int
    is_partitioned: bool
    generated: frozenset[str]  # columns, which the log may leave out


def as_pg_table(table: SourceTable) -> PgTable:
    assert isinstance(table, PgTable)
    return table


def read_tables(connection: PgConnection, names: Collection[TableName] | None) -> list[PgTable]:
    if names is None:
        rows = connection.rows(_TABLES + _OF_USERS)
    else:
        rows = connection.rows(_TABLES + _NAMED, [name.schema for name in names], [name.name for name in names])
    found = {row[0]: row[1:] for row in rows}
    attributes = connection.rows(_COLUMNS, list(found))
    types, money_scale = _types(connection, {row[4] for row in attributes}), connection.money_scale
    relatives = defaultdict(set)
    for oid, schema, name in connection.rows(_LINEAGE, list(found)):
        relatives[oid].add(TableName(schema, name))
    tables = []
    for oid, of_table in groupby(attributes, lambda row: row[0]):
        schema, name, kind, count, keys, partitions, has_children, generated = found[oid]
        columns = []
        for _, column, number, sql_type, type_, modifier, is_filled in of_table:
            how = conversion(type_, modifier, types, money_scale)
            columns.append(SourceColumn(column, sql_type, how.schema, how.to_arrow, is_filled, f"#{number}"))
        table = PgTable(
            name=TableName(schema, name),
            columns=tuple(columns),
            keys=tuple(keys) if set(keys) <= {column.name for column in columns} else (),
            is_view=kind in "vm",
            row_count=count if count >= 0 and not has_children else None,
            stamp=partitions or "",
            has_children=has_children,
            relatives=frozenset(relatives[oid]),
            oid=oid,
            is_partitioned=kind == "p",
            generated=frozenset(generated),
        )
        tables.append(table)
    return tables


def _types(connection: PgConnection, oids: set[int]) -> dict[int, PgType]:
    types: dict[int, PgType] = {}
    while oids:
        found = {oid: PgType(*about) for oid, *about in connection.rows(_TYPES, list(oids))}
        types |= found
        oids = {oid for type_ in found.values() for oid in (type_.base, type_.element) if oid} - types.keys()
    return types
