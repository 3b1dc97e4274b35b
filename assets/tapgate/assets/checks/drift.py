"""The `schema_drift` check of a source's catalog."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from tapgate.project.drift_review import DriftFinding, Review, way_out
from tapgate.resources.reports import code, code_cell, markdown_text, table

SCHEMA_DRIFT = "schema_drift"

_ROWS_SHOWN = 200
_ASSETS_SHOWN = 10
_COUNTED = {
    "streams_added": ("stream_added",),
    "streams_removed": ("stream_removed",),
    "fields_added": ("field_added",),
    "fields_removed": ("field_removed",),
    "fields_retyped": ("retyped",),
    "keys_changed": ("keys", "replication_key"),
}

Downstream = Mapping[str, list[str]] | None  # by stream; None where the run cannot see the asset graph


def drift_spec(key: dg.AssetKey) -> dg.AssetCheckSpec:
    description = "Warns when a selected stream has changed at the source. Fails with ERROR while that pauses it."
    return dg.AssetCheckSpec(SCHEMA_DRIFT, asset=key, description=description)


def drift_result(key: dg.AssetKey, source: str, review: Review, downstream: Downstream) -> dg.AssetCheckResult:
    finding = review.finding
    changes = finding.changes if finding and review.is_current else ()
    paused = bool(finding and finding.paused)
    kinds = Counter(change.kind for change in changes)
    metadata: dict[str, Any] = {}
    if finding and finding.changes:
        metadata["report" if changes else "last_drift"] = dg.MetadataValue.md(_report(source, finding, downstream))
    metadata |= {"changes": len(changes), "breaking": sum(change.breaking for change in changes), "paused": paused}
    metadata |= {name: sum(kinds[kind] for kind in counted) for name, counted in _COUNTED.items()}
    if downstream is not None:
        metadata["downstream_assets"] = len({asset for change in changes for asset in downstream[change.stream]})
    said = "No selected stream has changed since the catalog was last accepted."
    if finding and changes:
        said = f"{markdown_text(headline(source, finding))} {'; '.join(map(code, finding.listed(3)))}"
    return dg.AssetCheckResult(
        asset_key=key,
        check_name=SCHEMA_DRIFT,
        passed=not changes or bool(finding and finding.outcome == "accepted"),
        severity=dg.AssetCheckSeverity.ERROR if paused else dg.AssetCheckSeverity.WARN,
        description=said,
        metadata=metadata,
    )


def not_compared(key: dg.AssetKey, why: str) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        asset_key=key,
        check_name=SCHEMA_DRIFT,
        passed=False,
        severity=dg.AssetCheckSeverity.WARN,
        description=markdown_text(why),
    )


def headline(source: str, finding: DriftFinding) -> str:
    count, breaking = len(finding.changes), sum(change.breaking for change in finding.changes)
    changes = f"{count:,} schema change{'' if count == 1 else 's'}, {f'{breaking:,}' if breaking else 'none'} breaking"
    return {
        "reported": f"{source}: {changes}.",
        "sync": f"{source}: {changes}. The drift sensor starts a sync.",
        "paused": f"{source} is paused: {changes}.",
        "accepted": f"{source}: accepted {changes}.",
        "reverted": f"{source} is no longer paused: its selected streams are as last accepted.",
    }[finding.outcome]


def some(assets: list[str]) -> str:
    rest = len(assets) - _ASSETS_SHOWN
    return ", ".join(assets[:_ASSETS_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _report(source: str, finding: DriftFinding, downstream: Downstream) -> str:
    found = datetime.fromtimestamp(finding.at, UTC)
    lines = [f"**{markdown_text(headline(source, finding))}** As of {found:%Y-%m-%d %H:%M} UTC.", ""]
    if finding.paused:
        lines += [way_out(source), ""]
    headings = ["Stream", "Change", "Kind", "What a sync does"]
    if downstream is not None:
        headings.append("Downstream assets")
    rows = []
    for change in finding.changes[:_ROWS_SHOWN]:
        kind = "breaking" if change.breaking else "additive"
        if change.loses_key:
            kind = "key lost"
        below = [] if downstream is None else [markdown_text(some(downstream[change.stream]) or "none")]
        rows.append([code_cell(change.stream), code_cell(change.text), kind, markdown_text(change.consequence), *below])
    lines.append(table(headings, rows))
    if (rest := len(finding.changes) - _ROWS_SHOWN) > 0:
        lines += ["", f"And {rest:,} more."]
    if downstream is None:
        lines += ["", "To see the downstream assets, run this check from the UI."]
    return "\n".join(lines)
