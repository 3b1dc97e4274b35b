"""A verification. The source is read as a sync would read it anew, and that load is compared instead of committed."""

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import ConfigError, DestinationError, SourceError, TapgateError
from tapgate.core.load import Load, TableLoad
from tapgate.core.report import Observer, RunReport
from tapgate.core.settings import CheckpointSettings, Contract, LoadSettings, Mode, StreamSettings
from tapgate.core.stored import tables_of
from tapgate.destinations.base import Destination
from tapgate.destinations.changes import TableChanges
from tapgate.pipeline.bookmarks import parse_state
from tapgate.pipeline.earlier_rows import refusal_to_drop
from tapgate.pipeline.sync import all_selected, source_lock, sync_source
from tapgate.pipeline.verify import unsynced
from tapgate.pipeline.verify.comparison import Differences
from tapgate.pipeline.verify.repair import Repair, repair_of, table_load
from tapgate.pipeline.verify.report import SAMPLES, StreamVerification, Verification
from tapgate.pipeline.verify.table import TableComparison, TableRows
from tapgate.singer.messages import bookmarks_of
from tapgate.singer.selection import Selection
from tapgate.sources.base import Reader
from tapgate.sources.files.source import FilesSource

_NO_CHECKPOINTS = CheckpointSettings(rows=sys.maxsize, seconds=float("inf"))
_FLUSH_SECONDS = 0.6  # under `synchronous_commit = off`, Postgres may show a commit for so long before its log does


def verify_source(
    reader: Reader,
    selection: Selection,
    destination: Destination,
    source: str,
    settings: LoadSettings,
    observer: Observer,
    streams: Collection[str] | None = None,
    repair: bool = False,
) -> Verification:
    started = time.monotonic()
    with source_lock(reader.work_folder, source, observer):
        verifier = Verifier(reader, selection, destination, source, settings, observer)
        verifier.compare(list(selection.streams if streams is None else streams))
        if repair:
            verifier.repair()
    return Verification(source, verifier.results, time.monotonic() - started)


class Verifier:
    def __init__(
        self,
        reader: Reader,
        selection: Selection,
        destination: Destination,
        source: str,
        settings: LoadSettings,
        observer: Observer,
    ) -> None:
        self.results: dict[str, StreamVerification] = {}
        self._reader = reader
        self._selection = selection
        self._destination = destination
        self._source = source
        self._settings = settings
        self._observer = observer
        self._stored = destination.read_source(source)
        self._next_sequence = self._stored.next_sequence
        self._found: list[tuple[TableComparison, Differences]] = []
        self._read_at = 0.0
        self._next_sync: list[TableLoad] | None = None

    def compare(self, streams: list[str]) -> None:
        self.results = {stream: StreamVerification(stream, error=self._why_not(stream)) for stream in streams}
        if not (streams := [stream for stream in streams if not self.results[stream].error]):
            return
        whole = {id: _read_whole(self._settings.of(id)) for id in streams}
        selected = {
            id: replace(stream, replication="full_table") if self._needs_other_method(id) else stream
            for id, stream in self._selection.streams.items()
        }
        report, load = self._rehearse(replace(self._selection, streams=selected), whole, streams)
        self._read_at = time.monotonic()
        for stream in streams:
            self._note_outcome(self.results[stream], report, load)
        if load:
            self._next_sequence = load.next_sequence
            for part in load.tables:
                self._compare_table(part, load)
        if self._destination.read_source(self._source).revision != self._stored.revision:
            raise DestinationError(f"Another run loaded {self._source} while it was being verified. Run again.")

    def _why_not(self, stream: str) -> TapgateError | None:
        if stream not in self._selection.streams:
            return ConfigError(f"Stream {stream!r} is no longer among the selected streams. Reload the definitions.")
        if tables_of(self._stored, stream) or self._destination.last_run(self._source, stream):
            return None
        return ConfigError(f"Stream {stream!r} has not been loaded yet. Sync it first.")

    def _needs_other_method(self, stream: str) -> bool:
        """A tap's incremental stream starts from the beginning without its bookmark, and may know no other way."""
        return self._selection.kind != "tap" or self._selection.streams[stream].replication == "log_based"

    def _rehearse(
        self, selection: Selection, own: dict[str, StreamSettings], streams: list[str]
    ) -> tuple[RunReport, Load | None]:
        """Read those streams under their `own` settings, and give the one load that would be committed."""
        settings = replace(self._settings, streams={**self._settings.streams, **own}, checkpoint=_NO_CHECKPOINTS)
        loads: list[Load] = []
        reader, destination, observer = self._reader, self._destination, self._observer
        report = sync_source(
            reader,
            selection,
            destination,
            self._source,
            settings,
            observer,
            streams,
            dry_run=True,
            on_load=loads.append,
        )
        return report, loads[-1] if loads else None

    def _note_outcome(self, result: StreamVerification, report: RunReport, load: Load | None) -> None:
        read, stream = report.streams[result.stream], result.stream
        result.source_rows = result.kept_aside = read.kept_aside
        if not (load and read.finished) or read.failure:
            result.error = read.error or report.error
        elif load.facts.key_hashes.get(stream) != self._stored.facts.key_hashes.get(stream):
            result.error = ConfigError(
                f"Stream {stream!r}: its keys were stored with another HASH or `key`, or with none, so they cannot be "
                "compared. Put that back, or sync with --full-refresh."
            )
        elif tables_of(self._stored, stream) and not any(_is_read_whole(part, stream) for part in load.tables):
            result.error = SourceError(
                f"Stream {stream!r}: the source sent nothing of it, not even a SCHEMA, so there is nothing to compare "
                "its table with. Check the tap's `config`."
            )

    def _compare_table(self, part: TableLoad, load: Load) -> None:
        streams = [rows.stream for rows in part.streams if rows.stream in self.results]
        if not (streams := [stream for stream in streams if not self.results[stream].error]):
            return
        changes, stored = TableChanges(part, load.run_sequence), TableRows.stored(part, self._destination)
        for stream in streams:
            settings, result = self._settings.of(stream), self.results[stream]
            table = TableComparison(stream, settings, part, changes, stored, self._destination.capabilities)
            every = table.differences(load)
            found = self._without_unsynced(every, table) if every.count else every
            result.source_rows += table.expected.count
            result.stored_rows += table.stored.count
            result.missing += found.missing.count
            result.extra += found.extra.count
            result.different += found.different.count
            result.changed += every.count - found.count
            for sample in table.samples(found):
                if sum(other.kind == sample.kind for other in result.samples) < SAMPLES:
                    result.samples.append(sample._replace(row=self._reader.redact(sample.row)))
            if found.count:
                self._found.append((table, found))

    def _without_unsynced(self, found: Differences, table: TableComparison) -> Differences:
        selected, kind = self._selection.streams[table.stream], self._selection.kind
        if isinstance(self._reader, FilesSource):
            files = self._reader.unsynced(table.stream, self._stored.state)
            return unsynced.without_rows_in(found, table, files) if files else found
        if selected.replication == "log_based" and kind == "database":
            return unsynced.without_logged(found, table, self._logged_changes())
        if selected.replication_key and not table.settings.replaces:
            names = all_selected(self._selection, self._settings)
            for name, mark in (bookmarks_of(parse_state(self._stored.state)) or {}).items():
                if table.stream in names.ids_named(name):
                    return unsynced.without_newer(found, table, selected.replication_key, mark)
        return found

    def _logged_changes(self) -> list[TableLoad]:
        """Read the log from the last sync until now, which is after the tables were read. Its position stays."""
        if self._next_sync is None:
            time.sleep(max(0, self._read_at + _FLUSH_SECONDS - time.monotonic()))
            logged = [id for id, stream in self._selection.streams.items() if stream.replication == "log_based"]
            own = {id: replace(self._settings.of(id), contract=_lenient(self._settings.of(id))) for id in logged}
            report, load = self._rehearse(self._selection, own, logged)
            self._next_sync = list(load.tables) if load else []
            if not all(report.streams[id].finished for id in logged):
                self._observer.warning(
                    f"Rows that changed since the last sync may count as differences. {report.error}"
                )
        return self._next_sync

    def repair(self) -> None:
        """Write the rows that differ, in one commit. Those that changed since the last sync are left to the next."""
        for table, found in self._found:
            self.results[table.stream].error = self.results[table.stream].error or self._why_no_repair(table, found)
        by_table: dict[str, list[Repair]] = defaultdict(list)
        for table, found in self._found:
            if not self.results[table.stream].error:
                by_table[table.part.table.name].append(repair_of(table, found))
        if not by_table:
            return
        stored, sequences = self._stored, itertools.count(self._next_sequence)
        parts = [table_load(repairs, sequences, stored.next_sequence) for repairs in by_table.values()]
        load = Load(
            self._source,
            stored.revision,
            stored.state,
            stored.facts,
            next(sequences),
            run_sequence=stored.next_sequence,
            tables=parts,
        )
        self._destination.commit(load)
        for rows in load.streams:
            self.results[rows.stream].is_repaired = True

    def _why_no_repair(self, table: TableComparison, found: Differences) -> TapgateError | None:
        stream = table.stream
        if not table.part.before and not tables_of(self._stored, stream):
            return ConfigError(f"Stream {stream!r} has no table to repair. Sync it, which fills a new one.")
        if refusal := refusal_to_drop(stream, table.settings, self._stored, self._destination):
            return refusal
        if found.keys or not found.missing.count:
            return None
        which = BadRecordFilter(streams=[stream], actions=["discarded"], statuses=["kept"])
        kept = sum(count.records for count in self._destination.count_bad_records(self._source, which))
        if kept <= self.results[stream].kept_aside:
            return None
        return ConfigError(
            f"Stream {stream!r} has no keys, and bad records that may be among its missing rows, so a later replay "
            "could double them. Replay or dismiss them, and repair again."
        )


def _is_read_whole(part: TableLoad, stream: str) -> bool:
    is_its = any(rows.stream == stream for rows in part.streams)
    return is_its and (part.is_swapped or stream in part.swapped_streams)


def _read_whole(settings: StreamSettings) -> StreamSettings:
    key_scope = "table" if settings.write == "append" else settings.key_scope  # appended rows never move
    return replace(settings, write="replace", contract=_lenient(settings), key_scope=key_scope)


def _lenient(settings: StreamSettings) -> Contract:
    """Give the contract that sorts records as the stream's does, but neither stops nor fails the read."""
    stopping = {what: Mode.DISCARD for what, mode in settings.contract.modes.items() if mode is Mode.RAISE}
    return replace(settings.contract, max_bad=None, **stopping)  # type: ignore[arg-type]
