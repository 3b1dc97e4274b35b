"""Execute a job in this process, recorded in the project's Dagster instance."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dagster as dg

from tapgate.assets.dagster_compat import share_migration_scripts
from tapgate.assets.run_outcome import RunOutcome
from tapgate.cli.dagster_home import NO_CAPTURE
from tapgate.cli.terminal import watching
from tapgate.cli.ui import LOCATION, REPOSITORY
from tapgate.cli.worker_home import dagster_environment
from tapgate.core.errors import TapgateError
from tapgate.project.project import Project

# The command prints its own report, and the event log takes every level regardless.
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@contextmanager
def open_instance(project: Project) -> Iterator[dg.DagsterInstance]:
    variables = dagster_environment(project, needs_broker=False)
    home = Path(variables.pop("DAGSTER_HOME"))
    os.environ.update(variables)  # those that its configuration names
    overrides = {"compute_logs": NO_CAPTURE}  # capturing would take over this terminal's output
    share_migration_scripts()
    with dg.DagsterInstance.local_temp(str(home), overrides=overrides) as instance:
        yield instance


@dataclass(frozen=True)
class JobRequest:
    title: str
    job: Callable[[RunOutcome], dg.JobDefinition]
    config: Mapping[str, Any] | None = None
    assets: Sequence[dg.AssetKey] | None = None


def execute(instance: dg.DagsterInstance, request: JobRequest) -> RunOutcome:
    """Run the job, and return its report and its error. Raise KeyboardInterrupt once a cancelled run has ended."""
    run_id = str(uuid.uuid4())
    with watching(request.title) as observer:
        run_outcome = RunOutcome(observer)
        try:
            result = request.job(run_outcome).execute_in_process(
                run_config={**(request.config or {}), **_QUIET},
                instance=instance,
                raise_on_error=False,
                asset_selection=request.assets,
                run_id=run_id,
                # The UI lists a job's runs by this tag.
                tags={".dagster/repository": f"{REPOSITORY}@{LOCATION}"},
            )
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
    if not result.success and run_outcome.error is None:
        run_outcome.error = _unexpected(result)
    return run_outcome


def _unexpected(result: dg.ExecuteInProcessResult) -> TapgateError:
    errors = [getattr(event.event_specific_data, "error", None) for event in result.all_events if event.is_failure]
    error = next(filter(None, errors), None)
    if error is None or error.cls_name in ("KeyboardInterrupt", dg.DagsterExecutionInterruptedError.__name__):
        raise KeyboardInterrupt
    cause = (error.cause or error).message.strip()
    return TapgateError(f"Run {result.run_id} failed unexpectedly: {cause}\n`tapgate ui` shows its log and trace.")
