"""A contract that has failed stays failed, until its bad records are replayed, superseded or dismissed.

The source's facts say which runs failed, and the status of those runs' bad records says whether that still holds.
So nothing that mends a record has to know of failures, and a source that has none is asked nothing more.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from itertools import chain

import msgspec
import pyarrow as pa

from tapgate.core.bad_records import STAGED_BAD_RECORDS, UNREAD, BadRecordFilter
from tapgate.core.errors import ContractError, DestinationError
from tapgate.core.load import SEQUENCE, Load
from tapgate.core.report import RunReport, StandingFailure
from tapgate.core.settings import MaxBad
from tapgate.core.stored import NO_STREAM, ContractHistory, FailedRuns, SourceFacts, StoredSource
from tapgate.destinations.base import Destination
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream import Status, StreamLoader
from tapgate.pipeline.table import TableLoader

_COUNTED = ("trimmed", "discarded")  # the actions that count against `max_bad`
_LAST = 2**63 - 1
# A record is the same wherever it moves to. A line whose text is left out has only its file to tell it by.
_PLACE_IN_FILE = re.compile(
    r'"_sdc_source_file": ?"(?:[^"\\]|\\.)*"|"_sdc_source_lineno": ?\d+'
    r"|^(?!\{|.*\(the text is left out).*?:\d+: |:\d+: (?=.*\(the text is left out)"
)


# The failures that hold in a destination now.


def standing_failures(destination: Destination, source: str) -> list[StandingFailure]:
    history = _history(destination, source, destination.read_source(source))
    return [*_stops(destination, source, history), *_unresolved(destination, source, history)]


def records_of(failure: StandingFailure) -> BadRecordFilter:
    """Give the filter for the bad records that keep up a failure."""
    which = BadRecordFilter(statuses=["kept"], sequences=failure.sequences)
    if failure.stream == NO_STREAM:
        return replace(which, reasons=UNREAD)  # such a line may name a stream that the run did not have
    return replace(which, streams=[failure.stream], actions=["raised"] if failure.is_stop else _COUNTED)


def dismiss_command(source: str, dataset: str, in_project: bool, *filters: str) -> str:
    place = [] if in_project else ["--to", "URL", "--dataset", dataset]
    return shlex.join(["tapgate", "bad-records", "dismiss", source, *place, *filters])


def _unresolved(destination: Destination, source: str, history: ContractHistory) -> Iterator[StandingFailure]:
    for stream, runs in history.failed.items():
        failure = StandingFailure(stream, runs.cause, range(runs.since, runs.until))
        which = records_of(failure)
        kept = _count(destination, source, which)
        if kept > runs.allowed and stream != NO_STREAM:
            kept -= _count_dismissed_before(destination, source, which)
        if kept > runs.allowed:
            yield failure._replace(message=f"The contract is still failed. {runs.cause} Still kept: {kept:,}.")


def _stops(destination: Destination, source: str, history: ContractHistory) -> Iterator[StandingFailure]:
    """Find the stops that no run has got past. A stop moves no bookmark, so such a run has made up for it."""
    raised = destination.count_bad_records(source, BadRecordFilter(actions=["raised"], statuses=["kept"]))
    for stream in dict.fromkeys(count.stream for count in raised if count.stream):
        message = f"Stream {stream!r} was stopped by its contract, and no run has read it to its end since."
        stop = StandingFailure(stream, message, range(history.finished.get(stream, 0), _LAST), is_stop=True)
        if _count(destination, source, records_of(stop)):
            yield stop


def _count(destination: Destination, source: str, which: BadRecordFilter) -> int:
    return sum(count.records for count in destination.count_bad_records(source, which))


def _count_dismissed_before(
    destination: Destination, source: str, which: BadRecordFilter, staged: Iterable[pa.RecordBatch] = ()
) -> int:
    """Count those of the records that came again just as they were dismissed, as from a table that is read whole."""
    assert which.sequences is not None
    earlier = replace(which, statuses=["dismissed"], sequences=range(which.sequences.start))
    if not (dismissed := _fingerprints(destination.bad_records(source, earlier))):
        return 0
    return (dismissed & _fingerprints(chain(destination.bad_records(source, which), staged))).total()


def _fingerprints(batches: Iterable[pa.RecordBatch]) -> Counter[int]:
    rows = (row for batch in batches for row in batch.select(["record", "truncated"]).to_pylist())
    records = (row["record"] for row in rows if row["record"] and not row["truncated"])
    return Counter(hash(_PLACE_IN_FILE.sub("", record)) for record in records)


def _history(destination: Destination, source: str, stored: StoredSource) -> ContractHistory:
    """Give the stored history. Where a dataset has none yet, make it from each stream's last run."""
    if stored.facts.contracts is not None or not stored.revision:
        return stored.facts.contracts or ContractHistory()
    failed, finished = {}, {}
    kept = destination.count_bad_records(source, BadRecordFilter(statuses=["kept"]))
    for stream in dict.fromkeys(count.stream for count in kept if count.stream):
        if not (tallies := destination.last_run(source, stream)):
            continue
        finished[stream] = stored.next_sequence - 1
        if cause := tallies[-1].failure:
            bad = sum(tally.kept_aside + tally.trimmed for tally in tallies)
            its_own = destination.bad_records(source, BadRecordFilter(streams=[stream], actions=_COUNTED), newest=bad)
            since = min((batch[SEQUENCE][0].as_py() for batch in its_own if len(batch)), default=stored.next_sequence)
            limit = re.search(r"`max_bad: ([0-9.]+)(%?)`\.$", cause)
            read = sum(tally.read for tally in tallies)
            allowed = _allowed(MaxBad(Decimal(limit[1]), bool(limit[2])), read) if limit else 0
            failed[stream] = FailedRuns(since, stored.next_sequence, allowed, cause)
    return ContractHistory(failed, finished)


def _allowed(limit: MaxBad, read: int) -> int:
    return int(limit.amount * read / 100 if limit.percent else limit.amount)


# The failures that a run finds, adds and ends.


class ContractFailures:
    def __init__(self, plan: RunPlan, stored: StoredSource, staging: Staging) -> None:
        self._plan = plan
        self._staging = staging
        self._since = stored.next_sequence
        history = _history(plan.destination, plan.source, stored)
        unresolved = _unresolved(plan.destination, plan.source, history)
        self._earlier = {failure.stream: history.failed[failure.stream] for failure in unresolved}
        self._committed = ContractHistory(dict(self._earlier), history.finished)

    def count_dismissed_before(self, stream: StreamLoader) -> int:
        """Count the stream's sealed and committed bad records that the user has given up already."""
        which = BadRecordFilter(streams=[stream.id], actions=_COUNTED, sequences=range(self._since, _LAST))
        sealed = [staged for loader in stream.loaders for staged in loader.sealed.bad_records]
        staged = self._staging.rows(sealed, STAGED_BAD_RECORDS).batches()
        return _count_dismissed_before(self._plan.destination, self._plan.source, which, staged)

    def added_to(
        self,
        facts: SourceFacts,
        streams: Collection[StreamLoader],
        ready: Collection[TableLoader],
        swapped: Collection[str],
        unreadable_lines: int,
        until: int,
    ) -> SourceFacts:
        """Give the facts for a commit. Each judges the run so far, or a run that is cut short would escape."""
        self._earlier = {stream: runs for stream, runs in self._earlier.items() if stream not in swapped}
        failed = dict(self._earlier)
        for stream, allowed, cause in self._judge(streams, set(ready), unreadable_lines):
            # One entry a stream, however often it fails.
            first = failed.get(stream, FailedRuns(self._since, until, allowed, self._plan.redact(cause)))
            failed[stream] = FailedRuns(first.since, until, min(allowed, first.allowed), first.cause)
        ended = (stream for stream in streams if stream.status in (Status.DONE, Status.TOO_MANY_BAD))
        finished = self._committed.finished | {stream.id: self._since for stream in ended if not stream.plan.range}
        return msgspec.structs.replace(facts, contracts=ContractHistory(failed, finished))

    def _judge(
        self, streams: Iterable[StreamLoader], ready: Collection[TableLoader], unreadable_lines: int
    ) -> Iterator[tuple[str, int, str]]:
        """Yield each stream that has failed, with the bad records that it was allowed and the cause."""
        lines = unreadable_lines
        for stream in streams:
            sealed = [loader.sealed for loader in stream.loaders if loader in ready]
            read = sum(loader.report.read for loader in stream.loaders) + sum(work.read for work in sealed)
            bad = sum(loader.report.bad for loader in stream.loaders)
            bad += sum(work.kept_aside + work.trimmed for work in sealed)
            lines += read
            limit = stream.report.contract.max_bad
            if limit and limit.exceeded(bad, read) and limit.exceeded(bad - self.count_dismissed_before(stream), read):
                cause = f"Stream {stream.id!r}: {bad:,} of {read:,} records were bad, past `max_bad: {limit}`."
                yield stream.id, _allowed(limit, read), cause
            elif stream.report.failure:
                yield stream.id, 0, stream.report.failure
        limit = self._plan.settings.defaults.contract.max_bad
        if limit and limit.exceeded(unreadable_lines, lines):
            cause = f"{unreadable_lines:,} of {lines:,} lines were not messages, past `max_bad: {limit}`."
            yield NO_STREAM, _allowed(limit, lines), cause

    def note_commit(self, load: Load) -> None:
        self._committed = load.facts.contracts or self._committed

    def needed_records(self) -> list[BadRecordFilter]:
        """Give the bad records that must not expire, as that would end a failure with nothing mended."""
        return [records_of(failure) for failure in self._standing(with_stops=True)]

    def _standing(self, with_stops: bool) -> list[StandingFailure]:
        destination, source = self._plan.destination, self._plan.source
        stops = _stops(destination, source, self._committed) if with_stops else ()
        return [*stops, *_unresolved(destination, source, self._committed)]

    def conclude(self, report: RunReport) -> None:
        """Put the failures that hold for the run's streams into its report, and fail the run for them."""
        plan, selected = self._plan, self._plan.selected_streams
        # They hold unless the destination says otherwise.
        failures = [
            StandingFailure(stream, runs.cause, range(runs.since, runs.until))
            for stream, runs in self._committed.failed.items()
        ]
        if not isinstance(report.error, DestinationError):
            with suppress(DestinationError):
                failures = self._standing(with_stops=report.error is not None)
        own = {NO_STREAM, *report.streams, *selected.plans}
        report.failures = [failure for failure in failures if failure.stream in own or not selected.plans]

        lasting = [failure for failure in report.failures if not failure.is_stop]
        if not lasting or not isinstance(report.error, ContractError | None):
            return
        said = [str(report.error)] if report.error else []
        said += [failure.message for failure in lasting if failure.sequences.start < self._since or not report.error]
        command = dismiss_command(plan.source, plan.destination.dataset, selected.selection is not None)
        said.append(
            f"Syncs go on loading, and fail until these bad records are replayed, superseded by mended ones, or given "
            f"up with `{command}`."
        )
        if plan.dry_run:
            said.append("A dry run cannot tell which of them its records would supersede.")
        report.error = ContractError(" ".join(said))
