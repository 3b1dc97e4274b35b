"""A table's current rows, and the log of changes that they come from in a merged stream."""

from collections.abc import Iterator, Sequence
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.layout import ChildLayout, layout_of
from tapgate.core.load import DELETED_AT, OUR_COLUMNS, SEQUENCE, Rows
from tapgate.core.stored import Table
from tapgate.destinations.base import chosen_columns
from tapgate.destinations.changes import CHANGE, REMOVE, TableChanges
from tapgate.destinations.files import own_tables
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.scratch import Scratch, listed, quote, scratch_database
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform

_PUBLIC = {table.name: table.fields for table in (own_tables.BAD_RECORDS, own_tables.LOADS)}
_SEQUENCE = t.Field(SEQUENCE, t.Integer(), SEQUENCE)


UNSET = "_tapgate_unset"  # of a patch, the columns that keep their values
OFFSET = "_tapgate_offset"  # orders the log; sequence numbers cannot, as a replayed record keeps its own
LOG_COLUMNS = (
    t.Field(CHANGE, t.Text(), CHANGE),  # upsert, patch or delete
    t.Field(UNSET, t.List(t.Text()), UNSET),
    t.Field(OFFSET, t.Integer(), OFFSET),
)
_ROWS_A_BATCH = 16_384


# A table's current rows.


def scan(folder: Folder, name: str, columns: Sequence[str] | None, after: int | None) -> Rows:
    if name in _PUBLIC:
        rows = folder.rows(name, chosen_columns(name, _PUBLIC[name], columns))
        return Rows.spooled(rows.batches(), rows.schema)
    table, child = _definition(folder, name)
    fields = chosen_columns(name, (*(child or layout_of(table)).columns, *OUR_COLUMNS), columns)
    batches = _current(folder, table, child, list(dict.fromkeys((*fields, _SEQUENCE))))
    if after is not None:
        batches = (batch.filter(pc.greater(batch[SEQUENCE], after)) for batch in batches)
    schema = arrow_schema(fields)
    return Rows.spooled((conform(batch, schema) for batch in batches), schema)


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
            yield from in_order(scratch, current_rows(scratch, folder, table, fields))
            return
        link = t.Field(child.link, t.Integer(), child.link)
        parents = current_rows(scratch, folder, table, (link, *OUR_COLUMNS))
        children = current_children(scratch, folder, child, parents)
        yield from in_order(scratch, children, child.positions)


def _definition(folder: Folder, name: str) -> tuple[Table, ChildLayout | None]:
    entry = folder.manifest.tables.get(name)
    if entry and entry.source is not None and entry.stream is not None:
        table = folder.manifest.sources[entry.source].definitions[entry.stream]
        child = next((child for child in layout_of(table).children if child.name == name), None)
        if child or table.name == name:
            return table, child
    raise DestinationError(f"Tapgate has loaded no table {name} here. Sync its stream first.")


# A merged stream's rows as a log of changes, and the current rows that the log stands for.


def as_entries(changes: TableChanges) -> Iterator[pa.RecordBatch]:
    for batch in changes.rows().batches():
        if changes.is_plain:
            yield batch
            continue
        marks = batch[CHANGE].fill_null("").dictionary_encode()
        distinct = marks.dictionary.to_pylist()
        kinds = pa.array([{"": "upsert", REMOVE: "delete"}.get(mark, "patch") for mark in distinct])
        unset = pa.array([changes.unset(mark) or None for mark in distinct], pa.list_(pa.string()))
        batch = batch.drop_columns(CHANGE).append_column(CHANGE, kinds.take(marks.indices))
        yield batch.append_column(UNSET, unset.take(marks.indices))


def numbered(batch: pa.RecordBatch, after: int) -> pa.RecordBatch:
    if CHANGE not in batch.schema.names:
        batch = batch.append_column(CHANGE, pa.repeat("upsert", len(batch)))
    return batch.append_column(OFFSET, pa.arange(after + 1, after + 1 + len(batch)))


def current_rows(scratch: Scratch, folder: Folder, table: Table, fields: Sequence[t.Field] | None = None) -> str:
    """Make a scratch table of the current rows, with those columns at least, and give its name."""
    every = (*layout_of(table).columns, *OUR_COLUMNS)
    wanted = {SEQUENCE, *table.key_columns, *(field.name for field in fields or every)}
    fields = [field for field in every if field.name in wanted]
    is_log = folder.manifest.tables[table.name].change_log
    stored = _copied(scratch, folder, table.name, (*fields, *LOG_COLUMNS) if is_log else fields)
    if not is_log:
        return stored
    names, keys = [field.name for field in fields], listed(table.key_columns)
    # A row from before the table had keys may lack one, and stands for itself.
    keyless = f"CASE WHEN {' OR '.join(f'{quote(key)} IS NULL' for key in table.key_columns)} THEN {OFFSET} END"
    latest = (
        f"arg_max_null({quote(name)}, if(list_contains({UNSET}, ${place}), -1, {OFFSET}))"
        for place, name in enumerate(names, 1)
    )
    scratch.execute(
        f"CREATE TABLE {stored}_now AS WITH _tapgate_last AS (SELECT {keys}, max({OFFSET}) AS {OFFSET}, "
        f"arg_max({CHANGE}, {OFFSET}) AS {CHANGE} FROM {stored} GROUP BY {keys}, {keyless}) "
        f"SELECT {listed(names)} FROM {stored} SEMI JOIN (FROM _tapgate_last WHERE {CHANGE} = 'upsert') "
        f"USING ({OFFSET}) UNION ALL SELECT {', '.join(latest)} FROM {stored} "
        f"SEMI JOIN (FROM _tapgate_last WHERE {CHANGE} = 'patch') USING ({keys}) GROUP BY {keys}",
        names,
    )
    scratch.execute(f"DROP TABLE {stored}")
    return f"{stored}_now"


def current_children(scratch: Scratch, folder: Folder, child: ChildLayout, parents: str) -> str:
    """Make a scratch table of the child rows whose number is in a current parent's link, and give its name."""
    stored = _copied(scratch, folder, child.name, (*child.columns, *OUR_COLUMNS))
    scratch.execute(
        f"CREATE OR REPLACE TABLE {stored} AS SELECT {stored}.* REPLACE ({parents}.{DELETED_AT} AS {DELETED_AT}) "
        f"FROM {stored} JOIN {parents} ON {parents}.{child.link} = {stored}.{SEQUENCE}"
    )
    return stored


def in_order(scratch: Scratch, name: str, positions: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
    yield from scratch.sql(f"FROM {name} ORDER BY {listed([SEQUENCE, *positions])}").to_arrow_reader(_ROWS_A_BATCH)


def _copied(scratch: Scratch, folder: Folder, table: str, fields: Sequence[t.Field]) -> str:
    name = f"_tapgate_{uuid4().hex}"
    scratch.register(f"{name}_files", folder.rows(table, fields))
    scratch.execute(f"CREATE TABLE {name} AS FROM {name}_files")
    return name
