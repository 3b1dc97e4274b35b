"""One table's part of a commit: its swap, its rows, its version and its child tables."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.layout import ChildLayout
from tapgate.core.load import DELETED_AT, LOAD_ID, OUR_COLUMNS, SEQUENCE, VERSION, Load, Rows, TableLoad
from tapgate.core.routed import STREAM
from tapgate.core.stored import Activation, SyncedRange
from tapgate.destinations.changes import Changes
from tapgate.destinations.scratch import Scratch
from tapgate.destinations.sql import bad_records
from tapgate.destinations.sql.merging import Merger, same_key
from tapgate.destinations.sql.own_tables import BAD_RECORDS
from tapgate.destinations.sql.session import STAGED, TARGET, Append, Check, Session, Step
from tapgate.destinations.sql.shaping import Shaper
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema, conform


class TableWriter:
    """`kept` are the stream's kept bad records, those of this load included. Without a `shaper`, the rows are stored
    elsewhere, and only the bad records change."""

    def __init__(
        self, session: Session, scratch: Scratch, load: Load, part: TableLoad, kept: pa.Table, shaper: Shaper | None
    ) -> None:
        self._session = session
        self._load = load
        self._part = part
        self._kept = kept
        self._holds_rows = shaper is not None
        self._shadows, self._fresh = (shaper.shadows, shaper.fresh) if shaper else ({}, set())
        self._name = self._shadows.get(part.table.name, part.table.name)
        self._table = session.table(self._name)
        self._is_emptied = bool(part.swap or part.keyed_from)
        earlier = None
        if part.keyed_from and shaper and not part.swap and part.table.name not in self._fresh:
            earlier = self._stored_rows()
            swapped = pa.array([share.stream for share in part.routed if share.swap], pa.string())
            earlier = earlier.filter(pc.invert(pc.is_in(earlier[STREAM], swapped))) if len(swapped) else earlier
        self._changes = Changes(scratch, part, load.run_sequence, earlier)
        self.written = self._changes.own.copy()  # by stream; final once the steps are read

    def steps(self) -> Iterator[Step]:
        part = self._part
        if self._holds_rows:
            yield from self._store()
        if len(superseded := self._changes.superseded(self._kept)):
            yield from self._supersede(bad_records.among(self._session, superseded))
        for stream, _ in self._scoped("swap"):
            yield from self._supersede(f"{SEQUENCE} < {self._load.run_sequence:d}", stream)
        for stream, _ in self._scoped("forget_versions"):
            yield from self._set_version("NULL", f"{VERSION} IS NOT NULL", stream)
        for stream, activation in self._scoped("activation"):
            yield from self._activate(activation, stream)
        for stream, within in self._scoped("range"):
            yield from self._clear_range(within, stream)
        for child in part.layout.children if self._holds_rows else ():
            yield from self._follow_parent(child)

    def _scoped(self, change: str) -> list[tuple[str | None, Any]]:
        """Each change of that kind, with the stream whose rows it is of; None for all."""
        owners = [(None, self._part), *((share.stream, share) for share in self._part.routed)]
        return [(stream, found) for stream, owner in owners if (found := getattr(owner, change))]

    def _only(self, stream: str | None, condition: str) -> str:
        return condition if stream is None else f"{condition} AND {TARGET}.{STREAM} = {self._session.bind(stream)}"

    def _stored_rows(self) -> pa.Table:
        fields = (*self._part.layout.columns, *OUR_COLUMNS)
        return pa.Table.from_batches(self._session.read(self._name, fields), arrow_schema(fields))

    def _store(self) -> Iterator[Step]:
        session, load, part, changes = self._session, self._load, self._part, self._changes
        is_fresh = part.table.name in self._fresh
        if self._is_emptied and not is_fresh:
            yield f"DELETE FROM {self._table} WHERE TRUE"
        for share in part.routed:
            if share.swap and not (self._is_emptied or is_fresh):
                yield f"DELETE FROM {self._table} AS {TARGET} WHERE {self._only(share.stream, 'TRUE')}"
        if not changes.count:
            return
        may_match = part.merge and not (is_fresh or self._is_emptied)
        if changes.is_plain and not may_match:
            yield self._append(self._name, part.layout.columns, changes.rows())
        else:
            merger = Merger(session, self._name, changes, part.layout.set_by, load.id)
            rows, met, own = merger.matches(load.run_sequence) if may_match else (0, 0, 0)
            if own:
                self.written.subtract(
                    merger.own_matches(load.run_sequence) if part.routed else {part.table.stream: own}
                )
            if rows > met:
                yield merger.drop_repeats()
            yield from merger.merge() if rows else [merger.insert()]
        # Replayed and newly merged rows keep their old numbers. For the rest, the bound saves a scan.
        since = "" if load.revised or part.keyed_from else f" AND {SEQUENCE} >= {load.run_sequence:d}"
        yield Check(
            f"SELECT count(*) FROM {self._table} WHERE {LOAD_ID} = {session.bind(load.id)}{since}",
            changes.count - changes.removals,
            f"The table {part.table.name} did not come to hold the load's {changes.count - changes.removals:,} rows, "
            "so the load was not stored. Look for a trigger, a policy or rows added by hand; if none, report it.",
        )

    def _append(self, name: str, columns: tuple[t.Field, ...], rows: Rows) -> Append:
        fields = (*columns, *OUR_COLUMNS)
        schema, load_id = arrow_schema(fields), self._load.id

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in rows.batches():
                yield conform(batch.append_column(LOAD_ID, pa.repeat(load_id, len(batch))), schema)

        return Append(name, fields, Rows(schema, rows.count, batches))

    def _change_kept(self, change: str, condition: str, stream: str | None) -> Iterator[str]:
        session, part = self._session, self._part
        if len(self._kept):
            streams = [share.stream for share in part.shares] if stream is None else [stream]
            where = bad_records.matching(
                session, self._load.source, BadRecordFilter(streams=streams, statuses=["kept"])
            )
            where += f" AND table_name = {session.bind(part.table.name)}" if part.routed else ""
            yield f"UPDATE {session.table(BAD_RECORDS)} SET {change} {where} AND {condition}"

    def _supersede(self, condition: str, stream: str | None = None) -> Iterator[str]:
        return self._change_kept("status = 'superseded'", condition, stream)

    def _set_version(self, version: str, condition: str, stream: str | None = None) -> Iterator[str]:
        if self._holds_rows:
            yield f"UPDATE {self._table} AS {TARGET} SET {VERSION} = {version} WHERE {self._only(stream, condition)}"
        yield from self._change_kept(f"{VERSION} = {version}", condition, stream)

    def _activate(self, activation: Activation, stream: str | None) -> Iterator[str]:
        """Rows that stay are given the version, so that they also stay when it is activated again."""
        version = f"{activation.version:d}"
        yield from self._set_version(version, f"{VERSION} IS NULL AND {SEQUENCE} >= {activation.since:d}", stream)
        older = f"coalesce({VERSION} < {version}, TRUE)"
        if self._holds_rows:
            yield from self._retire(activation, self._only(stream, older))
        yield from self._supersede(f"{older} AND {SEQUENCE} < {self._load.run_sequence:d}", stream)

    def _spared(self, since: int, version: int | None = None) -> str | None:
        keys = self._changes.keys
        if keys and len(self._kept) and len(spared := self._changes.spared(self._kept, since, version)):
            return f"{self._session.stage_for(self._name, keys, Rows.of(spared))} AS {STAGED}"
        return None

    def _retire(self, activation: Activation, older: str) -> Iterator[str]:
        if spared := self._spared(activation.since, activation.version):
            yield (
                f"UPDATE {self._table} AS {TARGET} SET {VERSION} = {activation.version:d} "
                f"FROM {spared} WHERE {same_key(self._session, self._changes.keys)} AND {older}"
            )
        yield self._deletion(older, outright=not self._changes.keys)

    def _clear_range(self, within: SyncedRange, stream: str | None) -> Iterator[str]:
        session = self._session
        column, low, high = within.ends(self._part.table.row)
        fields = [t.Field(name, column.type, name) for name in ("low", "high")]
        ends = pa.table([[low], [high]], schema=arrow_schema(fields))
        staged, value = session.stage(fields, Rows.of(ends)), f"{TARGET}.{session.quote(column.name)}"
        conditions = [f"{TARGET}.{SEQUENCE} < {within.since:d}", f"{value} IS NOT NULL"]
        for end, compare, field in zip((low, high), (">=", "<="), fields, strict=True):
            if end is not None:
                conditions.append(
                    f"{value} {compare} (SELECT {session.listed([field], STAGED)} FROM {staged} AS {STAGED})"
                )
        if self._part.merge and (spared := self._spared(within.since)):
            conditions.append(f"NOT EXISTS (SELECT 1 FROM {spared} WHERE {same_key(session, self._changes.keys)})")
        yield self._deletion(self._only(stream, " AND ".join(conditions)), outright=not self._part.merge)

    def _deletion(self, condition: str, outright: bool) -> str:
        if self._part.hard_deletes or outright:
            return f"DELETE FROM {self._table} AS {TARGET} WHERE {condition}"
        now = self._session.bind(self._load.time)
        return f"UPDATE {self._table} AS {TARGET} SET {DELETED_AT} = {now} WHERE {condition} AND {DELETED_AT} IS NULL"

    def _follow_parent(self, child: ChildLayout) -> Iterator[Step]:
        """A child row lives as long as a parent's link holds the number of the record that brought it."""
        session, part, load = self._session, self._part, self._load
        name = self._shadows.get(child.name, child.name)
        table, link = session.table(name), f"{STAGED}.{session.quote(child.link)}"
        if load.revised and part.rows.count:
            numbers = pa.table({SEQUENCE: pa.chunked_array(batch[child.link] for batch in part.rows.batches())})
            staged = session.stage([t.Field(SEQUENCE, t.Integer(), SEQUENCE)], Rows.of(numbers))
            yield f"DELETE FROM {table} WHERE {SEQUENCE} IN (SELECT {STAGED}.{SEQUENCE} FROM {staged} AS {STAGED})"
        if (rows := part.child_rows.get(child.name)) and rows.count:
            yield self._append(name, child.columns, rows)
        if part.removes or (part.merge and self._changes.count):
            parents, is_parent = f"{self._table} AS {STAGED}", f"{link} = {TARGET}.{SEQUENCE}"
            yield f"DELETE FROM {table} AS {TARGET} WHERE NOT EXISTS (SELECT 1 FROM {parents} WHERE {is_parent})"
            yield (
                f"UPDATE {table} AS {TARGET} SET {DELETED_AT} = {STAGED}.{DELETED_AT} FROM {parents} "
                f"WHERE {is_parent} AND {STAGED}.{DELETED_AT} IS DISTINCT FROM {TARGET}.{DELETED_AT}"
            )
