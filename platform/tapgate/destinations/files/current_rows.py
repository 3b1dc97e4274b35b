"""A table's current rows."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.layout import ChildLayout, layout_of
from tapgate.core.load import OUR_COLUMNS, SEQUENCE
from tapgate.core.stored import Table
from tapgate.destinations.base import chosen_columns
from tapgate.destinations.files import change_log, own_tables
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.scratch import scratch_database
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

_PUBLIC = {table.name: table.fields for table in (own_tables.BAD_RECORDS, own_tables.LOADS)}
_SEQUENCE = t.Field(SEQUENCE, t.Integer(), SEQUENCE)


def read_table(folder: Folder, name: str, columns: Sequence[str] | None, after: int | None) -> pa.Table:
    if name in _PUBLIC:
        rows = folder.rows(name, chosen_columns(name, _PUBLIC[name], columns))
        return pa.Table.from_batches(rows.batches(), rows.schema)
    table, child = _definition(folder, name)
    fields = chosen_columns(name, (*(child or layout_of(table)).columns, *OUR_COLUMNS), columns)
    batches = _current(folder, table, child, list(dict.fromkeys((*fields, _SEQUENCE))))
    if after is not None:
        batches = (batch.filter(pc.greater(batch[SEQUENCE], after)) for batch in batches)
    schema = arrow_schema(fields)
    return pa.Table.from_batches((conform(batch, schema) for batch in batches), schema)


def count_rows(folder: Folder, name: str) -> int:
    table, child = _definition(folder, name)
    if folder.manifest.tables[table.name].change_log:
        return sum(map(len, _current(folder, table, child, [_SEQUENCE])))
    return folder.manifest.tables[name].rows


def _current(
    folder: Folder, table: Table, child: ChildLayout | None, fields: Sequence[t.Field]
) -> Iterator[pa.RecordBatch]:
    if not folder.manifest.tables[table.name].change_log:
        yield from folder.rows((child or table).name, fields).batches()
        return
    with scratch_database() as scratch:
        if child is None:
            yield from change_log.in_order(scratch, change_log.current_rows(scratch, folder, table, fields))
            return
        link = t.Field(child.link, t.Integer(), child.link)
        parents = change_log.current_rows(scratch, folder, table, (link, *OUR_COLUMNS))
        children = change_log.current_children(scratch, folder, child, parents)
        yield from change_log.in_order(scratch, children, child.positions)


def _definition(folder: Folder, name: str) -> tuple[Table, ChildLayout | None]:
    entry = folder.manifest.tables.get(name)
    if entry and entry.source is not None and entry.stream is not None:
        table = folder.manifest.sources[entry.source].definitions[entry.stream]
        child = next((child for child in layout_of(table).children if child.name == name), None)
        if child or table.name == name:
            return table, child
    raise DestinationError(f"Tapgate has loaded no table {name} here. Sync its stream first.")
