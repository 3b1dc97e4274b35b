"""One table's operations as the steps of a transaction."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.layout import ChildLayout
from tapgate.core.load import DELETED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, Load, Rows, TableLoad
from tapgate.core.stored import STREAM
from tapgate.destinations.changes import TableChanges
from tapgate.destinations.sql import bad_records
from tapgate.destinations.sql.ddl import TableShaper
from tapgate.destinations.sql.merge import MergeStatements
from tapgate.destinations.sql.own_tables import BAD_RECORDS
from tapgate.destinations.sql.session import STAGED, TARGET, Check, SqlSession, Step, insert_of
from tapgate.destinations.sql.statements import OpStatements
from tapgate.schema import types as t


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
        self._changes = TableChanges(part, load.run_sequence, self._rows_to_rekey())
        self._statements = OpStatements(session, load, part, self._changes, kept)
        self.written = self._changes.written.copy()  # by stream; final once the steps are read

    def steps(self) -> Iterator[Step]:
        session, part = self._session, self._part
        if self._holds_rows:
            yield from self._swap()
            yield from self._store()
            yield from self._statements.for_rows(self._name)
            for child in part.layout.children:
                yield from self._follow_parent(child)
        which = BadRecordFilter(streams=[stream.stream for stream in part.streams], statuses=["kept"])
        where = bad_records.matching(session, self._load.source, which)
        if part.is_routed:
            where += f" AND table_name = {session.bind(part.table.name)}"
        yield from self._statements.for_kept(BAD_RECORDS, where)

    def _rows_to_rekey(self) -> Iterator[pa.RecordBatch]:
        part = self._part
        if not part.rekeys or part.is_swapped or self._is_fresh:
            return
        for batch in self._session.read(self._name, (*part.layout.columns, *OUR_COLUMNS)):
            if part.swapped_streams:
                batch = batch.filter(pc.invert(pc.is_in(batch[STREAM], pa.array(part.swapped_streams))))
            yield batch

    def _swap(self) -> Iterator[str]:
        part = self._part
        if self._is_fresh:
            return
        if part.is_swapped or part.rekeys:
            yield f"DELETE FROM {self._table} WHERE TRUE"
        elif part.swapped_streams:
            streams = ", ".join(map(self._session.bind, part.swapped_streams))
            yield f"DELETE FROM {self._table} WHERE {STREAM} IN ({streams})"

    def _store(self) -> Iterator[Step]:
        session, load, part, changes = self._session, self._load, self._part, self._changes
        if not changes.count:
            return
        count = changes.count - changes.removals
        if part.merge and not (self._is_fresh or part.is_swapped or part.rekeys):
            merger = MergeStatements(session, self._name, load, part, changes)
            yield from merger.steps()
            self.written.subtract(merger.overwritten)
        elif count:
            yield insert_of(self._name, part.layout.columns, changes.inserts(), load.id)
        # Replayed and rekeyed rows keep their old numbers. For the rest, the bound saves a scan.
        since = "" if load.revised or part.rekeys else f" AND {SEQUENCE} >= {load.run_sequence:d}"
        yield Check(
            f"SELECT count(*) FROM {self._table} WHERE {LOAD_ID} = {session.bind(load.id)}{since}",
            count,
            f"The table {part.table.name} did not come to hold the load's {count:,} rows, "
            "so the load was not stored. Look for a trigger, a policy or rows added by hand; if none, report it.",
        )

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
            yield insert_of(name, child.columns, rows, load.id)
        if part.removes or (part.merge and self._changes.count):
            parents, is_parent = f"{self._table} AS {STAGED}", f"{link} = {TARGET}.{SEQUENCE}"
            yield f"DELETE FROM {table} AS {TARGET} WHERE NOT EXISTS (SELECT 1 FROM {parents} WHERE {is_parent})"
            yield (
                f"UPDATE {table} AS {TARGET} SET {DELETED_AT} = {STAGED}.{DELETED_AT} FROM {parents} "
                f"WHERE {is_parent} AND {STAGED}.{DELETED_AT} IS DISTINCT FROM {TARGET}.{DELETED_AT}"
            )
