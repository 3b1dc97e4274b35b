import dagster as dg
import pytest

from support.harness import stream
from tapgate.assets import load_definitions
from tapgate.core.errors import ConfigError


def verdicts(result):
    checks = (check for check in result.get_asset_check_evaluations() if check.check_name == "matches_source")
    return {check.asset_key.path[-1]: check for check in checks}


def test_only_the_verify_job_compares_and_other_runs_keep_its_verdict(project, materialize, instance):
    project.configure()
    project.script({"orders": stream(5, 7), "refunds": stream(1)})
    assert not verdicts(materialize())
    project.script({"orders": stream(6, 7), "refunds": stream(1)})
    definitions = load_definitions(project.path)

    def run(job, **config):
        run_config = {"ops": {"shop_matches_source": {"config": config}}} if config else None
        return definitions.resolve_job_def(job).execute_in_process(run_config, instance)

    found = verdicts(run("shop_verify"))
    assert {name: check.passed for name, check in found.items()} == {"orders": False, "refunds": True}
    assert found["orders"].metadata["samples"].records[0].data == {
        "difference": "different",
        "row": '{"id":1}',
        "columns": "amount",
    }

    calls = len(project.tap_calls())
    assert not verdicts(run("shop_sync"))
    repeated = verdicts(materialize())["orders"]
    assert (repeated.passed, repeated.metadata["verified_at"]) == (False, found["orders"].metadata["verified_at"])
    assert len(project.tap_calls()) == calls + 2

    repaired = run("shop_verify", repair=True)
    assert verdicts(repaired)["orders"].passed
    assert [event.asset_key for event in repaired.get_asset_materialization_events()] == [
        dg.AssetKey(["shop", "orders"])
    ]
    assert project.amounts("shop.orders") == [6, 7]


@pytest.mark.parametrize(("given", "cron"), [("6h", "0 */6 * * *"), ("1d", "0 0 * * *"), ("5 3 * * 1", "5 3 * * 1")])
def test_verify_every_schedules_the_job(project, given, cron):
    project.configure(verify_every=given, streams={"orders": {}})
    schedule = load_definitions(project.path).resolve_schedule_def("shop_verify_schedule")
    assert (schedule.cron_schedule, schedule.job_name) == (cron, "shop_verify")
    assert schedule.default_status is dg.DefaultScheduleStatus.RUNNING


@pytest.mark.parametrize("given", ["7h", "nightly", "99 * * * *"])
def test_a_rhythm_that_no_schedule_can_keep_is_refused(project, given):
    project.configure(verify_every=given, streams={"orders": {}})
    with pytest.raises(ConfigError, match=r"verify_every.*cron expression"):
        load_definitions(project.path)
