"""A load, as files and a new manifest."""

import time

from tapgate.core.errors import DestinationError
from tapgate.core.load import Load, Written
from tapgate.destinations.bad_records import bad_rows, kept_of
from tapgate.destinations.base import OTHER_RUN
from tapgate.destinations.files import bad_records, own_tables
from tapgate.destinations.files.folder import Folder
from tapgate.destinations.files.manifest import SourceEntry
from tapgate.destinations.files.table_writer import TableWriter
from tapgate.destinations.scratch import scratch_database


def draft(folder: Folder, load: Load) -> dict[str, Written]:
    """All but the commit itself."""
    source = folder.manifest.sources.setdefault(load.source, SourceEntry())
    if source.revision != load.revision:
        raise DestinationError(OTHER_RUN)
    added, counts, changed = bad_rows(load), {}, []
    kept = bad_records.kept(folder, load, added)
    with scratch_database() as scratch:
        for part in load.tables:
            started = time.monotonic()
            writer = TableWriter(folder, scratch, load, part)
            changed.append(writer.write(kept_of(part, kept)))
            source.definitions[part.table.stream] = part.table
            entry = folder.manifest.tables[part.table.name]
            size = None if entry.change_log and not part.is_swapped else entry.rows  # a log would have to be read
            for rows in part.streams:
                written = writer.changes.written[rows.stream]
                counts[rows.id] = Written(written, rows.count - written, size, time.monotonic() - started)
    bad_records.store(folder, load, added, changed)
    own_tables.add_load(folder, load, load.tallies_with(counts))
    source.revision, source.state, source.facts = load.revision + 1, load.state, load.facts
    source.next_sequence = max(source.next_sequence, load.next_sequence)
    return counts


def counts_if_landed(folder: Folder, load: Load) -> dict[str, Written] | None:
    is_behind = folder.manifest.sources.get(load.source, SourceEntry()).revision > load.revision
    tallies = own_tables.landed(folder, load) if is_behind else None
    return None if tallies is None else load.counts_in(tallies)
