"""The `contract` and `row_counts` checks of a stream."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import dagster as dg

from tapgate.core.errors import ConfigError
from tapgate.core.report import StreamReport
from tapgate.destinations.base import Destination
from tapgate.pipeline.stored import stored_report
from tapgate.project.source import Source
from tapgate.resources.contract_check import CONTRACT, CheckVerdict, Findings, contract_verdict, stored_findings
from tapgate.resources.reports import counts

ROW_COUNTS = "row_counts"

DESCRIPTIONS = {
    CONTRACT: "Warns of bad records and broken rules. Fails when the contract stops a run, or past `max_bad`.",
    ROW_COUNTS: "Records read = written (counted in the destination) + superseded + kept aside.",
}
NEVER_LOADED = CheckVerdict(False, dg.AssetCheckSeverity.WARN, "Nothing is stored to check. Materialize the asset.", {})


def check_specs(key: dg.AssetKey) -> Iterator[dg.AssetCheckSpec]:
    for name, description in DESCRIPTIONS.items():
        yield dg.AssetCheckSpec(name, asset=key, description=description, blocking=True)


def run_verdicts(findings: Findings) -> dict[str, CheckVerdict]:
    return {CONTRACT: contract_verdict(findings), ROW_COUNTS: _row_counts(findings.report)}


def stored_verdicts(
    source: Source, destination: Destination, streams: Iterable[str]
) -> dict[str, dict[str, CheckVerdict]]:
    """Return the checks' verdicts by stream and check, from what is stored. Start no tap."""
    settings, redact, found = source.settings(), _redactor(source), {}
    for stream in streams:
        if last := stored_report(destination, source.name, stream):  # which does not remember the limit
            last.contract = replace(last.contract, max_bad=settings.of(stream).contract.max_bad)
        findings = stored_findings(destination, source.name, stream, last, redact or str)
        if findings and redact is None:
            findings.report.samples.clear()
            findings = replace(findings, failure=findings.failure and "The contract stopped or failed the last run.")
        found[stream] = {
            CONTRACT: contract_verdict(replace(findings, source=source.name)) if findings else NEVER_LOADED,
            ROW_COUNTS: _row_counts(last) if last else NEVER_LOADED,
        }
    return found


def _redactor(source: Source) -> Callable[[str], str] | None:
    """Return a function that hides secrets, or None where the source's variables, and so its secrets, are unset."""
    try:
        return source.reader().redact
    except ConfigError:
        return None


def _row_counts(report: StreamReport) -> CheckVerdict:
    parts = f"{report.written:,} written + {report.superseded:,} superseded + {report.kept_aside:,} kept aside"
    if report.cancelled:
        parts += f" + {report.cancelled:,} cancelled"
    description = f"{report.read:,} read {'=' if report.balanced else 'is not'} {parts}."
    metadata = counts(report) | ({} if report.table_rows is None else {"table_rows": report.table_rows})
    return CheckVerdict(report.balanced, dg.AssetCheckSeverity.ERROR, description, metadata)
