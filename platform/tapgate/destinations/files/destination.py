"""A folder of files as a destination."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BAD_RECORDS_SCHEMA, BadRecordCount, BadRecordFilter
from tapgate.core.capabilities import Capabilities
from tapgate.core.errors import ConfigError, DestinationError
from tapgate.core.findings import Finding, may_write
from tapgate.core.load import SEQUENCE, Load, Rows, Tally, Written
from tapgate.core.stored import StoredSource, Table, is_shadow_id
from tapgate.core.user_input import with_home
from tapgate.destinations.address import Address
from tapgate.destinations.base import OTHER_RUN, Located
from tapgate.destinations.files import bad_records, erasure, old_logs, own_tables, reading
from tapgate.destinations.files.encodings import FORMATS
from tapgate.destinations.files.folder import Folder, SourceEntry, locked
from tapgate.destinations.files.table_writer import FileTableWriter
from tapgate.destinations.own_tables import bad_rows, kept_of, trimming_to
from tapgate.destinations.scratch import scratch_database
from tapgate.schema.names import Naming
from tapgate.schema.types import Field

_ROWS_A_BATCH = 2048
_REST_SECONDS = 5  # as a commit writes whole files anew


def at(address: Address) -> "FileDestination":
    """Read the URL. Three slashes start an absolute path, as in other programs' file URLs, and unlike DuckDB's."""
    path = unquote(address.url.partition("://")[2].partition("?")[0])
    path = path.removeprefix("localhost") if path.startswith("localhost/") else path
    if not path or "\0" in path:
        raise ConfigError(
            "The URL names no folder. Write it as file://./lake, or file:///data/lake for an absolute path."
        )
    if "/" in address.dataset or address.dataset in (".", ".."):
        raise ConfigError(f"{address.dataset!r} cannot name a dataset's folder. Give a name such as raw.")
    options = address.options("format")
    format = address.choice(options, "format", FORMATS) if options else None
    root = Path(f"/{path.lstrip('/')}") if path.startswith("/") else address.folder / with_home(path)
    return FileDestination(address, root, format)


class FileDestination:
    naming = Naming()

    def __init__(self, address: Address, root: Path, format: str | None) -> None:
        self.label = str(root)
        self.dataset = address.dataset
        self.capabilities = Capabilities(
            copies_tables=False, required_fields=format == "avro", rest_seconds=_REST_SECONDS
        )
        self._path = root / address.dataset
        self._format = format
        self._wait_seconds = address.wait_seconds
        self._kept_loads = address.kept_loads

    def _locked(self, write: bool = False) -> AbstractContextManager[Folder]:
        return locked(self._path, self._format, write, self._wait_seconds)

    def read_source(self, source: str) -> StoredSource:
        with self._locked() as folder:
            known, entry = folder.manifest.tables, folder.manifest.sources.get(source, SourceEntry())
            owners = {name: known[name].source if name in known else None for name in folder.tables()}
            shadows = {
                id: table for id, table in entry.definitions.items() if is_shadow_id(id) and folder.has(table.name)
            }
        tables = {
            stream: table
            for stream, table in entry.definitions.items()
            if owners.get(table.name) == source and known[table.name].stream == stream
        }
        dropped = frozenset(entry.definitions.keys() - tables.keys() - shadows.keys())
        # The child tables of a dropped table are free to be made again.
        owners = {name: owner for name, owner in owners.items() if owner != source or known[name].stream not in dropped}
        return StoredSource(
            entry.revision, entry.state, entry.next_sequence, entry.facts, tables, owners, dropped, shadows
        )

    def commit(self, load: Load) -> dict[str, Written]:
        counts = None
        try:
            with self._locked(write=True) as folder:
                if (earlier := _counts_if_landed(folder, load)) is not None:
                    return earlier
                counts = _draft(folder, load)
                if up_to := trimming_to(load, self._kept_loads):
                    own_tables.trim_loads(folder, load.source, up_to)
                folder.commit()
                return counts
        except DestinationError:
            # An error after the manifest's swap leaves the load stored.
            with suppress(DestinationError), self._locked() as folder:
                if counts is not None and _counts_if_landed(folder, load) is not None:
                    return counts
            raise

    def keep_aside(self, load: Load) -> None:
        with self._locked(write=True) as folder:
            if bad_records.count(folder, load.source, BadRecordFilter(load_ids=[load.id])):
                return
            rows, source = bad_rows(load), folder.manifest.sources.setdefault(load.source, SourceEntry())
            bad_records.store(folder, load, rows)
            # A stopped run uses up a number and leaves the state alone.
            used = (pc.max(batch[SEQUENCE]).as_py() + 1 for batch in rows.batches() if len(batch))
            source.next_sequence = max([source.next_sequence, *used])
            folder.commit()

    def last_run(self, source: str, stream: str) -> list[Tally]:
        with self._locked() as folder:
            return own_tables.last_run(folder, source, stream)

    def scan(
        self, name: str, columns: Sequence[str] | None = None, after: int | None = None, current: bool = False
    ) -> Rows:
        with self._locked() as folder:
            return reading.scan(folder, name, columns, after, current)

    def locate(
        self, source: str, stream: str, tables: Mapping[int, str], keys: Sequence[Field], wanted: Rows
    ) -> list[Located]:
        with self._locked() as folder:
            return [row for table in tables.items() for row in reading.locate(folder, stream, *table, keys, wanted)]

    def count_rows(self, name: str) -> int:
        with self._locked() as folder:
            return reading.count_rows(folder, name)

    def count_live_rows(self, tables: Sequence[Table]) -> dict[str, int]:
        with self._locked() as folder:
            return {table.name: reading.count_live_rows(folder, table.name) for table in tables}

    def check(self, source: str) -> Iterator[Finding]:
        yield may_write(self._path)

    def count_earlier_rows(self, table: Table) -> int:
        with self._locked() as folder:
            return reading.count_earlier_rows(folder, table)

    def bad_records(self, source: str, which: BadRecordFilter, newest: int | None = None) -> Iterator[pa.RecordBatch]:
        with scratch_database() as scratch:
            # Through a copy, so that a slow reader holds no lock.
            with self._locked() as folder:
                scratch.register("files", Rows(BAD_RECORDS_SCHEMA, 0, lambda: bad_records.read(folder, source, which)))
                last = "" if newest is None else f" ORDER BY {SEQUENCE} DESC LIMIT {newest:d}"
                scratch.execute(f"CREATE TABLE found AS FROM files{last}")
            for batch in scratch.sql(f"FROM found ORDER BY {SEQUENCE}").to_arrow_reader(_ROWS_A_BATCH):
                yield batch.cast(BAD_RECORDS_SCHEMA)

    def count_bad_records(self, source: str, which: BadRecordFilter) -> list[BadRecordCount]:
        with self._locked() as folder:
            return bad_records.count(folder, source, which)

    def expire_bad_records(self, source: str, before: datetime, sparing: Sequence[BadRecordFilter] = ()) -> int:
        with self._locked(write=True) as folder:
            if removed := bad_records.expire(folder, source, before, sparing):
                folder.commit()
            return removed["kept"]

    def add_note(self, source: str, topic: str, text: str) -> None:
        with self._locked(write=True) as folder:
            own_tables.add_note(folder, source, topic, text)
            folder.commit()

    def notes(self, source: str, topic: str, newest: int = 1) -> list[str]:
        with self._locked() as folder:
            return list(islice(own_tables.notes(folder, source, topic), newest))


def _draft(folder: Folder, load: Load) -> dict[str, Written]:
    """Write the load's files and change the manifest in memory, which leaves only the commit itself."""
    source = folder.manifest.sources.setdefault(load.source, SourceEntry())
    if source.revision != load.revision:
        raise DestinationError(OTHER_RUN)
    old_logs.migrate(folder, load)
    for shadow in load.dropped:
        folder.empty(shadow.name)
        del folder.manifest.tables[shadow.name], source.definitions[shadow.stream]
    added, counts, changed, erased = bad_rows(load), {}, [], []
    kept = bad_records.kept(folder, load, added)
    with scratch_database() as scratch:
        for part in load.tables:
            started = time.monotonic()
            writer = FileTableWriter(folder, scratch, load, part)
            changed.append(writer.write(kept_of(part, kept)))
            source.definitions[part.table.stream] = part.table
            erased += erasure.of_deleted_keys(folder, load, part, writer.changes, added)
            size = folder.manifest.tables[part.table.name].rows
            for rows in part.streams:
                written = writer.written[rows.stream]
                counts[rows.id] = Written(written, rows.count - written, size, time.monotonic() - started)
    bad_records.store(folder, load, added, changed)
    erased += (id for part in load.tables for id in erasure.of_keys_without_rows(folder, load, part))
    erasure.erase(folder, erased)
    own_tables.add_load(folder, load, load.tallies_with(counts))
    source.revision, source.state, source.facts = load.revision + 1, load.state, load.facts
    source.next_sequence = max(source.next_sequence, load.next_sequence)
    return counts


def _counts_if_landed(folder: Folder, load: Load) -> dict[str, Written] | None:
    is_behind = folder.manifest.sources.get(load.source, SourceEntry()).revision > load.revision
    tallies = own_tables.landed(folder, load) if is_behind else None
    return None if tallies is None else load.counts_in(tallies)
