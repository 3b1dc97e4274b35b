"""The table of bad records."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import pyarrow as pa

from tapgate.core.bad_records import BAD_RECORD_ROW, BadRecordCount, BadRecordFilter
from tapgate.core.load import SEQUENCE, Load, Rows
from tapgate.destinations.own_tables import KEPT_COLUMNS
from tapgate.destinations.sql.own_tables import BAD_RECORDS
from tapgate.destinations.sql.session import STAGED, Insert, SqlSession, Step
from tapgate.schema import types as t

_ID = t.Field("id", t.Text(), "id")


def add(session: SqlSession, load: Load, rows: Rows) -> Iterator[Step]:
    if load.revised and load.revised.count:
        ids = pa.chunked_array([batch["id"] for batch in load.revised.batches()])
        yield f"DELETE FROM {session.table(BAD_RECORDS)} WHERE {among(session, ids)}"
    if rows.count:
        yield Insert(BAD_RECORDS, BAD_RECORD_ROW.fields, rows)


def among(session: SqlSession, ids: pa.ChunkedArray) -> str:
    staged = session.stage([_ID], Rows.of(pa.table({"id": ids})))
    return f"id IN (SELECT {STAGED}.id FROM {staged} AS {STAGED})"


def kept(session: SqlSession, source: str, streams: list[str]) -> Iterator[pa.RecordBatch]:
    fields = [field for field in BAD_RECORD_ROW.fields if field.name in KEPT_COLUMNS]
    return session.read(
        BAD_RECORDS, fields, matching(session, source, BadRecordFilter(streams=streams, statuses=["kept"]))
    )


def read(session: SqlSession, source: str, which: BadRecordFilter, newest: int | None) -> Iterator[pa.RecordBatch]:
    where = matching(session, source, which)
    if newest is not None:
        last = f"SELECT {SEQUENCE} FROM {session.table(BAD_RECORDS)} {where} ORDER BY {SEQUENCE} DESC LIMIT {newest:d}"
        where += f" AND {SEQUENCE} IN ({last})"
    return session.read(BAD_RECORDS, BAD_RECORD_ROW.fields, f"{where} ORDER BY {SEQUENCE}")


def count(session: SqlSession, source: str, which: BadRecordFilter) -> list[BadRecordCount]:
    columns = "stream, field, reason, action, status"
    rows = f"{session.table(BAD_RECORDS)} {matching(session, source, which)}"
    found = [
        BadRecordCount(*row) for row in session.query(f"SELECT {columns}, count(*) FROM {rows} GROUP BY {columns}")
    ]
    return sorted(found, key=BadRecordCount.order)


def expire(session: SqlSession, source: str, before: datetime, sparing: Sequence[BadRecordFilter]) -> int:
    conditions = [f"source = {session.bind(source)}", f"rejected_at < {session.bind(before)}"]
    conditions += [f"NOT coalesce({_condition(session, source, which)}, FALSE)" for which in sparing]
    rows = f"{session.table(BAD_RECORDS)} WHERE {' AND '.join(conditions)}"
    found = dict(session.query(f"SELECT status, count(*) FROM {rows} GROUP BY status"))
    session.commit([f"DELETE FROM {rows}"] if found else [])
    return int(found.get("kept", 0))


def matching(session: SqlSession, source: str, which: BadRecordFilter) -> str:
    return f"WHERE {_condition(session, source, which)}"


def _condition(session: SqlSession, source: str, which: BadRecordFilter) -> str:
    conditions = [f"source = {session.bind(source)}"]
    conditions += [f"{name} IN ({', '.join(map(session.bind, values))})" for name, values in which.by_column().items()]
    if which.since:
        conditions.append(f"rejected_at >= {session.bind(which.since)}")
    if which.sequences is not None:
        conditions.append(f"{SEQUENCE} >= {which.sequences.start:d} AND {SEQUENCE} < {which.sequences.stop:d}")
    return " AND ".join(conditions)
