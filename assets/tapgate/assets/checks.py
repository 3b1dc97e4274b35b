"""The `contract` and `row_counts` checks of a stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from tapgate.model.report import StreamReport
from tapgate.resources.metadata import counts, markdown_text

CONTRACT, ROW_COUNTS = "contract", "row_counts"

_DESCRIPTIONS = {
    CONTRACT: "Warns of bad records and broken rules. Fails when the contract stops a run, or past `max_bad`.",
    ROW_COUNTS: "Records read = written (counted in the destination) + superseded + kept aside.",
}
_BREACH_COLUMNS = [*map(dg.TableColumn, ("field", "reason", "keyword")), dg.TableColumn("count", "int")]
_BREACHES_SHOWN = 200


def check_specs(key: dg.AssetKey) -> Iterator[dg.AssetCheckSpec]:
    for name, description in _DESCRIPTIONS.items():
        yield dg.AssetCheckSpec(name, asset=key, description=description, blocking=True)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    severity: dg.AssetCheckSeverity
    description: str
    metadata: dict[str, Any]

    def result(self, check: dg.AssetCheckKey) -> dg.AssetCheckResult:
        return dg.AssetCheckResult(asset_key=check.asset_key, check_name=check.name, **vars(self))

    def evaluation(self, check: dg.AssetCheckKey) -> dg.AssetCheckEvaluation:
        """For a stream that the step loaded without having been asked to."""
        return dg.AssetCheckEvaluation(asset_key=check.asset_key, check_name=check.name, **vars(self))


NEVER_LOADED = Verdict(False, dg.AssetCheckSeverity.WARN, "Nothing is stored to check. Materialize the asset.", {})


def verdicts(report: StreamReport, dataset: str, stray: int = 0, failure: str | None = None) -> dict[str, Verdict]:
    """`stray` and `failure` belong to the whole run, so each of its streams shows them."""
    return {
        CONTRACT: _contract(report, dataset, stray, report.failure or failure),
        ROW_COUNTS: _row_counts(report),
    }


def _contract(report: StreamReport, dataset: str, stray: int, failure: str | None) -> Verdict:
    found = {
        "Kept aside": report.kept_aside,
        "Trimmed": report.trimmed,
        "Violations": report.breaches.total(),
        "Lines of no stream kept aside": stray,
    }
    metadata: dict[str, Any] = {
        "read": report.read,
        "bad_records": report.bad,
        "kept_aside": report.kept_aside,
        "trimmed": report.trimmed,
        "violations": report.breaches.total(),
        "stray_lines": stray,
        "modes": ", ".join(f"{entity}: {mode}" for entity, mode in report.contract.modes.items()),
    }
    if report.contract.max_bad:
        metadata["max_bad"] = str(report.contract.max_bad)
    if report.breaches:
        breaches = report.breaches.most_common(_BREACHES_SHOWN)
        rows = [dg.TableRecord({**breach._asdict(), "count": count}) for breach, count in breaches]
        metadata["violations_by_field"] = dg.MetadataValue.table(rows, dg.TableSchema(_BREACH_COLUMNS))
    if report.bad or stray or failure:
        metadata["bad_records_table"] = f"{dataset}._tapgate_bad_records"
    if failure:
        return Verdict(False, dg.AssetCheckSeverity.ERROR, markdown_text(failure), metadata)
    said = " ".join(f"{what}: {count:,}." for what, count in found.items() if count)
    return Verdict(not said, dg.AssetCheckSeverity.WARN, said or "Every record kept the contract.", metadata)


def _row_counts(report: StreamReport) -> Verdict:
    parts = f"{report.written:,} written + {report.superseded:,} superseded + {report.kept_aside:,} kept aside"
    if report.cancelled:
        parts += f" + {report.cancelled:,} cancelled"
    description = f"{report.read:,} read {'=' if report.balanced else 'is not'} {parts}."
    metadata = counts(report) | ({} if report.table_rows is None else {"table_rows": report.table_rows})
    return Verdict(report.balanced, dg.AssetCheckSeverity.ERROR, description, metadata)
