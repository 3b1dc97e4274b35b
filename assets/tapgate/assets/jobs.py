"""The job and the schedule of a source."""

from typing import Any

import dagster as dg
from dagster._utils.schedules import is_valid_cron_string

from tapgate.assets.catalog import catalog_asset
from tapgate.assets.streams import known_streams, stream_assets, sync_op, sync_op_name
from tapgate.assets.witness import Witness
from tapgate.model.errors import ConfigError
from tapgate.project.source import Source
from tapgate.resources.duckdb import io_manager_for

_DAILY = "0 0 * * *"


def sync_job_name(source: Source) -> str:
    return f"{source.name}_sync"


def source_definitions(source: Source, witness: Witness) -> dg.Definitions:
    """The source's assets and its job, without resources."""
    known = known_streams(source)
    assets = [catalog_asset(source, witness, known.problem)]
    # One step does all the work, so a process of its own would only add start-up time.
    settings: dict[str, Any] = {
        "name": sync_job_name(source),
        "description": f"Loads the selected streams of {source.name}.",
        "executor_def": dg.in_process_executor,
    }
    if known.selected:
        streams = stream_assets(source, known, witness)
        return dg.Definitions(assets=[*assets, streams], jobs=[dg.define_asset_job(selection=[streams], **settings)])
    graph = dg.GraphDefinition(sync_job_name(source), node_defs=[sync_op(source, witness)])
    return dg.Definitions(assets=assets, jobs=[graph.to_job(**settings)])


def source_schedule(source: Source) -> dg.ScheduleDefinition:
    """Without `schedule`, it is daily and off until switched on in the UI."""
    cron = source.options.schedule
    if cron and not is_valid_cron_string(cron):
        raise ConfigError(f'{source.where("schedule")}: is not a cron expression. Give five fields, as in "0 * * * *".')

    def request_run() -> dg.RunRequest | dg.SkipReason:
        if source.is_syncing():
            return dg.SkipReason(f"Another run of {source.name} is still going. The next tick will try again.")
        return dg.RunRequest()

    return dg.ScheduleDefinition(
        name=f"{source.name}_schedule",
        job_name=sync_job_name(source),
        cron_schedule=cron or _DAILY,
        execution_timezone="UTC",
        execution_fn=lambda _: request_run(),
        default_status=dg.DefaultScheduleStatus.RUNNING if cron else dg.DefaultScheduleStatus.STOPPED,
    )


def sync_job(source: Source, witness: Witness) -> dg.JobDefinition:
    """For a command to execute."""
    around = dg.Definitions(resources={source.destination_name: io_manager_for(source.store)})
    return dg.Definitions.merge(source_definitions(source, witness), around).resolve_job_def(sync_job_name(source))


def discovery_job(source: Source, witness: Witness) -> dg.JobDefinition:
    """For a command to execute."""
    return dg.Definitions([catalog_asset(source, witness)]).resolve_implicit_global_asset_job_def()


def sync_run_config(source: Source, contract: str, full_refresh: bool) -> dict[str, Any]:
    return {"ops": {sync_op_name(source): {"config": {"contract": contract, "full_refresh": full_refresh}}}}
