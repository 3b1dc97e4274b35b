"""The `contract` check for a user's own asset."""

from collections.abc import Iterator

import dagster as dg

from tapgate.assets.checks.streams import DESCRIPTIONS, NEVER_LOADED
from tapgate.core.errors import ConfigError
from tapgate.pipeline.stored import stored_report
from tapgate.resources.contract_check import CONTRACT, contract_verdict, stored_findings
from tapgate.resources.io_managers import DestinationIOManager, asset_table, store_of
from tapgate.resources.run_log import RunLog, expected_failures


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
                last = stored_report(destination, table.source, table.stream)
                findings = stored_findings(destination, table.source, table.stream, last)
            yield (contract_verdict(findings) if findings else NEVER_LOADED).result(check)

    return check
