"""A merged stream's rows as a log of changes, and the current rows that the log stands for."""

from collections.abc import Iterator, Sequence
from uuid import uuid4

import pyarrow as pa

from tapgate.core.layout import ChildLayout, layout_of
from tapgate.core.load import DELETED_AT, OUR_COLUMNS, SEQUENCE
from tapgate.core.stored import Table
from tapgate.destinations.changes import CHANGE, REMOVE, TableChanges
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.scratch import Scratch, listed, quote
from tapgate.schema import types as t

UNSET = "_tapgate_unset"  # of a patch, the columns that keep their values
OFFSET = "_tapgate_offset"  # orders the log; sequence numbers cannot, as a replayed record keeps its own
LOG_COLUMNS = (
    t.Field(CHANGE, t.Text(), CHANGE),  # upsert, patch or delete
    t.Field(UNSET, t.List(t.Text()), UNSET),
    t.Field(OFFSET, t.Integer(), OFFSET),
)
_ROWS_A_BATCH = 16_384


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
