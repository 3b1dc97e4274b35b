"""A run of many streams records what Dagster's own ways would, at a cost that is counted here."""

from collections import Counter
from contextlib import contextmanager

import dagster as dg
import sqlalchemy as sa

from support.harness import stream
from support.sensors import Daemon
from tapgate.assets.dagster_compat import TABLES, BatchedEventLog
from tapgate.cli.worker_home import dagster_environment
from tapgate.project.project import read_project


@contextmanager
def project_instance(project):
    """The instance as `tapgate ui` and the runs that it launches open it."""
    with dg.DagsterInstance.from_config(dagster_environment(read_project(project.file))["DAGSTER_HOME"]) as instance:
        yield instance


@contextmanager
def counting(event):
    seen = []

    def note(*_):
        seen.append(1)

    sa.event.listen(sa.Engine, event, note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, event, note)


def recorded(instance, run_id):
    with instance.event_log_storage.index_connection() as connection:
        names = ("event_logs", "asset_keys", "asset_event_tags", "asset_check_executions")
        rows = {name: connection.execute(sa.select(TABLES[name]).order_by("id")).all() for name in names}
    with instance.event_log_storage.run_connection(run_id) as connection:
        rows["run"] = connection.execute(sa.select(TABLES["event_logs"]).order_by("id")).all()
    return {name: [{**row._mapping, "create_timestamp": None} for row in found] for name, found in rows.items()}


def test_batches_leave_the_rows_that_dagsters_own_event_log_does(project, tmp_path_factory):
    project.configure(contract="freeze-and-discard")
    project.script({"orders": stream(5, -1), "refunds": stream(1)})
    with (
        project_instance(project) as batched,
        dg.DagsterInstance.local_temp(str(tmp_path_factory.mktemp("a"))) as plain,
    ):
        assert isinstance(batched.event_log_storage, BatchedEventLog)
        daemon = Daemon(project, batched)
        daemon.discover()
        runs = [daemon.run("shop_sync").run_id for _ in range(2)]
        for run in reversed(batched.get_runs()):
            for event in batched.all_logs(run.run_id):
                plain.event_log_storage.store_event(event)
        assert recorded(batched, runs[-1]) == recorded(plain, runs[-1])

        orders = dg.AssetKey(["shop", "orders"])
        [latest] = batched.fetch_materializations(orders, limit=1).records
        check = batched.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(orders, "contract"))
        assert (check.run_id, check.evaluation.target_materialization_data.storage_id) == (runs[-1], latest.storage_id)
        assert latest.asset_materialization.tags["dagster/input_event_pointer/shop/_catalog"].isdigit()
    with project.instance() as as_dagster_opens_it:
        assert as_dagster_opens_it.has_run(runs[-1])


def test_more_unchanged_streams_cost_no_more_transactions_and_seven_events_each(project):
    project.configure()
    costs = []
    with project_instance(project) as instance:
        daemon = Daemon(project, instance)
        for streams in (2, 12):
            project.script({f"orders_{number}": stream(1) for number in range(streams)})
            daemon.discover(accept=True)
            daemon.run("shop_sync")
            job = daemon.definitions().resolve_job_def("shop_sync")
            with counting("commit") as commits:
                run_id = job.execute_in_process(instance=instance).run_id
            costs.append((len(commits), Counter(event.dagster_event_type for event in instance.all_logs(run_id))))
        assert not [event for event in instance.all_logs(run_id) if "orders_0_contract" in event.user_message]
    (few_commits, few_events), (many_commits, many_events) = costs
    assert many_commits - few_commits < 5  # the run's log is written by the clock
    assert {kind.value: count / 10 for kind, count in (many_events - few_events).items() if kind} == {
        "ASSET_MATERIALIZATION_PLANNED": 1,
        "ASSET_CHECK_EVALUATION_PLANNED": 2,
        "STEP_OUTPUT": 1,
        "ASSET_MATERIALIZATION": 1,
        "ASSET_CHECK_EVALUATION": 2,
    }
