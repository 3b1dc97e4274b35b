"""A run's report as Dagster events."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import dagster as dg

from tapgate.assets.checks import verdicts
from tapgate.destinations.interface import Destination
from tapgate.model.errors import ContractError
from tapgate.model.report import RunReport
from tapgate.resources.duckdb import Receipt
from tapgate.resources.metadata import load_metadata


def load_events(
    report: RunReport, destination: Destination, keys: Mapping[str, dg.AssetKey], outputs: Collection[dg.AssetKey]
) -> Iterator[Any]:
    """Streams among `outputs` are the step's own. A run that broke off materializes none, but shows what it stored."""
    if report.stopped:
        return
    complete = report.error is None or isinstance(report.error, ContractError)
    for stream, loaded in report.streams.items():
        key, metadata = keys[stream], load_metadata(loaded, destination.dataset)
        if not complete:
            if loaded.read:
                yield dg.AssetObservation(key, "Committed before the run failed.", metadata)
        elif key in outputs:
            yield dg.MaterializeResult(asset_key=key, metadata=metadata, value=Receipt(destination.label))
        else:
            yield dg.AssetMaterialization(key, metadata={**metadata, "destination": destination.label})


def check_events(
    report: RunReport,
    dataset: str,
    keys: Mapping[str, dg.AssetKey],
    outputs: Collection[dg.AssetKey],
    checks: Collection[dg.AssetCheckKey],
) -> Iterator[Any]:
    by_contract = isinstance(report.error, ContractError)
    blamed = any(loaded.failure for loaded in report.streams.values())
    run_failure = str(report.error) if by_contract and not blamed else None
    for stream, loaded in report.streams.items():
        if (report.stopped and blamed and not loaded.failure) or (report.error and not by_contract and not loaded.read):
            continue
        key = keys[stream]
        for name, verdict in verdicts(loaded, dataset, report.stray, run_failure).items():
            check = dg.AssetCheckKey(key, name)
            if check in checks:
                yield verdict.result(check)
            elif key not in outputs:
                yield verdict.evaluation(check)
