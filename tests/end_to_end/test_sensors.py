import json
import os
from datetime import UTC, datetime

from end_to_end.dagster_ui import ask, launch_job, materializable, ui
from support.harness import ID_AND_AMOUNT, stream, wait_until
from support.sensors import slack

OWN_ASSET = """
import dagster as dg

@dg.asset(deps=[["shop", "orders"]])
def revenue(): ...
"""
TEXT = {"type": ["string", "null"]}


def failed_check(url):
    """The metadata of `schema_drift`, if its last result is a failure."""
    entries = "label ... on MarkdownMetadataEntry { mdStr } ... on IntMetadataEntry { intValue }"
    query = f"""{{ assetCheckExecutions(assetKey: {{path: ["shop", "_catalog"]}}, checkName: "schema_drift", limit: 1)
        {{ status evaluation {{ metadataEntries {{ {entries} }} }} }} }}"""
    for each in ask(url, query)["assetCheckExecutions"]:
        if each["status"] == "FAILED":
            return {e["label"]: e.get("mdStr", e.get("intValue")) for e in each["evaluation"]["metadataEntries"]}
    return None


def schedule_skip(url):
    """Why the schedule would skip now, as the UI's preview of a tick tells."""
    selector = '{repositoryLocationName: "tapgate", repositoryName: "__repository__", scheduleName: "shop_schedule"}'
    query = f"""mutation {{ scheduleDryRun(selectorData: {selector}, timestamp: {datetime.now(UTC).timestamp()})
        {{ ... on DryRunInstigationTick {{ evaluationResult {{ skipReason runRequests {{ runKey }} }} }} }} }}"""
    result = ask(url, query)["scheduleDryRun"]["evaluationResult"]
    assert bool(result["skipReason"]) != bool(result["runRequests"])
    return result["skipReason"]


def test_the_daemon_syncs_a_new_stream_and_pauses_on_a_retyped_column(project, monkeypatch):
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))
    project.configure(on_drift="sync", discover_every="5s", notify="${HOOK}")
    project.script({"orders": stream(5)})
    project.write("definitions.py", OWN_ASSET)
    with slack() as webhook:
        project.write(".env", f"HOOK={webhook.url}")
        project.run("discover")
        project.script({"orders": stream(5), "refunds": stream(1)})
        with ui(project) as url:
            wait_until(lambda: "shop/refunds" in materializable(url), "the new stream is in the graph")
            synced = (
                '{ runsOrError(filter: {pipelineName: "shop_sync", statuses: [SUCCESS]}) { ... on Runs { count } } }'
            )
            wait_until(lambda: ask(url, synced)["runsOrError"]["count"], "the sensor's sync has ended")

            project.configure(on_drift="pause", discover_every="5s", notify="${HOOK}")
            sensor = "{ repositoriesOrError { ... on RepositoryConnection { nodes { sensors { description } } } } }"
            wait_until(lambda: "on_drift: pause" in json.dumps(ask(url, sensor)), "the setting is loaded")
            going = "{ runsOrError(filter: {statuses: [NOT_STARTED, STARTING, STARTED]}) { ... on Runs { count } } }"
            wait_until(lambda: not ask(url, going)["runsOrError"]["count"], "no run has the old setting")
            changed = stream(5, properties={**ID_AND_AMOUNT, "amount": TEXT, "coupon": TEXT})
            project.script({"orders": changed, "refunds": stream(1)})
            wait_until(lambda: len(webhook.messages) > 1, "the sensor tells of the pause")
            assert "shop is paused: 2 schema changes, 1 breaking" in webhook.texts()[1]
            check = wait_until(lambda: failed_check(url), "the check fails")
            assert (check["fields_added"], check["fields_retyped"], check["downstream_assets"]) == (1, 1, 1)
            assert "| `amount retyped from integer to text` | breaking |" in check["report"]
            assert "| revenue |" in check["report"]
            assert "coupon added" in schedule_skip(url)

            launch_job(url, "shop_discover", {"ops": {"shop_catalog": {"config": {"accept": True}}}})
            wait_until(lambda: not schedule_skip(url), "the pause ends")
    assert project.amounts("shop.refunds") == [1]
    with project.instance() as instance:
        assert len([run for run in instance.get_runs() if run.job_name == "shop_sync"]) == 1
    files = [project.path / "ui.log", *(project.path / "dagster_home").rglob("*")]
    assert not [file for file in files if file.is_file() and b"not-for-logs" in file.read_bytes()]
