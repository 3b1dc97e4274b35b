"""The operations that have a `RowFilter`, as SQL. Files run the same statements in a scratch database."""

from collections.abc import Iterator, Mapping

import pyarrow as pa

from tapgate.core.load import DELETED_AT, SEQUENCE, VERSION, Load, Rows, TableLoad
from tapgate.core.stored import STREAM, SyncedRange
from tapgate.core.table_ops import DeleteWhere, KeptKeys, RowFilter, UpdateKept, UpdateWhere
from tapgate.destinations.changes import TableChanges
from tapgate.destinations.sql import bad_records
from tapgate.destinations.sql.session import STAGED, TARGET, SqlSession, Value
from tapgate.schema import types as t
from tapgate.schema.arrow import arrow_schema


class OpStatements:
    """The statements for one table's load. `kept` are its kept bad records, those of this load included."""

    def __init__(self, session: SqlSession, load: Load, part: TableLoad, changes: TableChanges, kept: pa.Table) -> None:
        self._session = session
        self._load = load
        self._part = part
        self._changes = changes
        self._kept = kept

    def for_rows(self, name: str) -> Iterator[str]:
        """Update and delete the rows, which are in the table of that name."""
        target = f"{self._session.table(name)} AS {TARGET}"
        for op in self._part.row_ops:
            condition = self._row_condition(name, op.where)
            if condition is None:
                continue
            match op:
                case UpdateWhere():
                    yield f"UPDATE {target} SET {self._assignments(op.values)} WHERE {condition}"
                case DeleteWhere(soft=True):
                    deleted = self._assignments({DELETED_AT: self._load.time})
                    yield f"UPDATE {target} SET {deleted} WHERE {condition} AND {DELETED_AT} IS NULL"
                case DeleteWhere():
                    yield f"DELETE FROM {target} WHERE {condition}"

    def for_kept(self, name: str, where: str) -> Iterator[str]:
        """Update the kept bad records, which that WHERE clause finds in the table of that name."""
        if not len(self._kept):
            return
        update = f"UPDATE {self._session.table(name)} AS {TARGET} SET"
        if len(superseded := self._changes.superseded(self._kept)):
            yield f"{update} status = 'superseded' {where} AND {bad_records.among(self._session, superseded)}"
        for op in self._part.ops:
            if isinstance(op, UpdateKept):
                conditions = " AND ".join(self._conditions(op.where, stream_column="stream"))
                yield f"{update} {self._assignments(op.values)} {where} AND {conditions}"

    def _assignments(self, values: Mapping[str, Value | None]) -> str:
        return ", ".join(f"{column} = {self._session.bind(value)}" for column, value in values.items())

    def _row_condition(self, name: str, where: RowFilter) -> str | None:
        """Return None where no row can match."""
        conditions = list(self._conditions(where, STREAM))
        if where.only_keys:
            if not (is_kept := self._has_kept_key(name, where.only_keys)):
                return None
            conditions.append(is_kept)
        if where.except_keys and (is_kept := self._has_kept_key(name, where.except_keys)):
            conditions.append(f"NOT {is_kept}")
        return " AND ".join(conditions)

    def _conditions(self, where: RowFilter, stream_column: str) -> Iterator[str]:
        if where.stream is not None:
            yield f"{TARGET}.{stream_column} = {self._session.bind(where.stream)}"
        if where.from_sequence is not None:
            yield f"{TARGET}.{SEQUENCE} >= {where.from_sequence:d}"
        if where.of_earlier_runs:
            yield f"{TARGET}.{SEQUENCE} < {self._load.run_sequence:d}"
        if where.has_version is not None:
            yield f"{TARGET}.{VERSION} IS {'NOT NULL' if where.has_version else 'NULL'}"
        if where.outdated_by:
            yield f"coalesce({TARGET}.{VERSION} < {where.outdated_by.version:d}, TRUE)"
        if where.stale_in:
            yield from self._range_conditions(where.stale_in)

    def _range_conditions(self, within: SyncedRange) -> Iterator[str]:
        """Yield a range's conditions. The ends are staged, so that they have the column's type everywhere."""
        session = self._session
        column, low, high = within.ends(self._part.table.row)
        fields = [t.Field(name, column.type, name) for name in ("low", "high")]
        staged = session.stage(fields, Rows.of(pa.table([[low], [high]], schema=arrow_schema(fields))))
        value = f"{TARGET}.{session.quote(column.name)}"
        yield f"{TARGET}.{SEQUENCE} < {within.since:d}"
        yield f"{value} IS NOT NULL"
        for end, compare, field in zip((low, high), (">=", "<="), fields, strict=True):
            if end is not None:
                yield f"{value} {compare} (SELECT {session.listed([field], STAGED)} FROM {staged} AS {STAGED})"

    def _has_kept_key(self, name: str, which: KeptKeys) -> str | None:
        keys, found = self._changes.keys, self._changes.kept_keys(self._kept, which)
        if not len(found):
            return None
        staged = self._session.stage_for(name, keys, Rows.of(found))
        return f"EXISTS (SELECT 1 FROM {staged} AS {STAGED} WHERE {self._session.same_key(keys)})"
