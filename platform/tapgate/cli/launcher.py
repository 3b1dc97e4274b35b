"""Dagster's Celery run launcher, made to notice a dead worker and to cancel a run in good order."""

import warnings

import dagster as dg
from dagster_celery.launcher import CeleryRunLauncher
from dagster_celery.tags import DAGSTER_CELERY_TASK_ID_TAG

from tapgate.assets.dagster_compat import CheckRunHealthResult, WorkerStatus

_ASKS = 3  # a worker that is reconnecting to the broker misses one
_ANSWER_SECONDS = 5

# dagster-celery declares the same task anew for each run, and Celery would warn of it in the UI's terminal.
warnings.filterwarnings("ignore", "Task name '(execute|resume)_job' is already registered")


class WatchfulCeleryLauncher(CeleryRunLauncher):
    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        """Ask the worker about the run.

        Dagster's own check goes by the task's last recorded state, which a killed worker leaves at STARTED for good.
        """
        task = run.tags.get(DAGSTER_CELERY_TASK_ID_TAG)
        if task is None:  # a command's run, in its own process
            return CheckRunHealthResult(WorkerStatus.RUNNING)
        result = self.celery.AsyncResult(task)
        if result.ready():
            return CheckRunHealthResult(WorkerStatus.FAILED, "The run's process on its worker has ended.")
        # The record of a task's start expires after a day, and then every worker is asked.
        worker = (result.info or {}).get("hostname")
        inspect = self.celery.control.inspect([worker] if worker else None, timeout=_ANSWER_SECONDS)
        for _ in range(_ASKS):
            if any(task in tasks for tasks in (inspect.query_task(task) or {}).values()):
                return CheckRunHealthResult(WorkerStatus.RUNNING)
        return CheckRunHealthResult(WorkerStatus.FAILED, f"{worker or 'Its worker'} no longer answers for the run.")

    def terminate(self, run_id: str) -> bool:
        """Cancel the run by SIGINT, on which Dagster stops the tap and records the run as cancelled."""
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished or DAGSTER_CELERY_TASK_ID_TAG not in run.tags:
            return False
        self._instance.report_run_canceling(run)
        self.celery.control.revoke(run.tags[DAGSTER_CELERY_TASK_ID_TAG], terminate=True, signal="SIGINT")
        return True
