"""One table's part of a commit: its rows, its deletes, its version, and the bad records that these supersede."""

import time
from typing import Any

from tapgate.destinations.duckdb.records import BAD_RECORDS
from tapgate.destinations.duckdb.sql import Session, listed, quote, sql_type
from tapgate.model.errors import DestinationError
from tapgate.model.load import DELETED_AT, LOAD_ID, PRESENT, SEQUENCE, STAGED_COLUMNS, VERSION, Load, TableLoad, Written
from tapgate.schema import types as t

_LAST = "_tapgate_last"  # for each staged key, what its last record is
_FOLDED = "_tapgate_folded"
# In a subquery a short alias could be taken for a user's column.
_KEPT = "_tapgate_bad.source = ? AND _tapgate_bad.table_name = ? AND _tapgate_bad.status = 'kept'"


class TableWriter:
    def __init__(self, session: Session, load: Load, part: TableLoad, has_kept_records: bool) -> None:
        self._session = session
        self._load = load
        self._part = part
        self._has_kept_records = has_kept_records
        self._table = session.table(part.table.name)
        self._bad_records = session.table(BAD_RECORDS)
        self._key_names = part.table.key_columns
        self._keys = listed(self._key_names)
        self._columns = listed(field.name for field in (*part.table.row.fields, *STAGED_COLUMNS))

    def write(self) -> Written:
        started = time.monotonic()
        part = self._part
        if part.swap == "rows" and part.before:
            self._session.run(f"DELETE FROM {self._table}")
        written = superseded = 0
        if part.rows.count or part.keyed_from:
            before = self._rows_of_the_run()
            with self._session.staged(part.rows) as staged:
                superseded, deleted = self._store(staged)
            written = self._rows_of_the_run() - before + deleted
        if written + superseded != part.rows.count:
            raise DestinationError(
                f"The table {part.table.name} accounts for {written + superseded:,} of {part.rows.count:,} records, "
                "so the load was not stored. This is a fault in Tapgate or DuckDB: please report it."
            )
        if part.swap:
            self._change_kept("status = 'superseded'", f"{SEQUENCE} < ?", self._load.run_sequence)
        if part.forget_versions:
            self._session.run(f"UPDATE {self._table} SET {VERSION} = NULL WHERE {VERSION} IS NOT NULL")
            self._change_kept(f"{VERSION} = NULL", f"{VERSION} IS NOT NULL")
        if part.announced_version is not None:
            self._stamp(part.announced_version)
            if part.activate:
                self._activate(part.announced_version)
        table_rows = self._session.value(f"SELECT count(*) FROM {self._table}")
        return Written(written, superseded, table_rows, time.monotonic() - started)

    def _rows_of_the_run(self) -> int:
        query = f"SELECT count(*) FROM {self._table} WHERE {SEQUENCE} >= ?"
        return int(self._session.value(query, self._load.run_sequence))

    def _insert(self, rows: str) -> None:
        sql = f"INSERT INTO {self._table} ({self._columns}, {LOAD_ID}) SELECT {self._columns}, ? FROM {rows}"
        self._session.run(sql, self._load.id)

    def _delete(self, clauses: str) -> int:
        """Returns how many of the removed rows came from this run."""
        before = self._rows_of_the_run()
        removed = self._session.value(f"DELETE FROM {self._table} AS t {clauses}")
        return before - self._rows_of_the_run() if before and removed else 0

    def _same_key(self, other: str) -> str:
        return " AND ".join(f"t.{quote(name)} = {other}.{quote(name)}" for name in self._key_names)

    def _store(self, staged: str) -> tuple[int, int]:
        """Returns the records superseded, and the keys gone after a hard delete."""
        part = self._part
        if not part.merge:
            self._insert(staged)
            return 0, 0
        superseded = 0
        if part.keyed_from:
            self._insert(f"{staged} WHERE {SEQUENCE} < {part.keyed_from:d}")
            keyed = " AND ".join(f"{quote(name)} IS NOT NULL" for name in self._key_names)
            superseded = self._delete(
                f"WHERE {SEQUENCE} IN (SELECT {SEQUENCE} FROM {self._table} WHERE {keyed} "
                f"QUALIFY row_number() OVER (PARTITION BY {self._keys} ORDER BY {SEQUENCE} DESC) > 1)"
            )
            staged = f"(FROM {staged} WHERE {SEQUENCE} >= {part.keyed_from:d})"
        replaced, deleted = self._merge(staged)
        return superseded + replaced, deleted

    def _merge(self, staged: str) -> tuple[int, int]:
        part, session = self._part, self._session
        removes = part.hard_deletes and part.has_deletes
        removed = f"arg_max({DELETED_AT} IS NOT NULL, {SEQUENCE})" if removes else "false"
        partial = f"arg_max({PRESENT} IS NOT NULL, {SEQUENCE})" if part.has_partial_rows else "false"
        session.run(
            f"CREATE TEMP TABLE {_LAST} AS SELECT {self._keys}, max({SEQUENCE}) AS {SEQUENCE}, "
            f"count(*) - 1 AS _tapgate_earlier, {removed} AS _tapgate_removed, {partial} AS _tapgate_partial "
            f"FROM {staged} GROUP BY {self._keys}"
        )
        repeats = session.value(f"SELECT coalesce(sum(_tapgate_earlier), 0) FROM {_LAST}")
        if part.has_partial_rows:
            self._fold(staged, removes)
        superseded = repeats + self._delete(f"USING {_LAST} AS l WHERE {self._same_key('l')}")
        if repeats or removes or part.has_partial_rows:
            whole = f"SELECT {SEQUENCE} FROM {_LAST} WHERE NOT _tapgate_removed AND NOT _tapgate_partial"
            staged = f"{staged} WHERE {SEQUENCE} IN ({whole})"
        self._insert(staged)
        if part.has_partial_rows:
            self._insert(_FOLDED)
            session.run(f"DROP TABLE {_FOLDED}")
        gone = f"SELECT count(*) FROM {_LAST} AS l ANTI JOIN {self._table} AS t ON {self._same_key('l')}"
        deleted = session.value(f"{gone} WHERE l._tapgate_removed") if removes else 0
        if self._has_kept_records:
            same_key, pointers = self._is_key_of_bad_record("l")
            newer = f"SELECT 1 FROM {_LAST} AS l WHERE {same_key} AND l.{SEQUENCE} > _tapgate_bad.{SEQUENCE}"
            self._change_kept("status = 'superseded'", f"EXISTS ({newer})", *pointers)
        session.run(f"DROP TABLE {_LAST}")
        return superseded, deleted

    def _fold(self, staged: str, removes: bool) -> None:
        """For keys that end in a partial row: each column from the last row that sets it, the stored one included."""
        row = self._part.table.row
        base_fields = row.base_fields()
        # A variant is set whenever its column is.
        set_by = [base_fields[field.source].name for field in row.fields]
        latest = [
            f"arg_max_null({quote(field.name)}, {SEQUENCE}) "
            f"FILTER (WHERE {PRESENT} IS NULL OR list_contains({PRESENT}, ?)) AS {quote(field.name)}"
            for field in row.fields
        ]
        latest += [f"arg_max_null({field.name}, {SEQUENCE}) AS {field.name}" for field in STAGED_COLUMNS]
        typed = ", ".join(
            f"CAST({quote(field.name)} AS {sql_type(field.type)}) AS {quote(field.name)}"
            for field in (*row.fields, *STAGED_COLUMNS)
        )
        wanted = f"(FROM {_LAST} WHERE _tapgate_partial AND NOT _tapgate_removed) AS l ON {self._same_key('l')}"
        last_removal = f"max({SEQUENCE}) FILTER (WHERE _tapgate_removal) OVER (PARTITION BY {self._keys})"
        self._session.run(
            f"CREATE TEMP TABLE {_FOLDED} AS WITH history AS ("
            f"SELECT {typed}, {PRESENT}, {DELETED_AT} IS NOT NULL AS _tapgate_removal "
            f"FROM {staged} AS t SEMI JOIN {wanted} "
            f"UNION ALL SELECT {self._columns}, NULL, false FROM {self._table} AS t SEMI JOIN {wanted}), "
            f"alive AS (FROM history {f'QUALIFY {SEQUENCE} > coalesce({last_removal}, -1)' if removes else ''}) "
            f"SELECT {', '.join(latest)} FROM alive GROUP BY {', '.join(f'alive.{quote(k)}' for k in self._key_names)}",
            *set_by,
        )

    def _is_key_of_bad_record(self, alias: str) -> tuple[str, list[str]]:
        types = {field.name: field.type for field in self._part.table.row.fields}
        as_type = {
            name: "VARCHAR" if isinstance(types[name], t.Json) else sql_type(types[name]) for name in self._key_names
        }
        sides = (
            f"CAST({alias}.{quote(name)} AS {type_}) = TRY_CAST(json_extract_string(_tapgate_bad.key, ?) AS {type_})"
            for name, type_ in as_type.items()
        )
        return " AND ".join(sides), [f'$."{name}"' for name in self._key_names]

    def _change_kept(self, change: str, condition: str, *values: Any) -> None:
        if self._has_kept_records:
            self._session.run(
                f"UPDATE {self._bad_records} AS _tapgate_bad SET {change} WHERE {condition} AND {_KEPT}",
                *(*values, self._load.source, self._part.table.name),
            )

    def _stamp(self, version: int) -> None:
        """At every commit, so that the rows are still current for a later run that finishes this version."""
        unversioned = f"{VERSION} IS NULL AND {SEQUENCE} >= {self._load.run_sequence:d}"
        self._session.run(f"UPDATE {self._table} SET {VERSION} = ? WHERE {unversioned}", version)
        self._change_kept(f"{VERSION} = {version:d}", unversioned)

    def _activate(self, version: int) -> None:
        older = f"coalesce({VERSION} < {version:d}, true)"
        if self._key_names and self._has_kept_records:
            same_key, pointers = self._is_key_of_bad_record("t")
            self._session.run(
                f"UPDATE {self._table} AS t SET {VERSION} = {version:d} WHERE {older} AND EXISTS ("
                f"SELECT 1 FROM {self._bad_records} AS _tapgate_bad WHERE {same_key} "
                f"AND {_KEPT} AND _tapgate_bad.{VERSION} >= {version:d})",
                *(*pointers, self._load.source, self._part.table.name),
            )
        if self._part.hard_deletes or not self._key_names:
            self._session.run(f"DELETE FROM {self._table} WHERE {older}")
        else:
            mark = f"UPDATE {self._table} SET {DELETED_AT} = ?::TIMESTAMPTZ WHERE {older} AND {DELETED_AT} IS NULL"
            self._session.run(mark, self._load.time.isoformat())
        self._change_kept("status = 'superseded'", f"{older} AND {SEQUENCE} < ?", self._load.run_sequence)
