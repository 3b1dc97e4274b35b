"""The outcome of a check, and that of the `contract` check in particular."""

from dataclasses import dataclass
from typing import Any

import dagster as dg

from tapgate.resources.contract_report import contract_report
from tapgate.resources.findings import Findings

CONTRACT = "contract"

_BREACH_COLUMNS = [*map(dg.TableColumn, ("field", "reason", "keyword")), dg.TableColumn("count", "int")]
_BREACHES_SHOWN = 200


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
        breaches = report.breaches.most_common(_BREACHES_SHOWN)
        rows = [dg.TableRecord({**breach._asdict(), "count": count}) for breach, count in breaches]
        metadata["violations_by_field"] = dg.MetadataValue.table(rows, dg.TableSchema(_BREACH_COLUMNS))
    if report.bad or findings.unreadable_lines or findings.failure:
        metadata["bad_records_table"] = f"{findings.dataset}._tapgate_bad_records"
    severity = dg.AssetCheckSeverity.ERROR if findings.failure else dg.AssetCheckSeverity.WARN
    # The UI shows a description on the check's page, and Markdown metadata only behind a link.
    return CheckVerdict(findings.is_clean, severity, text, metadata)
