"""A run: one source's messages, from the stored state to the last commit."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tapgate.core.bad_records import STAGED_BAD_RECORDS, BadRecord, bad_record_batch
from tapgate.core.errors import ConfigError, ContractError, SourceError, TapgateError
from tapgate.core.load import Load, new_load_id
from tapgate.core.report import Breach, RunReport, Sample
from tapgate.core.stored import StoredSource
from tapgate.pipeline import committing
from tapgate.pipeline.bookmarks import BLOCKED, UNCHANGED, Bookkeeper, dump_state, parse_state
from tapgate.pipeline.buffer import Block, Buffer
from tapgate.pipeline.facts import Facts, swapped_streams
from tapgate.pipeline.failures import failure_of
from tapgate.pipeline.intake import Intake
from tapgate.pipeline.mask_history import MaskHistory
from tapgate.pipeline.parts import Moment, note_commit, parts_of, table_loads
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import StagedBatch, Staging
from tapgate.pipeline.stream import ContractStop, StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.singer.messages import State
from tapgate.transforms.logs import LogFilter

_UNREADABLE_A_BATCH = 1000


class Run:
    def __init__(self, plan: RunPlan, stored: StoredSource) -> None:
        self._plan = plan
        self._id = new_load_id()
        self._report = RunReport(plan.source)
        self._staging = Staging()
        self._saved_facts = stored.facts
        self._history = MaskHistory(plan, stored)
        self._history.catch_up(self._staging)
        self._stored = stored = self._history.stored
        self._registry = StreamRegistry(plan, stored, self._staging)
        self._books = Bookkeeper(plan.source, self._registry, plan.settings, parse_state(stored.state))
        self._intake = Intake(
            self._registry, self, stored.next_sequence, plan.limits, plan.folder, plan.observer, plan.redact
        )
        self._acknowledge: Callable[[str], None] = lambda _: None
        self._revision = stored.revision
        self._facts = Facts(self._registry, self._history)
        self._committed_sequence = stored.next_sequence
        self._told_of_waiting = False
        self._state: State | None = None  # the last one sealed
        self._state_is_new = False
        self._unreadable_lines: list[BadRecord] = []
        self._open_unreadable_lines: list[StagedBatch] = []
        self._sealed_unreadable_lines: list[StagedBatch] = []
        self._began = datetime.now(UTC)
        self._started = time.monotonic()
        self._last_checkpoint = (0, self._started)

    def execute(self, blocks: Iterable[Block], acknowledge: Callable[[str], None]) -> RunReport:
        settings = self._plan.settings
        self._acknowledge = acknowledge
        # The buffer comes before the masks, so what they hide must not reach the disk.
        self._buffer = Buffer(blocks, settings.buffer_megabytes * 2**20, may_spill=not settings.hides_values)
        with closing(self._staging), closing(self._buffer):
            try:
                try:
                    self._read_and_commit(self._buffer)
                except ContractStop as stop:
                    self._stop(stop.record)
            except TapgateError as error:
                message = self._plan.redact(str(error))
                if isinstance(error, SourceError):  # it may quote the tap's log
                    message = LogFilter(settings, self._plan.observer).filtered(message)
                self._report.error = type(error)(message)
        return self._finish_report()

    def _read_and_commit(self, blocks: Iterable[Block]) -> None:
        try:
            self._intake.read(blocks)
        except SourceError:
            self._intake.drain(only_to_state=True)
            if not self._objection():
                self._commit(Moment.CHECKPOINT)
            raise
        self._intake.drain()
        if objection := self._objection():
            self._remember_hidden_fields(stores=False)
            raise ConfigError(objection)
        for loader in self._registry.every_loader():
            loader.finish()
        self._registry.warn_of_unused_columns()
        self._seal(self._registry.every_loader())
        unreadable_lines = self._report.unreadable_lines + sum(
            staged.num_rows for staged in self._sealed_unreadable_lines
        )
        failure = failure_of(self._plan, self._registry.loaders.values(), unreadable_lines)
        swapped = self._commit(Moment.TOO_MANY_BAD if failure else Moment.SUCCESS)
        if failure:
            raise failure
        self._history.check_swapped(swapped)
        self._expire_bad_records()

    def _objection(self) -> str | None:
        registry = self._registry
        return registry.hidden.objection(registry.loaders, registry.skipped, self._state and self._state.value)

    def _remember_hidden_fields(self, stores: bool) -> None:
        """For a run that stores no rows. The next one may have a catalog that no longer shows a vanished field."""
        facts = self._facts.with_hidden_fields(self._registry.every_loader(), swapped=(), stores=stores)
        if facts.hidden != self._saved_facts.hidden and not self._plan.dry_run:
            state = dump_state(self._books.committed)
            self._plan.destination.commit(
                Load(self._plan.source, self._revision, state, facts, self._committed_sequence)
            )
            self._revision += 1

    def _expire_bad_records(self) -> None:
        days = self._plan.settings.retention_days
        if days is None or self._plan.dry_run:
            return
        before = min(datetime.now(UTC) - timedelta(days=days), self._began)
        if kept := self._plan.destination.expire_bad_records(self._plan.source, before):
            self._plan.warn(f"Bad records deleted past `retention_days: {days:g}` without being replayed: {kept:,}.")

    def add_unreadable_line(self, record: BadRecord) -> None:
        self._unreadable_lines.append(record)
        if len(self._unreadable_lines) >= _UNREADABLE_A_BATCH or len(record.record) > 2**16:
            self._stage_unreadable_lines()

    def _stage_unreadable_lines(self) -> None:
        if self._unreadable_lines:
            self._open_unreadable_lines.append(self._staging.keep(bad_record_batch(self._unreadable_lines)))
            self._unreadable_lines = []

    def seal(self, state: State, loaders: Iterable[StreamLoader]) -> None:
        self._state, self._state_is_new = state, True
        self._seal(loaders)

    def _seal(self, loaders: Iterable[StreamLoader]) -> None:
        for loader in loaders:
            loader.seal()
        self._stage_unreadable_lines()
        self._sealed_unreadable_lines += self._open_unreadable_lines
        self._open_unreadable_lines = []

    def is_checkpoint_due(self, records: int) -> bool:
        every, (records_then, then) = self._plan.settings.checkpoint, self._last_checkpoint
        seconds = time.monotonic() - then
        is_due = records - records_then >= every.rows or seconds >= every.seconds
        is_allowed = seconds >= self._plan.destination.capabilities.checkpoint_seconds
        return is_due and is_allowed and not self._plan.settings.can_stop

    def checkpoint(self) -> None:
        if not (objection := self._objection()):
            with self._buffer.filling():
                self._commit(Moment.CHECKPOINT)
        elif not self._told_of_waiting:
            self._told_of_waiting = True
            self._plan.observer.info(f"Checkpoints wait for later messages to settle this: {objection}")
        self._last_checkpoint = (self._intake.records, time.monotonic())

    def _commit(self, moment: Moment) -> set[str]:
        """Return the streams whose rows were swapped."""
        ready = loaders = self._registry.every_loader()
        waiting = {loader.plan.id for loader in loaders if loader.held and moment is not Moment.SUCCESS}
        state = self._state_to_commit(moment, waiting)
        if moment is Moment.CHECKPOINT:
            # A stream that is read again leaves all its tables at once.
            again = {each.head for each in loaders if each.sealed.table and each.shape.ground.is_read_again}
            ready = [each for each in loaders if (each.sealed.table or each.head in again) and not each.held]
            if state is BLOCKED or (state is UNCHANGED and not ready and not self._sealed_unreadable_lines):
                return set()
        moves = state is not BLOCKED and state is not UNCHANGED
        sequences = range(self._stored.next_sequence, self._intake.next_sequence)
        parts = parts_of(ready, moment, sequences)
        bad = list(self._sealed_unreadable_lines)
        bad += (staged for loader in ready for staged in committing.bad_records(loader, moment, self._staging))
        load = Load(
            self._plan.source,
            self._revision,
            dump_state(state if moves else self._books.committed),
            self._facts.for_commit(moment, ready, parts),
            self._intake.next_sequence,
            self._id,
            self._stored.next_sequence,
            table_loads(parts.values(), self._staging),
            self._staging.rows(bad, STAGED_BAD_RECORDS),
            committing.tallies(ready, moment, self._plan.redact),
        )
        counts = committing.rehearsed(load) if self._plan.dry_run else self._plan.destination.commit(load)

        self._revision += 1
        self._facts.current = self._saved_facts = load.facts
        self._committed_sequence = load.next_sequence
        self._report.load_ids.append(load.id)
        self._report.unreadable_lines += sum(staged.num_rows for staged in self._sealed_unreadable_lines)
        self._sealed_unreadable_lines = []
        note_commit(parts.values(), load.tables)
        for loader in ready:
            tally = committing.tally([loader], moment, self._plan.redact)
            committing.settle(loader, tally, parts.get(loader), counts.get(loader.id))
        if not any(loader.sealed.rows or loader.sealed.bad_records for loader in loaders):
            self._staging.close()
        if moves:
            is_news = self._state_is_new or state != self._books.committed
            self._books.committed, self._state_is_new = state, False
            if is_news and self._state and not self._plan.dry_run:
                self._acknowledge(load.state or "null")
        return swapped_streams(parts)

    def _state_to_commit(self, moment: Moment, waiting: set[str]) -> Any:
        if self._state:
            state = self._books.committable(self._state.value, waiting, complete=moment is not Moment.CHECKPOINT)
            return UNCHANGED if state == self._books.committed and not self._state_is_new else state
        return BLOCKED if moment is Moment.CHECKPOINT else self._books.at_end_without_state(waiting)

    def _stop(self, record: BadRecord) -> None:
        cause = record.violations[0]
        self._registry.loaders[record.stream or ""].seen += 1  # its batch was not counted yet
        objection = self._objection()
        self._remember_hidden_fields(stores=not objection)
        if objection:
            raise ContractError(
                f"Stream {record.stream!r} broke `{cause.reason}: {cause.mode}` at `{cause.field}`. The run stopped "
                f"and loaded nothing, and the record is not kept, as it may hold hidden values. {objection}"
            )
        # The run leaves no trace, so the record takes its first number: any later write of its key supersedes it.
        batch = bad_record_batch([replace(record, sequence=self._stored.next_sequence)])
        rows = self._staging.rows([batch], STAGED_BAD_RECORDS)
        load = Load(self._plan.source, self._revision, None, self._stored.facts, 0, self._id, bad_records=rows)
        if not self._plan.dry_run:
            self._plan.destination.keep_aside(load)

        report = self._registry.loaders[record.stream or ""].report
        report.read = report.kept_aside = 1
        breach = Breach(self._plan.redact(cause.field), cause.reason, cause.keyword)
        report.breaches[breach], report.samples[breach] = 1, [Sample(record.key, str(cause))]
        report.failure = self._plan.redact(f"Stream {record.stream!r} broke `{cause.reason}: {cause.mode}`: {cause}.")
        self._report.stopped = True
        self._report.load_ids.append(load.id)
        if self._plan.dry_run:
            raise ContractError(f"{report.failure} A sync would stop here. Mend the source, or choose another mode.")
        raise ContractError(
            f"{report.failure} The run stopped and loaded nothing; the record is in "
            f"{self._plan.destination.dataset}._tapgate_bad_records. Mend it at the source, or choose another mode."
        )

    def _finish_report(self) -> RunReport:
        bookmarks = self._books.by_stream()
        for stream, loader in self._registry.loaders.items():
            report = committing.finish_report(loader, self._stored, self._plan.redact)
            self._report.streams[stream] = report
            report.bookmark = self._plan.redact(bookmarks[stream]) if stream in bookmarks else None
        for stream, count in self._intake.left_out.items():
            self._plan.observer.info(
                f"{stream}: not selected for this run, so {count:,} of the tap's messages were skipped"
            )
        committed = self._report.unreadable_lines + sum(report.read for report in self._report.streams.values())
        if self._report.error and not self._plan.dry_run and (dropped := self._intake.records - committed):
            self._plan.warn(f"Records read but not committed, which the tap must send again: {dropped:,}.")
        self._report.seconds = time.monotonic() - self._started
        return self._report
