"""The `contract` and `row_counts` checks of a stream, and the `contract` check for a user's own asset."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import dagster as dg

from tapgate.core.errors import ConfigError
from tapgate.core.report import StreamReport
from tapgate.destinations.base import Destination
from tapgate.pipeline.contract_failures import standing_failures
from tapgate.pipeline.stored import stored_report
from tapgate.project.source import Source
from tapgate.resources.contract_check import (
    CONTRACT,
    CheckVerdict,
    Findings,
    contract_verdict,
    count_kept,
    stored_findings,
)
from tapgate.resources.io_managers import DestinationIOManager, asset_table, store_of
from tapgate.resources.reports import counts
from tapgate.resources.run_log import RunLog, expected_failures

ROW_COUNTS = "row_counts"

DESCRIPTIONS = {
    CONTRACT: "Warns of bad records and broken rules. Fails at a stop or past `max_bad`, until that is mended.",
    ROW_COUNTS: "Records read = written (counted in the destination) + superseded + kept aside.",
}
NEVER_LOADED = CheckVerdict(False, dg.AssetCheckSeverity.WARN, "Nothing is stored to check. Materialize the asset.", {})


# The `contract` and `row_counts` checks of a stream.


def check_specs(key: dg.AssetKey) -> Iterator[dg.AssetCheckSpec]:
    for name, description in DESCRIPTIONS.items():
        yield dg.AssetCheckSpec(name, asset=key, description=description, blocking=True)


def run_verdicts(findings: Findings) -> dict[str, CheckVerdict]:
    return {CONTRACT: contract_verdict(findings), ROW_COUNTS: _row_counts(findings.report)}


def stored_verdicts(
    source: Source, destination: Destination, streams: Iterable[str]
) -> dict[str, dict[str, CheckVerdict]]:
    """Return the checks' verdicts by stream and check, from what is stored. Start no tap."""
    settings, redact, found = source.settings(), redactor(source), {}
    failures = standing_failures(destination, source.name)
    stored, kept = destination.read_source(source.name), count_kept(destination, source.name)
    for stream in streams:
        if last := stored_report(destination, source.name, stream, stored):  # which does not remember the limit
            last.contract = replace(last.contract, max_bad=settings.of(stream).contract.max_bad)
        findings = stored_findings(destination, source.name, stream, last, kept, failures, redact)
        found[stream] = {
            CONTRACT: contract_verdict(findings) if findings else NEVER_LOADED,
            ROW_COUNTS: _row_counts(last) if last else NEVER_LOADED,
        }
    return found


def redactor(source: Source) -> Callable[[str], str] | None:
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


# The `contract` check for a user's own asset.


def contract_check(asset: dg.AssetsDefinition) -> dg.AssetChecksDefinition:
    """Define the blocking check `contract` on each asset of `asset`, whose IO manager must be one of Tapgate's."""
    if not isinstance(asset, dg.AssetsDefinition) or not asset.keys:
        raise ConfigError(f"contract_check: was given {type(asset).__name__}. Give it what `@dg.asset` returns.")
    managers = {key: asset.get_io_manager_key_for_asset_key(key) for key in sorted(asset.keys)}

    @dg.multi_asset_check(
        name=f"{min(managers).to_python_identifier()}_{CONTRACT}_check",
        specs=[
            dg.AssetCheckSpec(CONTRACT, asset=key, description=DESCRIPTIONS[CONTRACT], blocking=True)
            for key in managers
        ],
        required_resource_keys=set(managers.values()),
        can_subset=True,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        for check in sorted(context.selected_asset_check_keys):
            key = check.asset_key
            with expected_failures(), RunLog(context.log) as observer:
                manager = getattr(context.resources, managers[key])
                if not isinstance(manager, DestinationIOManager):
                    raise ConfigError(
                        f"Asset {key.to_user_string()}: its IO manager `{managers[key]}` is not Tapgate's, so no "
                        "contract applies. Set `io_manager_key` to a destination's name."
                    )
                table = asset_table(key, asset.metadata_by_key.get(key, {}))
                destination = store_of(manager).open(table.dataset, observer)
                last = stored_report(destination, table.source, table.stream, destination.read_source(table.source))
                kept = count_kept(destination, table.source)
                failures = standing_failures(destination, table.source)
                findings = stored_findings(destination, table.source, table.stream, last, kept, failures)
            yield (contract_verdict(replace(findings, is_own_asset=True)) if findings else NEVER_LOADED).result(check)

    return check
