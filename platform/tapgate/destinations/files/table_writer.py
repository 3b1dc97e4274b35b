"""One table's part of a commit. Rows are appended; what changes stored rows writes the table anew."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.load import LOAD_ID, NO_ROWS, OUR_COLUMNS, SEQUENCE, VERSION, Load, TableLoad
from tapgate.core.stored import STREAM
from tapgate.core.table_ops import RowFilter
from tapgate.destinations.changes import TableChanges
from tapgate.destinations.duckdb.session import DuckDBSession
from tapgate.destinations.files import bad_records, current_rows
from tapgate.destinations.files.folder import Folder, TableFiles
from tapgate.destinations.scratch import Scratch, literal
from tapgate.destinations.sql.statements import OpStatements
from tapgate.schema import types as t
from tapgate.schema.evolve import walk


class FileTableWriter:
    def __init__(self, folder: Folder, scratch: Scratch, load: Load, part: TableLoad) -> None:
        self._folder = folder
        self._scratch = scratch
        self._load = load
        self._part = part
        self._name = part.table.name
        self._fields = (*part.layout.columns, *OUR_COLUMNS)
        self._claim_tables()
        self._entry = folder.manifest.tables[self._name]
        self._required = self._still_required() if folder.manifest.format == "avro" else set()
        self._swap_streams()
        stored = folder.rows(self._name, self._fields).batches() if part.rekeys else ()
        self.changes = TableChanges(part, load.run_sequence, stored)

    def _swap_streams(self) -> None:
        if self._entry.rows and self._part.swapped_streams:
            rows, streams = self._current(), ", ".join(map(literal, self._part.swapped_streams))
            self._scratch.execute(f"DELETE FROM {rows} WHERE {STREAM} IN ({streams})")
            self._rewrite(rows, self._entry.change_log)

    def write(self, kept: pa.Table) -> pa.Table:
        """Carry out the operations, and return what they change in the table's kept bad records."""
        part, entry, is_merged = self._part, self._entry, self._part.merge is not None
        if part.rekeys:
            self._folder.empty(self._name)
        if not entry.files:
            entry.change_log = is_merged
        elif self.changes.count and entry.change_log != is_merged:
            self._rewrite(self._current(), is_merged)
        self._append()

        session = DuckDBSession(self._scratch, "main")
        statements = OpStatements(session, self._load, part, self.changes, kept)
        if any(self._may_match(op.where) for op in part.row_ops) or self._has_stray_children():
            rows = self._current()
            for statement in statements.for_rows(rows):
                session.run(statement)
            self._rewrite(rows, entry.change_log)
            if part.activation:
                entry.least_version = part.activation.version  # the rows of earlier versions are retired already
        return bad_records.changed_by(statements, session, kept)

    def _may_match(self, where: RowFilter) -> bool:
        """Tell from the manifest whether a row may match, which spares most rewrites."""
        entry = self._entry
        if not entry.rows:
            return False
        if where.has_version:
            return entry.has_versions
        if entry.least_version is None:
            return True
        if where.outdated_by:
            return entry.least_version < where.outdated_by.version
        return where.has_version is None

    def _has_stray_children(self) -> bool:
        """Tell whether some child rows look current by their link but are not, or belong to no row of a new table."""
        part, entry = self._part, self._entry
        if not (part.layout.children and entry.change_log):
            return False
        return bool(self._load.revised and self.changes.count) or (part.is_swapped and entry.rows < part.rows.count)

    def _claim_tables(self) -> None:
        folder, part, source = self._folder, self._part, self._load.source
        tables, stream = folder.manifest.tables, part.table.stream
        names = [self._name, *(child.name for child in part.layout.children)]
        for name in names:
            is_there = folder.has(name)
            if is_there and (name not in tables or tables[name].source != source):
                raise DestinationError(
                    f"Someone else made {folder.path / name} during this run, so the load was not stored. "
                    "Give the stream another `table`, or the source another dataset."
                )
            entry = tables.setdefault(name, TableFiles())
            entry.source, entry.stream = source, stream
            if part.is_swapped or not part.before:
                folder.empty(name)
            elif entry.files and not is_there:
                if name == self._name:
                    raise DestinationError(
                        f"{folder.path / name} was removed during this run, so the load was not stored. "
                        "Run again to fill it anew."
                    )
                folder.empty(name)
        if not part.layout_before:
            return
        for child in part.layout_before.children:
            if child.name not in names:
                folder.empty(child.name)
                del tables[child.name]

    def _still_required(self) -> set[t.FieldPath]:
        part, entry = self._part, self._entry
        relaxed = set() if part.evolve.rebuild or not part.before else set(entry.relaxed)
        required = required_fields(part) - relaxed
        entry.relaxed = sorted(relaxed | holding_null(part, required))
        return required.difference(entry.relaxed)

    def _append(self) -> None:
        """Write the load's rows. A file without rows still shows a new table or column to the folder's readers."""
        part, before, changes = self._part, self._part.layout_before, self.changes
        if changes.count or not self._entry.files or not before or before.columns != part.layout.columns:
            is_whole = part.is_swapped or part.rekeys
            self._add(self._stamped(changes.inserts().batches() if is_whole else current_rows.as_entries(changes)))
        for child in part.layout.children:
            rows = part.child_rows.get(child.name, NO_ROWS)
            is_known = self._folder.manifest.tables[child.name].files and before and child in before.children
            if rows.count or not is_known:
                batches = self._stamped(rows.batches())
                self._folder.add_file(child.name, (*child.columns, *OUR_COLUMNS), batches)

    def _stamped(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (batch.append_column(LOAD_ID, pa.repeat(self._load.id, len(batch))) for batch in batches)

    def _add(self, batches: Iterable[pa.RecordBatch]) -> None:
        entry = self._entry

        def noted() -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                self._note_versions(batch[VERSION])
                if entry.change_log:
                    batch = current_rows.numbered(batch, entry.last_offset)
                    entry.last_offset += len(batch)
                yield batch

        fields = (*self._fields, *current_rows.LOG_COLUMNS) if entry.change_log else self._fields
        self._folder.add_file(self._name, fields, noted(), self._required)

    def _note_versions(self, versions: pa.Array) -> None:
        entry, least = self._entry, None if versions.null_count else pc.min(versions).as_py()
        if not entry.rows:
            entry.has_versions, entry.least_version = False, least
        entry.has_versions |= versions.null_count < len(versions)
        if entry.least_version is not None:
            entry.least_version = None if least is None else min(least, entry.least_version)

    def _current(self) -> str:
        return current_rows.current_rows(self._scratch, self._folder, self._part.table)

    def _rewrite(self, rows: str, as_log: bool) -> None:
        folder, scratch = self._folder, self._scratch
        folder.empty(self._name)
        self._entry.change_log = as_log
        self._add(current_rows.in_order(scratch, rows))
        for child in self._part.layout.children:
            if not folder.manifest.tables[child.name].files:
                continue
            children = current_rows.current_children(scratch, folder, child, rows)
            if self._load.revised:
                # A replayed record brings its children again, under the same number.
                links = pa.chunked_array((batch[child.link] for batch in self._part.rows.batches()), pa.int64())
                scratch.register("replayed", pa.table({SEQUENCE: links}))
                stale = f"{LOAD_ID} <> ? AND {SEQUENCE} IN (FROM replayed)"
                scratch.execute(f"DELETE FROM {children} WHERE {stale}", [self._load.id])
            folder.empty(child.name)
            batches = current_rows.in_order(scratch, children, child.positions)
            folder.add_file(child.name, (*child.columns, *OUR_COLUMNS), batches)
        scratch.execute(f"DROP TABLE {rows}")


# The fields that Avro files declare without null. Paths start with a column's name, and go on by source names.


def required_fields(part: TableLoad) -> set[t.FieldPath]:
    table = part.table
    sources = {*table.required, *((key,) for key in table.keys or () if table.keys_required)}
    found = {dotted: path for path, dotted, field in walk(table.row) if field.variant is None and path in sources}
    return {
        (place.column.name, *path[len(place.path) :])
        for dotted, path in found.items()
        for place in part.layout.places
        if dotted.split(".")[: len(place.path)] == list(place.path)
    }


def holding_null(part: TableLoad, paths: set[t.FieldPath]) -> set[t.FieldPath]:
    """Find the paths that a variant, a trim, a partial row or a broken rule has left null in the load."""
    found: set[t.FieldPath] = set()
    if not paths:
        return found
    for batch in part.rows.batches():
        for field in part.layout.columns:
            found.update(_nulls(batch[field.name], field.type, (field.name,), paths))
    return found


def _nulls(values: pa.Array, type_: t.Type, path: t.FieldPath, paths: set[t.FieldPath]) -> Iterator[t.FieldPath]:
    if path in paths and values.null_count:
        yield path
    while isinstance(type_, t.List):
        values, type_ = pc.list_flatten(values), type_.item
    if isinstance(type_, t.Struct):
        present = values.drop_null()
        for source, field in type_.base_fields().items():
            yield from _nulls(present.field(field.name), field.type, (*path, source), paths)
