"""Reading a folder's tables back."""

from collections.abc import Sequence

import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.layout import VALID_TO, ChildLayout, layout_of
from tapgate.core.load import DELETED_AT, OUR_COLUMNS, SEQUENCE, SEQUENCE_FIELD, Rows
from tapgate.core.stored import STREAM, Table
from tapgate.destinations.base import HOME, Located, chosen_columns
from tapgate.destinations.files import old_logs, own_tables
from tapgate.destinations.files.data_files import DataFiles
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.scratch import listed, literal, query, quote
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

_PUBLIC = {table.name: table.fields for table in (own_tables.BAD_RECORDS, own_tables.LOADS)}


def scan(folder: Folder, name: str, columns: Sequence[str] | None, after: int | None, current: bool = False) -> Rows:
    if name in _PUBLIC:
        rows = folder.rows(name, chosen_columns(name, _PUBLIC[name], columns))
        return Rows.spooled(rows.batches(), rows.schema)
    table, child = _definition(folder, name)
    fields = chosen_columns(name, (*(child or layout_of(table)).columns, *OUR_COLUMNS), columns)
    validity = layout_of(table).validity if current and not child else ()
    batches = _rows(folder, table, child, list(dict.fromkeys((*fields, *validity, SEQUENCE_FIELD)))).batches()
    if validity:
        batches = (batch.filter(batch[VALID_TO].is_null()) for batch in batches)
    if after is not None:
        batches = (batch.filter(pc.greater(batch[SEQUENCE], after)) for batch in batches)
    schema = arrow_schema(fields)
    return Rows.spooled((conform(batch, schema) for batch in batches), schema)


def count_rows(folder: Folder, name: str) -> int:
    return _rows(folder, *_definition(folder, name), [SEQUENCE_FIELD]).count


def count_live_rows(folder: Folder, name: str) -> int:
    return sum(batch[DELETED_AT].null_count for batch in scan(folder, name, [DELETED_AT], None, current=True).batches())


def count_earlier_rows(folder: Folder, table: Table) -> int:
    """Of a change log, count each entry but the last of its key."""
    names = table.key_columns
    stored = folder.rows(table.name, [column for column in layout_of(table).columns if column.name in names])
    has_key = " AND ".join(f"{quote(name)} IS NOT NULL" for name in names)
    repeats = f"SELECT count(*) - 1 AS earlier FROM stored WHERE {has_key} GROUP BY {listed(names)}"
    found = query(
        f"SELECT coalesce(sum(earlier), 0) FROM ({repeats})", stored=Rows.spooled(stored.batches(), stored.schema)
    )
    return int(found.to_table()[0][0].as_py())


def locate(folder: Folder, stream: str, number: int, name: str, keys: Sequence[t.Field], wanted: Rows) -> list[Located]:
    table, _ = _definition(folder, name)
    files, names = DataFiles.of(folder, table), [key.name for key in keys]
    columns = [*names, STREAM, SEQUENCE, DELETED_AT]
    if folder.manifest.tables[name].change_log:
        stored = scan(folder, name, columns, None)
    else:
        stored = files.index(files.that_may_hold(wanted), columns)
    found = query(
        f"SELECT w.{SEQUENCE} AS wanted, s.{SEQUENCE}, s.{DELETED_AT} IS NULL AS is_live "
        f"FROM stored AS s JOIN wanted AS w USING ({listed(names)}) "
        f"WHERE s.{STREAM} = {literal(stream)} AND w.{HOME} <> {number:d}",
        stored=stored,
        wanted=wanted,
    )
    return [Located(number, *row.values()) for batch in found.batches() for row in batch.to_pylist()]


def _rows(folder: Folder, table: Table, child: ChildLayout | None, fields: Sequence[t.Field]) -> Rows:
    if folder.manifest.tables[table.name].change_log:
        return old_logs.current_rows(folder, table, child, fields)
    return folder.rows((child or table).name, fields)


def _definition(folder: Folder, name: str) -> tuple[Table, ChildLayout | None]:
    entry = folder.manifest.tables.get(name)
    if entry and entry.source is not None and entry.stream is not None:
        table = folder.manifest.sources[entry.source].definitions[entry.stream]
        child = next((child for child in layout_of(table).children if child.name == name), None)
        if child or table.name == name:
            return table, child
    raise DestinationError(f"Tapgate has loaded no table {name} here. Sync its stream first.")
