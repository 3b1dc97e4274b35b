"""One table's part of a commit. Rows are appended; what changes stored rows writes the table anew."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.errors import DestinationError
from tapgate.core.load import DELETED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, VERSION, Load, TableLoad
from tapgate.core.routed import STREAM
from tapgate.core.stored import Activation
from tapgate.destinations.changes import Changes
from tapgate.destinations.files import change_log
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.files.manifest import TableFiles
from tapgate.destinations.files.required import holding_null, required_fields
from tapgate.destinations.scratch import Scratch, listed, literal
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema


class TableWriter:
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
        self._swap_shares()
        earlier = None
        if part.keyed_from and self._entry.rows:
            earlier = pa.Table.from_batches(folder.rows(self._name, self._fields).batches(), arrow_schema(self._fields))
        self.changes = Changes(scratch, part, load.run_sequence, earlier)

    def _swap_shares(self) -> None:
        if self._entry.rows and (swapped := [literal(share.stream) for share in self._part.routed if share.swap]):
            rows = self._current()
            self._scratch.execute(f"DELETE FROM {rows} WHERE {STREAM} IN ({', '.join(swapped)})")
            self._rewrite(rows, self._entry.change_log)

    def write(self, kept: pa.Table) -> None:
        """`kept` are the stream's kept bad records."""
        part, entry, changes = self._part, self._entry, self.changes
        if part.keyed_from:
            self._folder.empty(self._name)
        if not entry.files:
            entry.change_log = part.merge
        elif changes.count and entry.change_log != part.merge:
            self._rewrite(self._current(), part.merge)
        self._append()

        least = entry.least_version
        activation = part.activation
        if not entry.rows or (activation and least is not None and least >= activation.version):
            activation = None
        forgotten = [f"{STREAM} = {literal(share.stream)}" for share in part.routed if share.forget_versions]
        forgets = entry.has_versions and " OR ".join(["TRUE"] if part.forget_versions else forgotten)
        # Child rows that no link tells from the current ones, or that a replaced table should not show.
        has_strays = entry.change_log and (
            (self._load.revised and changes.count) or (part.swap and entry.rows < part.rows.count)
        )
        of_streams = {share.stream: share.activation for share in part.routed if share.activation and entry.rows}
        if activation or of_streams or forgets or (part.layout.children and has_strays):
            rows = self._current()
            if forgets:
                self._scratch.execute(f"UPDATE {rows} SET {VERSION} = NULL WHERE {forgets}")
            if activation:
                self._activate(rows, activation, kept, "TRUE")
            for stream, own in of_streams.items():
                self._activate(rows, own, kept, f"{STREAM} = {literal(stream)}")
            self._rewrite(rows, entry.change_log)
            entry.least_version = activation.version if activation else entry.least_version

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
            if part.swap or not part.before:
                folder.empty(name)
            elif entry.files and not is_there:
                if name == self._name:
                    raise DestinationError(
                        f"{folder.path / name} was removed during this run, so the load was not stored. "
                        "Run again to fill it anew."
                    )
                folder.empty(name)
        for child in part.layout_before.children if part.layout_before else ():
            if child.name not in names:
                folder.empty(child.name)
                del tables[child.name]

    def _still_required(self) -> set[t.FieldPath]:
        part, entry = self._part, self._entry
        relaxed = set() if part.swap == "table" or not part.before else set(entry.relaxed)
        required = required_fields(part) - relaxed
        entry.relaxed = sorted(relaxed | holding_null(part, required))
        return required.difference(entry.relaxed)

    def _append(self) -> None:
        """A file without rows still shows a new table or column to those who read the folder."""
        part, before, changes = self._part, self._part.layout_before, self.changes
        if changes.count or not self._entry.files or not before or before.columns != part.layout.columns:
            is_whole = part.swap or part.keyed_from
            self._add(self._stamped(change_log.as_whole_rows(changes) if is_whole else change_log.as_entries(changes)))
        for child in part.layout.children:
            rows = part.child_rows.get(child.name)
            is_known = self._folder.manifest.tables[child.name].files and before and child in before.children
            if (rows and rows.count) or not is_known:
                batches = self._stamped(rows.batches() if rows else ())
                self._folder.add_file(child.name, (*child.columns, *OUR_COLUMNS), batches)

    def _stamped(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (batch.append_column(LOAD_ID, pa.repeat(self._load.id, len(batch))) for batch in batches)

    def _add(self, batches: Iterable[pa.RecordBatch]) -> None:
        entry = self._entry

        def noted() -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                self._note_versions(batch[VERSION])
                if entry.change_log:
                    batch = change_log.numbered(batch, entry.last_offset)
                    entry.last_offset += len(batch)
                yield batch

        fields = (*self._fields, *change_log.LOG_COLUMNS) if entry.change_log else self._fields
        self._folder.add_file(self._name, fields, noted(), self._required)

    def _note_versions(self, versions: pa.Array) -> None:
        entry, least = self._entry, None if versions.null_count else pc.min(versions).as_py()
        if not entry.rows:
            entry.has_versions, entry.least_version = False, least
        entry.has_versions |= versions.null_count < len(versions)
        if entry.least_version is not None:
            entry.least_version = None if least is None else min(least, entry.least_version)

    def _current(self) -> str:
        return change_log.current_rows(self._scratch, self._folder, self._part.table)

    def _activate(self, rows: str, activation: Activation, kept: pa.Table, scope: str) -> None:
        """Rows that stay are given the version, so that they also stay when it is activated again."""
        run, keys, version = self._scratch.execute, self.changes.keys, f"{activation.version:d}"
        older = f"coalesce({VERSION} < {version}, TRUE) AND {scope}"
        is_current = f"{VERSION} IS NULL AND {SEQUENCE} >= {activation.since:d} AND {scope}"
        run(f"UPDATE {rows} SET {VERSION} = {version} WHERE {is_current}")
        if keys and len(kept):
            self._scratch.register("spared", self.changes.spared(kept, activation.since, activation.version))
            names = listed(key.name for key in keys)
            spared = f"SELECT {SEQUENCE} FROM {rows} SEMI JOIN spared USING ({names})"
            run(f"UPDATE {rows} SET {VERSION} = {version} WHERE {older} AND {SEQUENCE} IN ({spared})")
        if self._part.hard_deletes or not keys:
            run(f"DELETE FROM {rows} WHERE {older}")
        else:
            now = self._load.time.isoformat()
            run(f"UPDATE {rows} SET {DELETED_AT} = ?::TIMESTAMPTZ WHERE {older} AND {DELETED_AT} IS NULL", [now])

    def _rewrite(self, rows: str, as_log: bool) -> None:
        folder, scratch = self._folder, self._scratch
        folder.empty(self._name)
        self._entry.change_log = as_log
        self._add(change_log.in_order(scratch, rows))
        for child in self._part.layout.children:
            if not folder.manifest.tables[child.name].files:
                continue
            children = change_log.current_children(scratch, folder, child, rows)
            if self._load.revised:
                # A replayed record brings its children again, under the same number.
                links = pa.chunked_array((batch[child.link] for batch in self._part.rows.batches()), pa.int64())
                scratch.register("replayed", pa.table({SEQUENCE: links}))
                stale = f"{LOAD_ID} <> ? AND {SEQUENCE} IN (FROM replayed)"
                scratch.execute(f"DELETE FROM {children} WHERE {stale}", [self._load.id])
            folder.empty(child.name)
            batches = change_log.in_order(scratch, children, child.positions)
            folder.add_file(child.name, (*child.columns, *OUR_COLUMNS), batches)
        scratch.execute(f"DROP TABLE {rows}")
