"""What a stream's tables hold of its files, for a source that must know this before it replaces a file's rows."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import ConfigError
from tapgate.core.events import ChangeBatch, Event, StreamSchema
from tapgate.core.layout import layout_of
from tapgate.core.load import DELETED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, Rows, staged_schema
from tapgate.core.report import Observer
from tapgate.core.scopes import Values
from tapgate.core.settings import Contract
from tapgate.core.stored import STREAM, SourceFacts, StoredSource, Table, tables_of
from tapgate.destinations.scratch import Scratch, digest, in_scratch, quote
from tapgate.pipeline.bookmarks import parse_state
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.planner import parent_rows
from tapgate.pipeline.scopes import as_transformed
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry, starts_anew
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform
from tapgate.singer.messages import SOURCE_FILE, bookmarks_of
from tapgate.sources.base import FileRows
from tapgate.sources.files.config import SOURCE_LINE


def facts_under(state: str | None, stored: StoredSource) -> SourceFacts:
    """Give the facts for a commit of that state. They keep the marks of files that it forgets."""
    remembered, kept = stored.facts.files_before_reset | _marks_in(stored.state), _marks_in(state)
    forgotten = {stream: marks for stream, marks in remembered.items() if stream not in kept}
    return msgspec.structs.replace(stored.facts, files_before_reset=forgotten)


def _marks_in(state: str | None) -> dict[str, dict[str, Any]]:
    found = {}
    for stream, bookmark in (bookmarks_of(parse_state(state)) or {}).items():
        with suppress(TypeError, KeyError, AttributeError):  # it is some tap's
            if bookmark["files"] and all("sha256" in mark for mark in bookmark["files"].values()):
                found[stream] = bookmark["files"]
    return found


class StoredFileRows:
    """The `StoredFiles` of one stream. It reads nothing until it is asked."""

    def __init__(self, plan: RunPlan, stored: StoredSource, stream: str) -> None:
        self.next_sequence = stored.next_sequence
        self.before_reset = stored.facts.files_before_reset.get(stream, {})
        self._plan = plan
        self._stored = stored
        self._stream = stream

    @cached_property
    def _tables(self) -> list[Table]:
        if starts_anew(self._stored, self._plan.settings, self._stream, self._plan.destination.naming):
            return []
        return tables_of(self._stored, self._stream)

    @property
    def has_table(self) -> bool:
        return bool(self._tables)

    @property
    def has_rows(self) -> bool:
        return any(table.loaded for table in self._tables)

    @property
    def is_readable(self) -> bool:
        return self._plan.destination.capabilities.holds_rows

    @property
    def names_files(self) -> bool:
        has_columns = all(self._column(table, SOURCE_FILE) for table in self._tables if table.loaded)
        return self.is_readable and has_columns and self._field(SOURCE_FILE) is not None

    def files(self) -> set[str]:
        found: set[str | None] = set()
        for table in self._tables:
            if table.loaded and (column := self._column(table, SOURCE_FILE)):
                for batch in self._live_rows(table, [column], 0).batches():
                    found.update(batch[column.name].unique().cast(pa.string()).to_pylist())
        return set(filter(None, found))

    def files_with_bad_keys(self) -> set[str]:
        found = set()
        which = BadRecordFilter(streams=[self._stream], actions=["discarded"], statuses=["kept"])
        for batch in self._plan.destination.bad_records(self._plan.source, which):
            for text in batch.filter(batch["key"].is_valid())["record"].to_pylist():
                with suppress(ValueError, TypeError, KeyError, RecursionError):
                    found.add(str(json.loads(text)[self._field(SOURCE_FILE)]))
        return found

    def compare(
        self, events: Iterable[Event | None], files: Collection[str] | None, since: int, by_values: bool
    ) -> tuple[pa.Table, dict[str | None, FileRows]]:
        sent = [pa.schema({"arrival": pa.int64(), "digest": pa.uint64()}).empty_table()]
        stored: dict[str | None, FileRows] = {}
        with closing(Staging()) as staging:
            for loader in self._rehearse(events, staging).loaders:
                table, layout = loader.shape.table, layout_of(loader.shape.table)
                columns = [column for column in layout.columns if column.name in table.key_columns]
                if loader.stored and loader.stored.loaded and (files is None or files):
                    if by_values:
                        columns = self._value_columns(table, loader.stored)
                    rows = self._rows_of(files, loader.stored, columns, since)
                    if by_values:  # a column that the files have gained is no difference
                        filled = _filled_columns(rows)
                        columns = [column for column in columns if column.name in filled]
                    found = self._by_file(loader.stored, rows, columns, finds_versions=bool(files) and not since)
                    for file, (digests, has_versions) in found.items():
                        other = stored.get(file, FileRows())
                        stored[file] = FileRows(np.append(other.digests, digests), has_versions or other.has_versions)
                if loader.open.rows:
                    rows = staging.rows(loader.open.rows, staged_schema(table.row))
                    rows = _respelt(parent_rows(rows, layout) if table.unnesting else rows, columns)
                    arrival = f"{SEQUENCE} - {self.next_sequence:d}"
                    sent.append(_query(rows, f"SELECT {arrival} AS arrival, {_digest(columns)} AS digest FROM rows"))
        return pa.concat_tables(sent), stored

    def _rehearse(self, events: Iterable[Event | None], staging: Staging) -> StreamLoader:
        """Transform, route and type the records as the run will, under a contract that refuses as little as it can."""
        plan, id = self._plan, self._stream
        lenient = plan.settings.changed(lambda own: replace(own, contract=Contract()))
        own = plan.selected_streams.plans[id]
        own = replace(own, settings=replace(own.settings, contract=Contract()))
        plan = replace(
            plan,
            settings=replace(lenient, agreed=None),
            selected_streams=replace(plan.selected_streams, plans={id: own}),
            observer=Observer(),
        )
        stream = StreamRegistry(plan, self._stored, staging).streams[id]
        for event in events:
            if isinstance(event, StreamSchema):
                stream.add_schema(event, self.next_sequence)
            elif isinstance(event, ChangeBatch):
                stream.add_batch(event)
        return stream

    def _field(self, name: str) -> str | None:
        """Give the name that a field is stored under, or None where a transform changes its values."""
        try:
            return as_transformed(Values(name, ()), self._plan.selected_streams.plans[self._stream]).field
        except ConfigError:
            return None

    def _column(self, table: Table, name: str) -> t.Field | None:
        field = self._field(name)
        return table.row.base_fields().get(field) if field else None

    def _value_columns(self, table: Table, before: Table) -> list[t.Field]:
        """List the stored columns, but for a row's place, with the types that they have in `table`."""
        names = {place.column.name for place in layout_of(before).places}
        names -= {column.name for name in (SOURCE_FILE, SOURCE_LINE) if (column := self._column(before, name))}
        return [column for column in layout_of(table).columns if column.name in names]

    def _rows_of(self, files: Collection[str] | None, table: Table, columns: Sequence[t.Field], since: int) -> Rows:
        file, line = self._column(table, SOURCE_FILE), self._column(table, SOURCE_LINE)
        rows = self._live_rows(table, [*columns, *filter(None, (file, line))], since)
        if files is None or file is None:
            return rows
        wanted = pa.array([*files, None], pa.string())

        def batches() -> Iterator[pa.RecordBatch]:
            return (batch.filter(pc.is_in(batch[file.name].cast(pa.string()), wanted)) for batch in rows.batches())

        return replace(rows, batches=batches)

    def _live_rows(self, table: Table, columns: Sequence[t.Field], since: int) -> Rows:
        ours = [column for column in OUR_COLUMNS if column.name in (DELETED_AT, SEQUENCE, LOAD_ID)]
        schema = arrow_schema(list({column.name: column for column in (*columns, *ours)}.values()))
        known = {column.name for column in (*layout_of(table).columns, *ours)}
        names = [name for name in schema.names if name in known]
        is_live = pc.field(DELETED_AT).is_null()
        if self._stream in self._stored.facts.routed_to:
            names.append(STREAM)
            is_live &= pc.field(STREAM) == self._stream
        rows = self._plan.destination.scan(table.name, names, since - 1 if since else None, current=True)

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in rows.batches():
                for live in pa.table(batch).filter(is_live).to_batches():
                    yield conform(live, schema)

        return Rows(schema, rows.count, batches)

    def _by_file(
        self, table: Table, rows: Rows, columns: Sequence[t.Field], finds_versions: bool
    ) -> dict[str | None, FileRows]:
        file_column, line_column = self._column(table, SOURCE_FILE), self._column(table, SOURCE_LINE)
        file = f"CAST({quote(file_column.name) if file_column else 'NULL'} AS VARCHAR)"
        restarts = "false"
        if finds_versions:
            # Within one version of a file, each load goes on at a later line than the load before it.
            line, of_file = quote(line_column.name) if line_column else "0", f"PARTITION BY {file}"
            before = f"OVER ({of_file} ORDER BY {SEQUENCE})"
            goes_back = f"{line} < lag({line}) {before} OR {line} = min({line}) OVER ({of_file})"
            restarts = f"{LOAD_ID} <> lag({LOAD_ID}) {before} AND ({goes_back})"
        each = f"SELECT {file} AS file, {_digest(columns)} AS digest, {restarts} AS restarts FROM rows"
        found = _query(
            _respelt(rows, columns), f"SELECT file, list(digest), bool_or(restarts) FROM ({each}) GROUP BY 1"
        )
        return {
            name.as_py(): FileRows(digests.values.to_numpy(), bool(has_versions.as_py()))
            for name, digests, has_versions in zip(*found.columns, strict=True)
        }


def _query(rows: Rows, query: str) -> pa.Table:
    def run(scratch: Scratch) -> pa.Table:
        scratch.register("rows", rows)
        return scratch.sql(query).to_arrow_table()

    return in_scratch(run)


def _digest(columns: Sequence[t.Field]) -> str:
    return digest(column.name for column in columns)


def _filled_columns(rows: Rows) -> set[str]:
    return {name for batch in rows.batches() for name in batch.schema.names if batch[name].null_count < len(batch)}


def _respelt(rows: Rows, columns: Sequence[t.Field]) -> Rows:
    """Give nested values one spelling, as a warehouse may respell JSON or store a null list as an empty one."""
    nested = [column for column in columns if isinstance(column.type, t.Json | t.Struct | t.List)]

    def respell(batch: pa.RecordBatch) -> pa.RecordBatch:
        for column in nested:
            texts = [
                json.dumps(_plain(cell, column.type), sort_keys=True, default=str)
                for cell in batch[column.name].to_pylist()
            ]
            batch = batch.set_column(batch.schema.names.index(column.name), column.name, pa.array(texts, pa.string()))
        return batch

    schema = respell(pa.RecordBatch.from_pylist([], rows.schema)).schema
    return Rows(schema, rows.count, lambda: map(respell, rows.batches()))


def _plain(cell: Any, type_: t.Type) -> Any:
    if isinstance(type_, t.List):
        return [_plain(item, type_.item) for item in cell or ()]
    if cell is not None and isinstance(type_, t.Struct):
        return [_plain(cell[field.name], field.type) for field in type_.fields]
    if cell is not None and isinstance(type_, t.Json):
        with suppress(ValueError, ArithmeticError, RecursionError):
            return json.loads(cell, parse_int=_by_value, parse_float=_by_value)
    return cell


def _by_value(number: str) -> Decimal:
    return Decimal(number).normalize()
