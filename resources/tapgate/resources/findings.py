"""What the `contract` check judges: the violations of one run, or those that a destination still holds."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.load import SEQUENCE
from tapgate.core.report import Breach, Sample, StreamReport
from tapgate.core.settings import Mode
from tapgate.destinations.base import Destination

_SAMPLED = 200


@dataclass(frozen=True)
class Findings:
    report: StreamReport
    dataset: str
    source: str | None = None  # None for a user's own asset, which no project file names
    unreadable_lines: int = 0
    failure: str | None = None
    still_kept: int | None = None  # of all runs; None where the destination was not asked
    stopped: bool = False  # by `freeze-and-raise`
    stored: bool = False  # the counts are of what is kept, and not of one run

    @property
    def modes(self) -> dict[str, Mode]:
        """Return the contract's modes, which a destination remembers only with a table."""
        return {} if self.stored and self.report.table is None else self.report.contract.modes

    @property
    def is_clean(self) -> bool:
        return not (self.failure or self.unreadable_lines or self.report.bad or self.report.breaches)


def count_kept(destination: Destination, source: str) -> Counter[str | None]:
    """Count the kept bad records of each stream."""
    kept: Counter[str | None] = Counter()
    for count in destination.count_bad_records(source, BadRecordFilter(statuses=["kept"])):
        kept[count.stream] += count.records
    return kept


def stored_findings(
    destination: Destination, source: str, stream: str, last: StreamReport | None, redact: Callable[[str], str] = str
) -> Findings | None:
    """Gather what is stored of a stream, or return None if nothing is. `last` is its last committed run."""
    counts = destination.count_bad_records(source, BadRecordFilter(statuses=["kept"]))
    kept = [count for count in counts if count.stream == stream]
    if last is None and not kept:
        return None
    last = last or StreamReport(stream)
    # Rules broken under `evolve` leave no bad record, so only the run's own count tells of them.
    loaded = last.breaches.items() if last.contract.rules is Mode.EVOLVE else ()
    report = replace(
        last,
        kept_aside=sum(count.records for count in kept if count.action != "trimmed"),
        trimmed=sum(count.records for count in kept if count.action == "trimmed"),
        breaches=Counter({breach: count for breach, count in loaded if breach.reason == "rules"}),
        samples={},
    )
    for count in kept:
        report.breaches[Breach(redact(count.field or ""), count.reason)] += count.records

    stop = None
    which = BadRecordFilter(streams=[stream], statuses=["kept"])
    batches = destination.bad_records(source, which, _SAMPLED) if kept else ()  # spares a query
    for batch in batches:
        for row in batch.select(["key", "field", "reason", "action", "message", SEQUENCE]).to_pylist():
            sample = Sample(row["key"] and redact(row["key"]), redact(row["message"]))
            report.samples.setdefault(Breach(redact(row["field"] or ""), row["reason"]), []).insert(0, sample)
            if row["action"] == "raised":
                stop = row[SEQUENCE], sample.message
    failure = last.failure if last.failure and not _is_mended(destination, source, last) else None
    # A stop commits nothing, so it stands until a later run has read past it.
    stopped = False
    if stop and (stopped := stop[0] >= destination.read_source(source).next_sequence - 1):
        failure = f"Stream {stream!r} stopped the last run: {stop[1]}."
    unreadable_lines = sum(count.records for count in counts if count.stream is None)
    return Findings(report, destination.dataset, None, unreadable_lines, failure, report.bad, stopped, stored=True)


def _is_mended(destination: Destination, source: str, last: StreamReport) -> bool:
    """Say whether replays have brought a run back within `max_bad`. They cannot make up for a cancelled swap."""
    if last.cancelled:
        return False
    which = BadRecordFilter(streams=[last.stream], actions=["trimmed", "discarded"])
    its_own = destination.bad_records(source, which, newest=last.bad)
    kept = sum(batch["status"].to_pylist().count("kept") for batch in its_own)
    return not (last.contract.max_bad.exceeded(kept, last.read) if last.contract.max_bad else kept)
