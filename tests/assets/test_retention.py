"""What `retention` deletes of Dagster's records, and what it never does."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy as sa
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.events import AssetObservationData
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteInstigatorOrigin, RemoteRepositoryOrigin
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, TickData, TickStatus

from support.harness import stream
from support.sensors import Daemon
from support.servers.postgres import postgres_server
from tapgate.assets.dagster_compat import TABLES

ORDERS, REFUNDS = dg.AssetKey(["shop", "orders"]), dg.AssetKey(["shop", "refunds"])


@pytest.fixture
def storage(request):
    if getattr(request, "param", "sqlite") == "sqlite":
        yield {}
        return
    with postgres_server() as server:
        yield {"storage": {"postgres": {"postgres_url": server.url().replace("postgresql", "postgresql+psycopg2")}}}


@pytest.fixture
def daemon(project, storage):
    """Runs the project's jobs, recorded in its own home."""
    project.configure()
    project.script({"orders": stream(5), "refunds": stream(1)})
    (project.path / "dagster_home").mkdir()
    with dg.DagsterInstance.local_temp(str(project.path / "dagster_home"), storage) as instance:
        daemon = Daemon(project, instance)
        daemon.discover()
        yield daemon


def set_retention(project, **retention):
    project.write("tapgate.yaml", json.dumps(json.loads(project.file.read_text()) | {"retention": retention}))


def sync(daemon, *assets):
    return daemon.run("shop_sync", asset_selection=list(assets) or None).run_id


def make_old(instance, days):
    """Date all runs so far back."""
    with instance.run_storage.connect() as connection:
        then = datetime.now(UTC).replace(tzinfo=None) - timedelta(days)
        connection.execute(TABLES["runs"].update().values(create_timestamp=then))


def runs_in(instance, table):
    with instance.event_log_storage.index_connection() as connection:
        return set(connection.scalars(sa.select(TABLES[table].c.run_id))) - {""}


def run_ids(instance):
    return {run.run_id for run in instance.get_runs()}


def observe(instance, text, days_ago):
    data = dg.DagsterEvent(
        "ASSET_OBSERVATION",
        "",
        event_specific_data=AssetObservationData(dg.AssetObservation(ORDERS, text)),
    )
    instance.store_event(dg.EventLogEntry(None, "debug", "", "", time.time() - days_ago * 86_400, dagster_event=data))


@dg.asset(deps=[ORDERS])
def report() -> None:
    pass


@pytest.mark.parametrize("storage", ["sqlite", pytest.param("postgres", marks=pytest.mark.server)], indirect=True)
def test_old_runs_go_whole_and_what_is_latest_or_not_ours_stays(project, daemon):
    instance = daemon.instance
    [discovery] = run_ids(instance)
    first, with_refunds = sync(daemon), sync(daemon)
    verified = daemon.run("shop_verify").run_id
    daemon.assets = [report]
    everything = daemon.definitions().resolve_implicit_global_asset_job_def()
    users = [
        everything.execute_in_process(instance=instance, asset_selection=[ORDERS, report.key]).run_id for _ in range(2)
    ]
    by_hand = everything.execute_in_process(instance=instance, asset_selection=[ORDERS]).run_id
    project.script({"orders": stream(5), "refunds": stream(1)}, exit=1)
    failed_first, failed_last = sync(daemon, ORDERS), sync(daemon, ORDERS)
    project.script({"orders": stream(5), "refunds": stream(1)})
    everything.execute_in_process(instance=instance, asset_selection=[report.key])
    make_old(instance, 29)
    last_success = sync(daemon, ORDERS)
    for text, days_ago in [("old", 50), ("newer", 45)]:
        observe(instance, text, days_ago)
    gone = {first, by_hand, failed_first}
    snapshot = instance.get_run_by_id(by_hand).execution_plan_snapshot_id
    assert gone < runs_in(instance, "asset_check_executions")
    assert Path(instance.storage_directory(), first).exists()

    before = run_ids(instance)
    assert gone < before

    make_old(instance, 31)
    newest = sync(daemon, ORDERS)
    assert run_ids(instance) == before - gone | {newest}
    assert {discovery, with_refunds, verified, failed_last, last_success, *users} < run_ids(instance)
    assert runs_in(instance, "event_logs") | runs_in(instance, "asset_check_executions") == run_ids(instance)
    assert not [path for path in project.path.rglob("*") if path.name[:36] in gone]
    assert not instance.has_snapshot(snapshot)
    assert all(instance.has_snapshot(run.job_snapshot_id) for run in instance.get_runs())
    with instance.event_log_storage.index_connection() as connection:
        tagged = set(connection.scalars(sa.select(TABLES["asset_event_tags"].c.event_id)))
        assert tagged < set(connection.scalars(sa.select(TABLES["event_logs"].c.id)))
    assert instance.fetch_materializations(REFUNDS, limit=5).records[0].run_id == with_refunds
    assert [each.asset_observation.description for each in instance.fetch_observations(ORDERS, 5).records] == ["newer"]
    assert len(instance.all_logs("")) == 1


def test_the_home_stops_growing_at_its_megabytes(project):
    project.configure()
    project.script({f"orders_{number}": stream(1) for number in range(8)})
    set_retention(project, megabytes=1)
    sizes = []
    for _ in range(7):
        project.run("sync")
        sizes.append(sum(path.stat().st_size for path in (project.path / "dagster_home").rglob("*")))
    assert sizes[-1] - sizes[-3] < (sizes[1] - sizes[0]) / 4
    with project.instance() as instance:
        assert 2 <= instance.get_runs_count(dg.RunsFilter(job_name="shop_sync")) <= 3


def test_an_instance_of_the_users_own_is_pruned_only_when_asked(project, tmp_path_factory):
    project.configure()
    project.script({"orders": stream(5)})
    with dg.DagsterInstance.local_temp(str(tmp_path_factory.mktemp("own"))) as instance:
        daemon = Daemon(project, instance)
        daemon.discover()
        first, _ = sync(daemon), sync(daemon)
        make_old(instance, 400)
        sync(daemon)
        assert instance.has_run(first)
        set_retention(project, days="unlimited")
        sync(daemon)
        assert instance.has_run(first)
        set_retention(project, days=365)
        sync(daemon)
        assert not instance.has_run(first)


def test_the_sensor_deletes_old_ticks_of_our_sensors_only(daemon):
    instance, states = daemon.instance, {}
    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("tapgate"), "__repository__")
    hours_ago = {TickStatus.SKIPPED: (1, 7), TickStatus.SUCCESS: (7, 31 * 24)}
    for name in ("shop_drift", "users_own"):
        state = InstigatorState(
            RemoteInstigatorOrigin(repository, name), InstigatorType.SENSOR, InstigatorStatus.RUNNING
        )
        states[name] = origin, selector = state.instigator_origin_id, state.selector_id
        instance.add_instigator_state(state)
        for status, hours in ((status, hours) for status, each in hours_ago.items() for hours in each):
            at = time.time() - hours * 3600
            instance.create_tick(TickData(origin, name, InstigatorType.SENSOR, status, at, [], selector_id=selector))
    daemon.tick("shop_state")
    left = {
        (tick.status, round((time.time() - tick.timestamp) / 3600))
        for tick in instance.get_ticks(*states["shop_drift"])
    }
    assert left == {(TickStatus.SKIPPED, 1), (TickStatus.SUCCESS, 7)}
    assert len(instance.get_ticks(*states["users_own"])) == 4
