"""A run: one source's messages, from the stored state to the last commit."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from tapgate.loading import committing
from tapgate.loading.bookmarks import BLOCKED, UNCHANGED, Bookkeeper, dump_state, parse_state
from tapgate.loading.buffer import Block, Buffer
from tapgate.loading.intake import Intake
from tapgate.loading.mask_history import MaskHistory
from tapgate.loading.parts import Moment, note_commit, parts_of, table_loads
from tapgate.loading.plan import RunPlan
from tapgate.loading.roster import Roster
from tapgate.loading.staging import Parcel, Staging
from tapgate.loading.stream import ContractStop, StreamLoader
from tapgate.model.bad_records import STAGED_BAD_RECORDS, BadRecord, bad_record_batch
from tapgate.model.errors import ConfigError, ContractError, SourceError, TapgateError
from tapgate.model.load import Load, new_load_id
from tapgate.model.report import Breach, RunReport, Sample
from tapgate.model.stored import HiddenFields, SourceFacts, StoredSource
from tapgate.singer.messages import State
from tapgate.transforms.logs import LogFilter

_STRAYS_A_BATCH = 1000


class Run:
    def __init__(self, plan: RunPlan, stored: StoredSource) -> None:
        self._plan = plan
        self._id = new_load_id()
        self._report = RunReport(plan.source)
        self._staging = Staging()
        self._history = MaskHistory(plan, stored)
        self._history.catch_up(self._staging)
        self._stored = stored = self._history.stored
        self._roster = Roster(plan, stored, self._staging)
        self._books = Bookkeeper(plan.source, self._roster, plan.settings, parse_state(stored.state))
        self._intake = Intake(
            self._roster, self, stored.next_sequence, plan.limits, plan.folder, plan.observer, plan.redact
        )
        self._acknowledge: Callable[[str], None] = lambda _: None
        self._revision = stored.revision
        self._committed_facts, self._committed_sequence = stored.facts, stored.next_sequence
        self._told_of_waiting = False
        self._homes: dict[str, str | None] = dict(stored.facts.routed_to)
        self._state: State | None = None  # the last one sealed
        self._state_is_new = False
        self._strays: list[BadRecord] = []
        self._open_strays: list[Parcel] = []
        self._sealed_strays: list[Parcel] = []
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
        for loader in self._roster.every_loader():
            loader.finish()
        self._roster.warn_of_unused_columns()
        self._seal(self._roster.every_loader())
        failures = self._too_many_bad()
        step = "mend the source or raise `max_bad`" if failures else "mend the source or its settings"
        failures += self._only_bad()
        swapped = self._commit(Moment.TOO_MANY_BAD if failures else Moment.SUCCESS)
        if failures and self._plan.dry_run:
            raise ContractError(f"{' '.join(failures)} A sync would fail. {step[0].upper()}{step[1:]}.")
        if failures:
            raise ContractError(
                f"{' '.join(failures)} The good rows are loaded, but no table was swapped and no version activated. "
                f"See {self._plan.destination.dataset}._tapgate_bad_records, then {step}."
            )
        self._history.check_swapped(swapped)
        self._expire_bad_records()

    def _objection(self) -> str | None:
        roster = self._roster
        return roster.hidden.objection(roster.loaders, roster.skipped, self._state and self._state.value)

    def _remember_hidden_fields(self, stores: bool) -> None:
        """For a run that stores no rows. The next one may have a catalog that no longer shows a vanished field."""
        facts = self._with_hidden_fields(self._committed_facts, self._roster.every_loader(), swapped=(), stores=stores)
        if facts != self._committed_facts and not self._plan.dry_run:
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

    def add_stray(self, record: BadRecord) -> None:
        self._strays.append(record)
        if len(self._strays) >= _STRAYS_A_BATCH or len(record.record) > 2**16:
            self._stage_strays()

    def _stage_strays(self) -> None:
        if self._strays:
            self._open_strays.append(self._staging.keep(bad_record_batch(self._strays)))
            self._strays = []

    def seal(self, state: State, loaders: Iterable[StreamLoader]) -> None:
        self._state, self._state_is_new = state, True
        self._seal(loaders)

    def _seal(self, loaders: Iterable[StreamLoader]) -> None:
        for loader in loaders:
            loader.seal()
        self._stage_strays()
        self._sealed_strays += self._open_strays
        self._open_strays = []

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

    def _too_many_bad(self) -> list[str]:
        failures = []
        read = strays = self._report.stray + sum(parcel.num_rows for parcel in self._sealed_strays)
        for stream, loader in self._roster.loaders.items():
            report, family = loader.report, loader.family
            its_bad = sum(each.report.bad + each.sealed.kept_aside + each.sealed.trimmed for each in family)
            its_read = sum(each.report.read + each.sealed.read for each in family)
            read += its_read
            if (limit := report.contract.max_bad) and limit.exceeded(its_bad, its_read):
                report.failure = (
                    f"Stream {stream!r}: {its_bad:,} of {its_read:,} records are bad, past `max_bad: {limit}`."
                )
                failures.append(report.failure)
        if (limit := self._plan.settings.defaults.contract.max_bad) and limit.exceeded(strays, read):
            failures.append(f"{strays:,} of {read:,} lines are not messages, past `max_bad: {limit}`.")
        return failures

    def _only_bad(self) -> list[str]:
        """Say which tables would be emptied because no record of theirs could be loaded."""
        failures = []
        for stream, loader in self._roster.loaders.items():
            family = loader.family
            removes = any(each.stored and each.stored.loaded and each.removes_rows for each in family)
            read = sum(each.report.read + each.sealed.read for each in family)
            kept_aside = sum(each.report.kept_aside + each.sealed.kept_aside for each in family)
            if removes and read and kept_aside == read and not loader.report.failure:
                loader.report.failure = f"Stream {stream!r}: all its records are bad ({read:,}), so its old rows stay."
                failures.append(loader.report.failure)
        return failures

    def _commit(self, moment: Moment) -> set[str]:
        """Return the streams whose rows were swapped."""
        ready = loaders = self._roster.every_loader()
        waiting = {loader.plan.id for loader in loaders if loader.held and moment is not Moment.SUCCESS}
        state = self._state_to_commit(moment, waiting)
        if moment is Moment.CHECKPOINT:
            # A stream that is read again leaves all its tables at once.
            again = {each.head for each in loaders if each.sealed.table and each.shape.ground.is_read_again}
            ready = [each for each in loaders if (each.sealed.table or each.head in again) and not each.held]
            if state is BLOCKED or (state is UNCHANGED and not ready and not self._sealed_strays):
                return set()
        moves = state is not BLOCKED and state is not UNCHANGED
        sequences = range(self._stored.next_sequence, self._intake.next_sequence)
        parts = parts_of(ready, moment, sequences)
        swapped = {loader.plan.id for loader, part in parts.items() if part.swap}
        bad = list(self._sealed_strays)
        bad += (parcel for loader in ready for parcel in committing.bad_records(loader, moment, self._staging))
        load = Load(
            self._plan.source,
            self._revision,
            dump_state(state if moves else self._books.committed),
            self._with_hidden_fields(self._facts(moment, ready, parts), ready, swapped, stores=True),
            self._intake.next_sequence,
            self._id,
            self._stored.next_sequence,
            table_loads(parts.values(), self._staging),
            self._staging.rows(bad, STAGED_BAD_RECORDS),
            committing.tallies(ready, moment, self._plan.redact),
        )
        counts = committing.rehearsed(load) if self._plan.dry_run else self._plan.destination.commit(load)

        self._revision += 1
        self._committed_facts, self._committed_sequence = load.facts, load.next_sequence
        self._report.load_ids.append(load.id)
        self._report.stray += sum(parcel.num_rows for parcel in self._sealed_strays)
        self._sealed_strays = []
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
        return swapped

    def _state_to_commit(self, moment: Moment, waiting: set[str]) -> Any:
        if self._state:
            state = self._books.committable(self._state.value, waiting, complete=moment is not Moment.CHECKPOINT)
            return UNCHANGED if state == self._books.committed and not self._state_is_new else state
        return BLOCKED if moment is Moment.CHECKPOINT else self._books.at_end_without_state(waiting)

    def _facts(self, moment: Moment, ready: list[StreamLoader], with_parts: Collection[StreamLoader]) -> SourceFacts:
        streams = self._roster.loaders.values()
        landing = [loader for loader in streams if moment is Moment.SUCCESS or not loader.held]
        for loader in ready:
            if loader in with_parts or (loader.route.is_by_record and loader in landing):
                self._homes[loader.plan.id] = loader.head.home
        key_hashes = self._stored.facts.key_hashes | {loader.plan.id: loader.key_hash for loader in landing}
        facts = msgspec.structs.replace(
            self._committed_facts,
            key_hashes={stream: key_hash for stream, key_hash in key_hashes.items() if key_hash},
            routed_to={stream: home for stream, home in self._homes.items() if home is not None},
        )
        lineup = self._plan.lineup
        if not any(plan.range for plan in lineup.plans.values()):
            facts = msgspec.structs.replace(facts, unfinished=moment is Moment.CHECKPOINT)
        if moment is not Moment.SUCCESS or facts.settled or not with_parts:
            return facts
        expected = tuple(stream for stream in lineup.selected if stream not in lineup.plans)
        return msgspec.structs.replace(facts, settled=True, expected=expected)

    def _with_hidden_fields(
        self, facts: SourceFacts, loaders: Iterable[StreamLoader], swapped: Collection[str], stores: bool
    ) -> SourceFacts:
        hidden, masks = dict(facts.hidden), dict(facts.masks)
        for head in {loader.head for loader in loaders if loader.head.spoke or loader.head.seen}:
            stream, known = head.plan.id, hidden.pop(head.plan.id, HiddenFields())
            rules = self._history.rules_after(stream, stream in swapped)
            if not (stores and (head.seen or stream in swapped)):
                rules = known.rules | rules  # what a mask hid stays so until records come without it
            if rules:
                hidden[stream] = msgspec.structs.replace(self._roster.hidden.watch(stream).memory(), rules=rules)
            if stores and head.seen:
                masks.pop(stream, None)
        return msgspec.structs.replace(facts, hidden=hidden, masks=masks)

    def _stop(self, record: BadRecord) -> None:
        cause = record.violations[0]
        self._roster.loaders[record.stream or ""].seen += 1  # its batch was not counted yet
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

        report = self._roster.loaders[record.stream or ""].report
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
        for stream, loader in self._roster.loaders.items():
            report = committing.finish_report(loader, self._stored, self._plan.redact)
            self._report.streams[stream] = report
            report.bookmark = self._plan.redact(bookmarks[stream]) if stream in bookmarks else None
        for stream, count in self._intake.left_out.items():
            self._plan.observer.info(
                f"{stream}: not selected for this run, so {count:,} of the tap's messages were skipped"
            )
        committed = self._report.stray + sum(report.read for report in self._report.streams.values())
        if self._report.error and not self._plan.dry_run and (dropped := self._intake.records - committed):
            self._plan.warn(f"Records read but not committed, which the tap must send again: {dropped:,}.")
        self._report.seconds = time.monotonic() - self._started
        return self._report
