"""The `contract` check: what it judges, its outcome and its report."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import dagster as dg

from tapgate.core.bad_records import UNREAD, BadRecordFilter
from tapgate.core.errors import DestinationError
from tapgate.core.report import Breach, Sample, StandingFailure, StreamReport
from tapgate.core.settings import Mode
from tapgate.core.stored import NO_STREAM
from tapgate.destinations.base import Destination
from tapgate.pipeline.contract_failures import dismiss_command, records_of
from tapgate.resources.reports import code, code_cell, table

CONTRACT = "contract"

_BREACH_COLUMNS = [*map(dg.TableColumn, ("field", "reason", "keyword")), dg.TableColumn("count", "int")]
_BREACHES_IN_METADATA = 200


_SAMPLED = 200


_BREACHES_SHOWN = 20
_SAMPLES_SHOWN = 3
_CHARACTERS_SHOWN = 300

_REMEDIES = {
    "tables": "add the table to the contract",
    "columns": "add the field to the contract, or `exclude` it",
    "types": "mend the value at the source, or let `types` evolve",
    "rules": "mend the value at the source, or loosen the rule",
    "key": "mend the key at the source, or choose other `keys`",
    "malformed": "make the tap print only Singer messages on stdout",
    "unloadable": "mend the value at the source, or `exclude` the field",
    "limit": "raise the setting under `limits`",
}


# What the `contract` check judges: the violations of one run, or those that a destination still holds.


@dataclass(frozen=True)
class Findings:
    report: StreamReport
    dataset: str
    source: str
    unreadable_lines: int = 0
    failure: str | None = None
    still_kept: int | None = None  # of all runs; None where the destination was not asked
    stopped: bool = False  # by `freeze-and-raise`
    stored: bool = False  # the counts are of what is kept, and not of one run
    unresolved: StreamReport | None = None  # the bad records that keep the contract failed
    is_own_asset: bool = False  # a user's, which no project file names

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
    destination: Destination,
    source: str,
    stream: str,
    last: StreamReport | None,
    kept: Counter[str | None],
    failures: Iterable[StandingFailure],
    redact: Callable[[str], str] | None = str,
) -> Findings | None:
    """Gather what is stored of a stream, or return None if nothing is. `last` is its last committed run."""
    if last is None and not kept[stream]:
        return None
    last = last or StreamReport(stream)
    # Rules broken under `evolve` leave no bad record, so only the run's own count tells of them.
    loaded = last.breaches.items() if last.contract.rules is Mode.EVOLVE else ()
    report = replace(
        last,
        kept_aside=0,
        trimmed=0,
        breaches=Counter({breach: count for breach, count in loaded if breach.reason == "rules"}),
        samples={},
    )
    if kept[stream]:  # spares two queries
        _add_kept(report, destination, source, BadRecordFilter(streams=[stream], statuses=["kept"]), redact)
    findings = Findings(report, destination.dataset, source, kept[None], still_kept=report.bad, stored=True)
    findings = with_failures(findings, destination, failures, redact)
    if last.failure and last.cancelled and not findings.failure:  # neither a replay nor a dismissal makes up for it
        return replace(findings, failure=f"{last.failure} Its table was not replaced, and the next sync tries again.")
    return findings


def with_failures(
    findings: Findings,
    destination: Destination,
    failures: Iterable[StandingFailure],
    redact: Callable[[str], str] | None = str,
) -> Findings:
    """Add those of the source's standing failures that concern the stream, and their records."""
    own = [failure for failure in failures if failure.stream in (findings.report.stream, NO_STREAM)]
    if not own:
        return findings
    unresolved = StreamReport(findings.report.stream)
    with suppress(DestinationError):  # the check fails without samples too
        for failure in own:
            _add_kept(unresolved, destination, findings.source, records_of(failure), redact)
    return replace(
        findings,
        failure=findings.failure or " ".join(failure.message for failure in own),
        stopped=findings.stopped or any(failure.is_stop for failure in own),
        unresolved=unresolved,
    )


def _add_kept(
    report: StreamReport,
    destination: Destination,
    source: str,
    which: BadRecordFilter,
    redact: Callable[[str], str] | None,
) -> None:
    """Add stored bad records to the report. Without `redact` no secret can be told, so take no samples."""
    for count in destination.count_bad_records(source, which):
        report.breaches[Breach((redact or str)(count.field or ""), count.reason)] += count.records
        if count.action == "trimmed":
            report.trimmed += count.records
        else:
            report.kept_aside += count.records
    if redact is None:
        return
    for batch in destination.bad_records(source, which, _SAMPLED):
        for row in batch.select(["key", "field", "reason", "message"]).to_pylist():
            sample = Sample(row["key"] and redact(row["key"]), redact(row["message"]))
            report.samples.setdefault(Breach(redact(row["field"] or ""), row["reason"]), []).insert(0, sample)


# The outcome of a check, and that of the `contract` check in particular.


@dataclass(frozen=True)
class CheckVerdict:
    passed: bool
    severity: dg.AssetCheckSeverity
    description: str
    metadata: dict[str, Any]

    def result(self, check: dg.AssetCheckKey) -> dg.AssetCheckResult:
        return dg.AssetCheckResult(asset_key=check.asset_key, check_name=check.name, **vars(self))

    def evaluation(self, check: dg.AssetCheckKey) -> dg.AssetCheckEvaluation:
        """Make an evaluation, for a step that does not own the check."""
        return dg.AssetCheckEvaluation(asset_key=check.asset_key, check_name=check.name, **vars(self))


def contract_verdict(findings: Findings) -> CheckVerdict:
    report, text = findings.report, contract_report(findings)
    metadata: dict[str, Any] = {
        "report": dg.MetadataValue.md(text),
        "read": report.read,
        "bad_records": report.bad,
        "kept_aside": report.kept_aside,
        "trimmed": report.trimmed,
        "violations": report.breaches.total(),
        "stray_lines": findings.unreadable_lines,
    }
    if findings.still_kept is not None:
        metadata["still_kept"] = findings.still_kept
    if findings.modes:
        metadata["modes"] = ", ".join(f"{entity}: {mode}" for entity, mode in findings.modes.items())
    if report.contract.max_bad:
        metadata["max_bad"] = str(report.contract.max_bad)
    if report.breaches:
        breaches = report.breaches.most_common(_BREACHES_IN_METADATA)
        rows = [dg.TableRecord({**breach._asdict(), "count": count}) for breach, count in breaches]
        metadata["violations_by_field"] = dg.MetadataValue.table(rows, dg.TableSchema(_BREACH_COLUMNS))
    if report.bad or findings.unreadable_lines or findings.failure:
        metadata["bad_records_table"] = f"{findings.dataset}._tapgate_bad_records"
    severity = dg.AssetCheckSeverity.ERROR if findings.failure else dg.AssetCheckSeverity.WARN
    # The UI shows a description on the check's page, and Markdown metadata only behind a link.
    return CheckVerdict(findings.is_clean, severity, text, metadata)


# The `contract` check's report, as Markdown.


def _headline(findings: Findings) -> str:
    if findings.failure:
        return code(findings.failure)
    report = findings.report
    found = {
        "Kept aside": report.kept_aside,
        "Trimmed": report.trimmed,
        "Violations": report.breaches.total(),
        "Lines of no stream kept aside": findings.unreadable_lines,
    }
    said = [f"{what}: {count:,}." for what, count in found.items() if count]
    if not said:
        said = ["No bad record is kept." if findings.stored else "Every record kept the contract."]
    if not findings.stored and (findings.still_kept or 0) > report.bad:
        said.append(f"Still kept, of all runs: {findings.still_kept:,}.")
    return " ".join(said)


def contract_report(findings: Findings) -> str:
    report, unresolved = findings.report, findings.unresolved
    scope = "In the destination now." if findings.stored else f"Records read: {report.read:,}."
    parts = [f"{scope} {_headline(findings)}"]
    if not (findings.stored and unresolved):
        parts += _violations(findings, report)
    # Where they are all of this run, they are shown already.
    if unresolved and (findings.stored or not report.failure or unresolved.bad > report.bad):
        parts += ["**Bad records that keep the contract failed**", *_violations(findings, unresolved)]
    return "\n\n".join([*parts, *_next_step(findings)])


def _violations(findings: Findings, report: StreamReport) -> Iterator[str]:
    shown = report.breaches.most_common(_BREACHES_SHOWN)
    if not shown:
        return
    rows = [
        [
            code_cell(_short(breach.field)) or "(record)",
            breach.reason + (f": {code_cell(breach.keyword)}" if breach.keyword else ""),
            f"{count:,}",
            findings.modes.get(breach.reason, "") if breach.reason in report.contract.modes else "always kept aside",
        ]
        for breach, count in shown
    ]
    yield table(["Field", "Reason", "Records", "Mode"], rows)
    if (more := len(report.breaches) - len(shown)) > 0:
        yield f"And {more:,} more."
    if samples := [line for breach, _ in shown for line in _samples(report, breach)]:
        yield "**Samples**"
        yield "\n".join(samples)


def _samples(report: StreamReport, breach: Breach) -> Iterator[str]:
    for key, message in report.samples.get(breach, [])[:_SAMPLES_SHOWN]:
        yield "- " + " ".join(code(_short(text)) for text in (key, message) if text)


def _next_step(findings: Findings) -> Iterator[str]:
    report, source, unresolved = findings.report, findings.source, findings.unresolved
    has_kept = report.bad or findings.still_kept or unresolved
    if findings.is_clean and not has_kept:
        return
    reasons = {breach.reason for found in (report, unresolved) if found for breach in found.breaches}
    if findings.unreadable_lines:
        reasons.add("malformed")
    remedies = [f"For `{reason}`, {remedy}." for reason, remedy in _REMEDIES.items() if reason in reasons]
    steps = [" ".join(remedies) or "Mend the cause, at the source or in the contract."]
    # Lines of no stream are not found under the stream's name.
    has_lines = findings.unreadable_lines or (unresolved and not reasons.isdisjoint(UNREAD))
    filters = [] if has_lines or findings.is_own_asset else ["--stream", report.stream]
    if findings.is_own_asset:
        if has_kept:
            steps.insert(0, f"See the rows in {code(f'{findings.dataset}._tapgate_bad_records')}.")
        steps.append("Materialize the asset again.")
    elif has_kept or findings.unreadable_lines:
        which = shlex.join([source, *filters])
        steps.insert(0, f"See the records: {code(f'tapgate bad-records list {which}')}")
        if findings.stopped:
            steps.append("Sync again. The stopped run stored no row and moved no bookmark.")
        elif has_kept:
            command = code(f"tapgate bad-records replay {which}")
            steps.append(f"Load them: {command}\n\n   The job `{source}_replay` does the same.")
    if unresolved and not findings.stopped:
        command = dismiss_command(source, findings.dataset, not findings.is_own_asset, *filters)
        steps.append(f"Or give them up, and go on without them: {code(command)}")
    if not has_kept and "rules" in reasons and findings.modes.get("rules") is Mode.EVOLVE:
        steps.append("These records are loaded. To keep such records aside, set `rules: freeze-and-discard`.")
    yield "**Next step**"
    yield "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def _short(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
