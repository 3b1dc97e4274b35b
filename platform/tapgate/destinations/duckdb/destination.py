from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from tapgate.destinations.duckdb import ddl, records
from tapgate.destinations.duckdb.file import connected, has_content
from tapgate.destinations.duckdb.sql import Session, listed
from tapgate.destinations.duckdb.target import Target
from tapgate.destinations.duckdb.writing import write_table
from tapgate.model.errors import DestinationError
from tapgate.model.load import Load, Tally, Written
from tapgate.model.observer import Observer
from tapgate.model.stored import StoredSource
from tapgate.schema.names import Naming


class DuckDB:
    naming = Naming()

    def __init__(self, path: Path, dataset: str, observer: Observer) -> None:
        self.label = str(path)
        self.dataset = dataset
        self._path = path
        self._observer = observer

    @contextmanager
    def _session(self, write: bool = False) -> Iterator[Session]:
        with connected(self._path, self._observer, write) as connection:
            yield Session(connection, self.dataset)

    @contextmanager
    def _transaction(self) -> Iterator[tuple[Session, dict[str, set[str]]]]:
        """Closing the connection rolls back what is not committed."""
        with self._session(write=True) as session:
            session.run("BEGIN")
            live = session.live_columns()
            records.check_format(session, live)
            records.create_missing(session, live)
            yield session, live
            session.run("COMMIT")

    def read_source(self, source: str) -> StoredSource:
        if not has_content(self._path):
            return StoredSource()
        with self._session() as session:
            return records.read_source(session, source)

    def commit(self, load: Load) -> dict[str, Written]:
        counts = None
        try:
            with self._transaction() as (session, live):
                counts = self._write(session, live, load)
        except DestinationError:
            # An error during or after COMMIT leaves the outcome unknown, so look.
            if counts is None or not self._has_landed(load):
                raise
        return counts

    def _has_landed(self, load: Load) -> bool:
        with self._session() as session:
            return records.LOADS in session.live_columns() and records.landed(session, load) is not None

    def _write(self, session: Session, live: dict[str, set[str]], load: Load) -> dict[str, Written]:
        if (landed := records.landed(session, load)) is not None:
            return {
                part.table.stream: Written(tally.written, tally.superseded, _count(session, part.table.name))
                for part in load.tables
                if (tally := landed.get(part.table.stream))
            }
        records.advance_state(session, load)
        # DuckDB 1.5 cannot alter a table after changing its rows, so every change of shape goes first.
        for part in load.tables:
            for statement in ddl.statements(session.table(part.table.name), part, live.get(part.table.name, ())):
                session.run(statement)
        records.register_tables(session, load)
        records.add_bad_records(session, load)
        kept = records.tables_with_kept_records(session, load.source)
        counts = {p.table.stream: write_table(Target(session, load, p, p.table.name in kept)) for p in load.tables}
        counted = {
            stream: replace(load.tallies[stream], written=count.written, superseded=count.superseded)
            for stream, count in counts.items()
            if stream in load.tallies
        }
        records.add_load(session, load, load.tallies | counted)
        return counts

    def keep_aside(self, load: Load) -> None:
        with self._transaction() as (session, _):
            records.add_bad_records(session, load)

    def last_run(self, source: str, stream: str) -> list[Tally]:
        if not has_content(self._path):
            return []
        with self._session() as session:
            return records.last_run(session, source, stream)

    def read_table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        with self._session() as session:
            query = f"SELECT {listed(columns) if columns else '*'} FROM {session.table(name)}"
            return session.connection.sql(query).to_arrow_table()

    def count_rows(self, name: str) -> int:
        with self._session() as session:
            return _count(session, name)


def _count(session: Session, name: str) -> int:
    return int(session.value(f"SELECT count(*) FROM {session.table(name)}"))
