"""How a command follows the run that it executes in its own process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import dagster as dg

from tapgate.core.errors import TapgateError
from tapgate.core.report import Observer, RunReport
from tapgate.pipeline.verify.report import Verification
from tapgate.project.drift_review import Review
from tapgate.resources.run_log import RunLog, fail
from tapgate.singer.catalog import Catalog
from tapgate.sources.base import Following


@dataclass
class RunOutcome:
    observer: Observer = field(default_factory=Observer)
    following: Following | None = None  # given by the command
    catalog: Catalog | None = None
    review: Review | None = None
    report: RunReport | None = None
    verification: Verification | None = None
    error: TapgateError | None = None

    @contextmanager
    def watching(self, context: dg.OpExecutionContext) -> Iterator[Observer]:
        """Gives the observer for a step's work, and turns an expected error into the step's failure."""
        try:
            with RunLog(context.log, self.observer) as observer:
                yield observer
        except TapgateError as error:
            self.error = error
            fail(error)
        except (dg.DagsterExecutionInterruptedError, KeyboardInterrupt):
            # Dagster takes a signal for a failure unless the run was asked to cancel, as its UI does.
            run = context.instance.get_run_by_id(context.run.run_id)
            if run and run.remote_job_origin is None and run.status == dg.DagsterRunStatus.STARTED:
                context.instance.report_run_canceling(run)
            raise dg.DagsterExecutionInterruptedError from None  # where it was waiting is of no interest
