"""One try at committing a load."""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BAD_RECORD_ROW, BadRecordFilter
from tapgate.core.errors import DestinationError
from tapgate.core.layout import ChildLayout, layout_of
from tapgate.core.load import DELETED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, Load, Rows, TableLoad, Written
from tapgate.core.stored import SHADOW_PREFIX, STREAM, Table
from tapgate.destinations.base import OTHER_RUN
from tapgate.destinations.changes import RECORD_ID, TableChanges, keys_of_records
from tapgate.destinations.own_tables import (
    ERASED,
    KEPT_COLUMNS,
    OUTDATED,
    bad_rows,
    kept_after,
    kept_of,
    not_sent_again,
    streams_superseded,
)
from tapgate.destinations.sql import bad_records, own_tables, policies
from tapgate.destinations.sql.history import HistoryStatements
from tapgate.destinations.sql.own_tables import BAD_RECORDS, Entry
from tapgate.destinations.sql.session import (
    STAGED,
    TARGET,
    Check,
    SqlSession,
    Step,
    TableShape,
    insert_of,
    lacking_rows,
)
from tapgate.destinations.sql.statements import MergeStatements, OpStatements
from tapgate.destinations.sql.widening import take_back_variants, widened_columns
from tapgate.schema import types as t

# Giving a load's tables their shape before its rows go in.
#
# Where DDL cannot join the transaction, a commit that fails must leave nothing to repair. So a new table is claimed
# before it is made, and a rebuilt one is filled as a shadow, which takes its place once the commit has landed. A table
# with policies is never replaced, as its successor would lack them: it is rebuilt in place. A column that
# cannot be widened in place gets a shadow too, which starts as a copy of the rows.


def shapes_of(table: Table, part: TableLoad | None = None) -> dict[str, TableShape]:
    """Give the shapes of the table and its child tables, by name."""
    layout, keys = layout_of(table), tuple(table.key_columns)
    not_null = frozenset(keys if table.keys_required else ())
    shapes = [TableShape(table.name, (*layout.columns, *OUR_COLUMNS), keys, not_null, part)]
    shapes += [TableShape(child.name, (*child.columns, *OUR_COLUMNS)) for child in layout.children]
    return {shape.name: shape for shape in shapes}


def shadow_of(name: str, load_id: str | None) -> str:
    return f"{SHADOW_PREFIX}{hashlib.sha256(f'{load_id} {name}'.encode()).hexdigest()[:20]}"


def landed_shadows(entries: Iterable[Entry], live: Collection[str]) -> dict[str, str]:
    """Find, by table, the shadow that holds its committed rows and has yet to take its place."""
    return {entry.name: shadow for entry in entries if (shadow := shadow_of(entry.name, entry.load_id)) in live}


def put_in_place(session: SqlSession, shadows: dict[str, str]) -> None:
    """Copy shadows over their tables. Unlike DROP and RENAME, that harms nothing if a second run does it too."""
    for name, shadow in shadows.items():
        policies.check_shadow(session, name, shadow)
        session.copy_over(name, shadow)
        session.drop_table(shadow)


class TableShaper:
    def __init__(self, session: SqlSession, load: Load, live: Collection[str], entries: Sequence[Entry]) -> None:
        self.shadows: dict[str, str] = {}
        self.fresh: set[str] = set()  # tables, or their shadows, that are empty for sure
        self.promoted: set[str] = set()  # tables that were a snapshot's shadow until now
        self.checks: list[Step] = []  # to run before the load's own writes
        self.mends: list[Step] = []  # and after them
        self._session = session
        self._load = load
        self._live = live
        self._own = {entry.name for entry in entries if entry.source == load.source}
        self._defined = {entry.name for entry in entries if entry.definition}
        self._unwanted: list[str] = []

    def shape(self) -> None:
        session, load = self._session, self._load
        plans = [
            (part, shapes_of(part.table, part), shapes_of(part.before) if part.before else {}) for part in load.tables
        ]
        new = {name: part.table.stream for part, shapes, before in plans for name in shapes if name not in before}
        if foreign := [name for name in new if name in self._live and name not in self._own]:
            raise DestinationError(
                f"Someone else made the table {session.dataset}.{foreign[0]} during this run, so the load was not "
                "stored. Give the stream another `table`, or the source another dataset."
            )
        changes = []  # all are planned first, so that a refusal comes before any
        for part, shapes, before in plans:
            self._unwanted += [name for name in before if name not in shapes and name in self._live]
            changes += [self._plan(part, shape, before.get(name)) for name, shape in shapes.items()]
        for name in self._unwanted:
            policies.check_drop(session, name)
        # The shadows of failed commits can go once this one has landed, as those then never will.
        names = {name for _, shapes, _ in plans for name in shapes}
        ours = {*self._defined, *names, *(shadow_of(name, load.id) for name in names)}
        self._unwanted += [name for name in self._own - ours if name.startswith(SHADOW_PREFIX) and name in self._live]
        if session.ddl_in_transaction:
            self.mends += [f"DROP TABLE IF EXISTS {session.table(shadow.name)}" for shadow in load.dropped]
        else:
            self._unwanted += [shadow.name for shadow in load.dropped]
        if new and not session.ddl_in_transaction:
            session.commit([*own_tables.guard(session, load), own_tables.claim(session, load.source, new)])
        for change in changes:
            change()

    def _plan(self, part: TableLoad, shape: TableShape, before: TableShape | None) -> Callable[[], None]:
        session = self._session
        if shape.name not in self._live:
            return partial(self._create, shape)
        # A table whose shape stays is only emptied, and so keeps its grants, indexes and views.
        if before and (not part.evolve.rebuild or (_is_alike(before, shape) and session.can_keep(shape))):
            policies.check_alteration(session, shape, before)
            widened = widened_columns(shape, before)
            needs_copy = bool(widened) and session.needs_copy(shape, widened)
            if needs_copy:
                policies.check_copy(session, shape.name, widened)
            return partial(self._alter, part, shape, before, needs_copy)
        found = session.policies(shape.name)
        if not found:
            return partial(self._create, shape)
        policies.check_rebuild(session, shape, before, found)
        if session.ddl_in_transaction:
            self.fresh.add(shape.name)
        return partial(session.rebuild_in_place, shape, before or shape)

    def _alter(self, part: TableLoad, shape: TableShape, before: TableShape, needs_copy: bool) -> None:
        session, load, name = self._session, self._load, shape.name
        if needs_copy:
            self.shadows[shape.name] = name = shadow_of(name, load.id)
            claim = own_tables.claim(session, load.source, {name: part.table.stream})
            session.commit([*own_tables.guard(session, load), claim])
            session.drop_table(name)  # of an earlier try
            session.query(session.create_wider(name, shape, widened_columns(shape, before)))
            copied, stored = (f"(SELECT count(*) FROM {session.table(table)})" for table in (name, shape.name))
            failure = f"The table {shape.name} changed while it was copied to widen its columns. Run again."
            self.checks.append(Check(f"SELECT {copied} - {stored}", 0, failure))
        session.alter_table(replace(shape, name=name), before)
        self.mends += take_back_variants(session, name, shape, before)

    def _create(self, shape: TableShape) -> None:
        session, name = self._session, shape.name
        self.fresh.add(name)
        if name in self._live and session.ddl_in_transaction:
            session.drop_table(name)
        elif name in self._live:
            self.shadows[name] = shadow = shadow_of(name, self._load.id)
            session.drop_table(shadow)  # of an earlier try
            shape = TableShape(shadow, shape.fields, shape.keys, shape.not_null, shape.part)
        if shape.part and shape.part.promote and session.ddl_in_transaction:
            self.promoted.add(name)
            session.take_over(shape.part.promote.shadow, shape)
        else:
            session.create_table(shape)

    def drop_unwanted(self) -> None:
        """Drop the child tables that a rebuilt table no longer has."""
        for name in self._unwanted:
            self._session.drop_table(name)


def _is_alike(old: TableShape, new: TableShape) -> bool:
    columns = ({field.name: field.type for field in shape.fields} for shape in (old, new))
    return next(columns) == next(columns) and (old.keys, old.not_null) == (new.keys, new.not_null)


# One try at committing a load.

_COUNTS_A_QUERY = 100


class CommitAttempt:
    def __init__(self, load: Load, holds_rows: bool) -> None:
        self.counts: dict[str, Written] | None = None  # set once the load may have landed
        self._load = load
        self._holds_rows = holds_rows
        self._started = time.monotonic()

    def run(self, session: SqlSession) -> dict[str, Written]:
        load = self._load
        session.begin(load.source, load.id)
        live = own_tables.prepare(session)
        entries = own_tables.entries(session, load.source)
        shadows = landed_shadows((entry for entry in entries if entry.source == load.source), live)
        put_in_place(session, shadows)
        revision = own_tables.revision_of(session, load.source)
        if (revision or 0) != load.revision:
            tallies = own_tables.landed(session, load)
            if tallies is None:
                raise DestinationError(OTHER_RUN)
            return self._with_sizes(session, self.counts or load.counts_in(tallies))
        steps: list[Step] = [own_tables.first_state(session, load.source)] if revision is None else []
        if steps and not session.ddl_in_transaction:
            session.commit([steps.pop()])
        shaper = TableShaper(session, load, live | shadows.keys(), entries) if self._holds_rows else None
        if shaper:
            shaper.shape()
            if session.ddl_in_transaction:
                shaper.drop_unwanted()
        counts = self._write(session, steps, shaper)
        if shaper and not session.ddl_in_transaction:
            put_in_place(session, shaper.shadows)
            shaper.drop_unwanted()
        return self._with_sizes(session, counts)

    def _write(self, session: SqlSession, steps: list[Step], shaper: TableShaper | None) -> dict[str, Written]:
        load, counts = self._load, {}
        added = bad_rows(load)
        touched = streams_superseded(load)
        kept = kept_after(bad_records.kept(session, load.source, touched) if touched else (), added)
        steps += [*own_tables.guard(session, load), own_tables.advance_state(session, load)]
        steps += [*own_tables.register(session, load), *bad_records.add(session, load, added)]
        steps += shaper.checks if shaper else []
        for part in load.tables:
            writer = SqlTableWriter(session, load, part, kept_of(part, kept), shaper)
            steps += writer.steps()
            for rows in part.streams:
                written = writer.written[rows.stream]
                counts[rows.id] = Written(written, rows.count - written)
        steps += shaper.mends if shaper else []
        self.counts = counts
        session.commit([*steps, own_tables.add_load(session, load, load.tallies_with(counts))])
        return counts

    def _with_sizes(self, session: SqlSession, counts: dict[str, Written]) -> dict[str, Written]:
        parts = self._load.tables
        counted = parts if self._holds_rows and not self._load.is_live else ()
        # Not as the columns of one row, which takes DuckDB time by their square, and of which Postgres allows 1,664.
        selects = [f"SELECT {n}, count(*) FROM {session.table(part.table.name)}" for n, part in enumerate(counted)]
        sizes: dict[int, int] = {}
        for start in range(0, len(selects), _COUNTS_A_QUERY):
            sizes.update(session.query(" UNION ALL ".join(selects[start : start + _COUNTS_A_QUERY])))
        seconds_a_row = (time.monotonic() - self._started) / max(1, sum(part.rows.count for part in parts))
        return {
            rows.id: replace(counts[rows.id], table_rows=sizes.get(number), seconds=seconds_a_row * rows.count)
            for number, part in enumerate(parts)
            for rows in part.streams
        }


# One table's operations as the steps of a transaction.


class SqlTableWriter:
    """`kept` are the table's kept bad records, those of this load included. Without a `shaper`, the rows are stored
    elsewhere, and only the bad records change."""

    def __init__(
        self, session: SqlSession, load: Load, part: TableLoad, kept: pa.Table, shaper: TableShaper | None
    ) -> None:
        self._session = session
        self._load = load
        self._part = part
        self._holds_rows = shaper is not None
        self._shadows = shaper.shadows if shaper else {}
        self._name = self._shadows.get(part.table.name, part.table.name)
        self._table = session.table(self._name)
        self._is_fresh = shaper is None or part.table.name in shaper.fresh
        self._copied = None if shaper is None or part.table.name in shaper.promoted else part.promote
        self._changes = TableChanges(part, load.run_sequence, self._rows_to_merge())
        self._statements = OpStatements(session, load, part, self._changes, kept)
        self.written = self._changes.written.copy()  # by stream; final once the steps are read

    def steps(self) -> Iterator[Step]:
        session, part = self._session, self._part
        if self._holds_rows:
            yield from self._swap()
            yield from self._promote()
            yield from self._store_versions() if part.history else self._store()
            yield from self._statements.for_rows(self._name)
            for child in part.layout.children:
                yield from self._follow_parent(child)
        which = BadRecordFilter(streams=[stream.stream for stream in part.streams], statuses=["kept"])
        where = bad_records.matching(session, self._load.source, which)
        if part.is_routed:
            where += f" AND table_name = {session.bind(part.table.name)}"
        yield from self._statements.for_kept(BAD_RECORDS, where)
        yield from self._erase_bad_records()

    def _erase_bad_records(self) -> Iterator[str]:
        """Leave only the key in the bad records of each key that is deleted for good."""
        session, part, changes = self._session, self._part, self._changes
        has_deletes, removes = changes.has_hard_deletes, part.removes_for_good and self._holds_rows
        if not (has_deletes or removes):
            return
        which = BadRecordFilter(streams=[stream.stream for stream in part.streams])
        whole = f"{session.quote('message')} <> {session.bind(ERASED['message'])}"
        fields = [field for field in BAD_RECORD_ROW.fields if field.name in KEPT_COLUMNS]
        stored = session.read(
            BAD_RECORDS, fields, f"{bad_records.matching(session, self._load.source, which)} AND {whole}"
        )
        records = kept_of(part, kept_after(stored, bad_rows(self._load)))
        values = {name: session.bind(value) for name, value in ERASED.items()}
        values |= {"record": session.quote("key"), "truncated": "TRUE"}
        assignments = ", ".join(f"{session.quote(name)} = {value}" for name, value in values.items())
        erase = f"UPDATE {session.table(BAD_RECORDS)} SET {assignments} WHERE"
        if has_deletes and len(ids := changes.hard_deleted(records)):
            yield f"{erase} {bad_records.among(session, ids)}"
        records = not_sent_again(records, self._load)
        if removes and len(records) and (keys := keys_of_records(changes.keys, records)).count:
            staged = session.stage_for(self._name, (*changes.keys, t.Field(RECORD_ID, t.Text(), RECORD_ID)), keys)
            row = f"SELECT 1 FROM {self._table} AS {TARGET} WHERE {session.same_key(changes.keys)}"
            gone = f"SELECT {STAGED}.{RECORD_ID} FROM {staged} AS {STAGED} WHERE NOT EXISTS ({row})"
            yield f"{erase} status IN ({', '.join(map(session.bind, OUTDATED))}) AND id IN ({gone})"

    def _rows_to_merge(self) -> Iterator[pa.RecordBatch]:
        """Read the stored rows that merge like the load's own."""
        part = self._part
        if part.is_swapped or self._is_fresh:
            return
        for clauses in [""] if part.rekeys else self._appended_rows():
            for batch in self._session.read(self._name, (*part.layout.columns, *OUR_COLUMNS), clauses):
                if part.swapped_streams:
                    batch = batch.filter(pc.invert(pc.is_in(batch[STREAM], pa.array(part.swapped_streams))))
                yield batch

    def _appended_rows(self) -> Iterator[str]:
        """Yield the clauses that find the rows which a merge would not have left."""
        session, part = self._session, self._part
        if not (part.merge and part.merge.appended):
            return
        same_key = session.same_key(part.key_fields)
        others = f"{self._table} AS {STAGED} WHERE {same_key} AND {STAGED}.{SEQUENCE} <> {TARGET}.{SEQUENCE}"
        repeated = f"WHERE EXISTS (SELECT 1 FROM {others})"
        if session.number(f"SELECT count(*) FROM {self._table} AS {TARGET} {repeated}"):
            policies.check_rewrite(session, self._name)
            yield repeated
        if part.merge.appended.drops_deletes:
            yield f"WHERE {TARGET}.{DELETED_AT} IS NOT NULL AND NOT EXISTS (SELECT 1 FROM {others})"

    def _swap(self) -> Iterator[str]:
        part = self._part
        if self._is_fresh:
            return
        if part.is_swapped or part.rekeys:
            yield f"DELETE FROM {self._table} WHERE TRUE"
        elif part.swapped_streams:
            streams = ", ".join(map(self._session.bind, part.swapped_streams))
            yield f"DELETE FROM {self._table} WHERE {STREAM} IN ({streams})"

    def _promote(self) -> Iterator[Step]:
        session, part = self._session, self._part
        if self._copied:
            columns = session.listed((*part.layout.columns, *OUR_COLUMNS))
            yield f"INSERT INTO {self._table} ({columns}) SELECT {columns} FROM {session.table(self._copied.shadow)}"
        if part.promote:
            yield Check(
                f"SELECT count(*) FROM {self._table}",
                part.promote.rows,
                f"The table {part.table.name} did not come to hold the {part.promote.rows:,} rows that waited in "
                f"{part.promote.shadow}, so the load was not stored. Drop the latter, to have them read again.",
            )

    def _store(self) -> Iterator[Step]:
        session, load, part, changes = self._session, self._load, self._part, self._changes
        if not changes.count:
            return
        count = changes.count - changes.removals
        if part.merge and (part.promote or not (self._is_fresh or part.is_swapped or part.rekeys)):
            filled_from = self._copied.shadow if self._copied else None
            merger = MergeStatements(session, self._name, load, part, changes, filled_from)
            yield from merger.steps()
            self.written.subtract(merger.overwritten)
        elif count:
            yield insert_of(self._name, part.layout.columns, changes.inserts(), load.id, keeps_order=not part.merge)
        if load.is_live and session.counts_inserts:
            return
        # Replayed and stored rows keep their old numbers. For the rest, the bound saves a scan.
        since = "" if load.revised or changes.has_earlier_rows else f" AND {SEQUENCE} >= {load.run_sequence:d}"
        yield Check(
            f"SELECT count(*) FROM {self._table} WHERE {LOAD_ID} = {session.bind(load.id)}{since}",
            count,
            lacking_rows(part.table.name, count),
        )

    def _store_versions(self) -> Iterator[Step]:
        part, is_empty = self._part, self._is_fresh or self._part.rekeys
        if self._changes.count or (part.history and part.history.cleared):
            history = HistoryStatements(self._session, self._load, part, self._changes, self._shadows, is_empty)
            yield from history.steps()
            self.written = history.versions.written

    def _follow_parent(self, child: ChildLayout) -> Iterator[Step]:
        """Write a child table. Its rows live as long as a parent's link holds their record's number."""
        session, part, load = self._session, self._part, self._load
        name = self._shadows.get(child.name, child.name)
        table, link = session.table(name), f"{STAGED}.{session.quote(child.link)}"
        if load.revised and part.rows.count:
            numbers = pa.table({SEQUENCE: pa.chunked_array(batch[child.link] for batch in part.rows.batches())})
            staged = session.stage([t.Field(SEQUENCE, t.Integer(), SEQUENCE)], Rows.of(numbers))
            yield f"DELETE FROM {table} WHERE {SEQUENCE} IN (SELECT {STAGED}.{SEQUENCE} FROM {staged} AS {STAGED})"
        if (rows := part.child_rows.get(child.name)) and rows.count:
            yield insert_of(name, child.columns, rows, load.id, keeps_order=True)
        if part.removes or (part.merge and self._changes.count):
            parents, is_parent = f"{self._table} AS {STAGED}", f"{link} = {TARGET}.{SEQUENCE}"
            yield f"DELETE FROM {table} AS {TARGET} WHERE NOT EXISTS (SELECT 1 FROM {parents} WHERE {is_parent})"
            if part.history:  # several versions may share their children
                return
            yield (
                f"UPDATE {table} AS {TARGET} SET {DELETED_AT} = {STAGED}.{DELETED_AT} FROM {parents} "
                f"WHERE {is_parent} AND {STAGED}.{DELETED_AT} IS DISTINCT FROM {TARGET}.{DELETED_AT}"
            )
