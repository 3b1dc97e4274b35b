"""A run's report as Dagster events."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import dagster as dg

from tapgate.assets.checks.streams import run_verdicts
from tapgate.assets.keys import routed_key
from tapgate.core.errors import ContractError, DestinationError
from tapgate.core.report import RunReport, StreamReport
from tapgate.destinations.base import Destination
from tapgate.project.source import Source
from tapgate.resources.contract_check import Findings, count_kept
from tapgate.resources.io_managers import Receipt
from tapgate.resources.reports import counts, load_metadata, table_metadata


def load_events(
    report: RunReport, destination: Destination, keys: Mapping[str, dg.AssetKey], outputs: Collection[dg.AssetKey]
) -> Iterator[Any]:
    """Streams among `outputs` are the step's own. One that did not finish only shows what it has stored."""
    for stream, key in keys.items():
        if (loaded := report.streams.get(stream)) is None:
            continue
        metadata = load_metadata(loaded, destination.dataset)
        if not loaded.finished:
            if loaded.read and not loaded.failure:
                yield dg.AssetObservation(key, "Committed before the run failed.", metadata)
        elif key in outputs:
            yield dg.MaterializeResult(asset_key=key, metadata=metadata, value=Receipt(destination.label))
        else:
            yield dg.AssetMaterialization(key, metadata={**metadata, "destination": destination.label})


def routed_events(
    source: Source, reports: Iterable[StreamReport], destination: Destination
) -> Iterator[dg.AssetMaterialization]:
    """One for each routed table that was loaded, however many streams it holds."""
    by_table: dict[str, list[StreamReport]] = defaultdict(list)
    for part in (part for report in reports for part in report.routed):
        by_table[part.table or ""].append(part)
    for table, parts in by_table.items():
        totals = sum((Counter(counts(part)) for part in parts), Counter[str]())
        metadata = {
            **table_metadata(parts[-1], destination.dataset),
            **{name: totals[name] for name in ("read", "written", "superseded", "kept_aside")},
            "streams": ", ".join(part.stream for part in parts),
            "destination": destination.label,
        }
        yield dg.AssetMaterialization(routed_key(source, table), "A routed table.", metadata)


def check_events(
    report: RunReport,
    destination: Destination,
    keys: Mapping[str, dg.AssetKey],
    outputs: Collection[dg.AssetKey],
    checks: Collection[dg.AssetCheckKey],
) -> Iterator[Any]:
    by_contract = isinstance(report.error, ContractError)
    blamed = any(loaded.failure for loaded in report.streams.values())
    run_failure = str(report.error) if by_contract and not blamed else None
    kept = None
    if not isinstance(report.error, DestinationError):
        with suppress(DestinationError):  # the load is committed, and its checks stand without this count
            kept = count_kept(destination, report.source)
    for stream, loaded in report.streams.items():
        if not (loaded.finished or loaded.read or (by_contract and not blamed)):
            continue
        key = keys[stream]
        # Stray lines and the run's failure belong to no stream, so each shows them.
        findings = Findings(
            loaded,
            destination.dataset,
            report.source,
            report.unreadable_lines,
            loaded.failure or run_failure,
            still_kept=None if kept is None else kept[stream],
            stopped=bool(loaded.error and loaded.failure),
        )
        for name, verdict in run_verdicts(findings).items():
            check = dg.AssetCheckKey(key, name)
            if check in checks:
                yield verdict.result(check)
            elif key not in outputs:
                yield verdict.evaluation(check)
