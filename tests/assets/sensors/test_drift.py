import shutil

import dagster as dg
import pytest
from filelock import FileLock

from support.harness import ID_AND_AMOUNT, stream
from tapgate.core.errors import ConfigError
from tapgate.core.report import Observer
from tapgate.project.project import read_project

TEXT = {"type": ["string", "null"]}
UPDATED = {"updated": {"type": ["string", "null"], "format": "date-time"}}


def orders(**fields):
    return stream(5, properties={**ID_AND_AMOUNT, **fields})


def value(check, name):
    return check.metadata[name].value


def report(check, name="report"):
    return value(check, name).replace("\\", "").replace("`", "")


def jobs(tick):
    return [request.job_name for request in tick.run_requests]


def start(project, daemon, streams=None, /, **settings):
    project.configure(**settings)
    project.script(streams or {"orders": orders()})
    assert daemon.discover().passed


def test_the_check_lists_each_change_once_with_what_the_contract_will_do(project, daemon):
    streams = {"orders": orders(note=TEXT), "refunds": stream(), "audit": stream()}
    start(project, daemon, streams, select=["!audit"], contract={"columns": "freeze-and-trim"})
    project.script({"orders": orders(amount=TEXT, coupon=TEXT), "gifts": stream(), "audit": orders(who=TEXT)})
    check = daemon.discover()
    assert (check.passed, check.severity.value) == (False, "WARN")
    counted = ("streams_added", "streams_removed", "fields_added", "fields_removed", "fields_retyped", "keys_changed")
    assert [value(check, name) for name in (*counted, "changes", "breaking")] == [1, 1, 1, 1, 1, 0, 5, 3]
    assert "| orders | coupon added as text | additive | records load without it (columns: freeze-and-trim)" in report(
        check
    )
    assert "| orders | amount retyped from integer to text | breaking |" in report(check)
    assert daemon.schedule().run_requests

    again = daemon.discover()
    assert (again.passed, value(again, "changes")) == (True, 0)
    assert "coupon" in report(again, "last_drift")


def test_an_edit_of_the_settings_is_no_drift(project, daemon):
    start(project, daemon, {"orders": orders(note=TEXT), "refunds": stream()}, on_drift="pause")
    project.configure(on_drift="pause", select=["orders"], keys=["amount"], exclude=["note"])
    project.script({"orders": orders(), "refunds": orders(note=TEXT)})
    assert daemon.discover().passed


def test_a_source_that_only_a_sync_discovered_is_compared_with_that_catalog(project, daemon):
    project.configure()
    project.script({"orders": orders()})
    read_project(project.file).source("shop").discover(Observer())
    assert not (project.path / "warehouse.duckdb").exists()
    project.script({"orders": orders(note=TEXT)})
    assert value(daemon.discover(), "fields_added") == 1


def test_a_pause_outlasts_the_work_folder_and_ends_when_accepted(project, daemon):
    start(project, daemon, on_drift="pause")
    project.script({"orders": orders(note=TEXT)})
    assert daemon.discover().severity.value == "ERROR"
    shutil.rmtree(project.path / ".tapgate")
    with dg.DagsterInstance.ephemeral() as daemon.instance:
        assert "orders: note added as text" in daemon.schedule().skip_message
        assert value(daemon.discover(), "paused") is True

        calls = project.tap_calls()
        check = dg.AssetCheckKey(dg.AssetKey(["shop", "_catalog"]), "schema_drift")
        only_check = (
            daemon.definitions()
            .resolve_job_def("shop_discover")
            .get_subset(asset_selection=set(), asset_check_selection={check})
        )
        (stored,) = only_check.execute_in_process().get_asset_check_evaluations()
        assert (stored.passed, project.tap_calls()) == (False, calls)

        assert daemon.discover(accept=True).passed
        assert daemon.schedule().run_requests
        assert daemon.discover().passed


def test_a_pause_ends_when_the_source_takes_its_change_back(project, daemon):
    start(project, daemon, on_drift="pause")
    project.script({"orders": orders(note=TEXT)})
    daemon.discover()
    project.script({"orders": orders()})
    assert daemon.discover().passed
    assert daemon.schedule().run_requests


@pytest.mark.parametrize(
    ("settings", "after"),
    [
        ({}, {**orders(**UPDATED), "entry": {"key_properties": []}}),
        ({"streams": {"orders": {"replication_key": "updated"}}}, orders()),
        ({"keys": ["updated"]}, orders()),
    ],
)
def test_a_lost_key_always_pauses(project, daemon, settings, after):
    start(project, daemon, {"orders": orders(**UPDATED)}, on_drift="sync", **settings)
    project.script({"orders": after})
    assert "| key lost |" in report(daemon.discover())
    assert "a key was lost" in daemon.schedule().skip_message
    assert not daemon.tick("shop_drift").run_requests


def test_a_busy_destination_holds_up_no_tick_and_hides_no_pause(project, daemon):
    with dg.instance_for_test() as daemon.instance:  # a schedule takes no ephemeral one
        start(project, daemon, on_drift="pause")
        with FileLock(project.path / "warehouse.duckdb.lock"):
            assert daemon.schedule().run_requests
        project.script({"orders": orders(note=TEXT)})
        daemon.discover()
        with FileLock(project.path / "warehouse.duckdb.lock"):
            assert "is paused" in daemon.schedule().skip_message
            assert "busy" in daemon.tick("shop_drift").skip_message
            assert "busy" in daemon.tick("shop_state").skip_message


def test_discovery_goes_on_without_a_destination_but_accepts_nothing(project, daemon):
    project.configure(dataset="${UNSET}")
    project.script({"orders": orders()})
    check = daemon.discover()
    assert (check.passed, "UNSET is not set" in check.description) == (False, True)
    assert not daemon.run("shop_discover", {"ops": {"shop_catalog": {"config": {"accept": True}}}}).success


def test_the_sensor_requests_discovery_at_its_interval(project, daemon):
    project.configure(discover_every="2h")
    project.script({"orders": orders()})
    assert jobs(daemon.tick("shop_drift")) == ["shop_discover"]
    assert not jobs(daemon.tick("shop_drift", later=7000))
    assert jobs(daemon.tick("shop_drift", later=300)) == ["shop_discover"]
    assert not project.tap_calls()

    daemon.ahead, daemon.cursors = 0, {}
    daemon.discover()
    assert "next discovery is in 119m" in daemon.tick("shop_drift").skip_message


def test_sync_starts_one_run_for_additive_changes_and_none_for_breaking_ones(project, daemon):
    start(project, daemon, on_drift="sync")
    assert not jobs(daemon.tick("shop_drift"))
    project.script({"orders": orders(note=TEXT), "refunds": stream(1)})
    daemon.discover()
    assert jobs(daemon.tick("shop_drift")) == ["shop_sync"]
    assert not jobs(daemon.tick("shop_drift"))

    project.script({"orders": orders(note=TEXT, more=TEXT), "refunds": stream(1)})
    daemon.discover()
    project.script({"orders": orders(), "refunds": stream(1)})
    daemon.discover()
    assert not jobs(daemon.tick("shop_drift"))


def test_each_event_is_posted_once_as_text_with_the_assets_below_it(project, daemon, webhook):
    daemon.translation = lambda spec: spec.replace_attributes(key=spec.key.with_prefix("raw"))
    daemon.assets = [dg.AssetSpec("revenue", deps=[["raw", "shop", "orders"]]), dg.AssetSpec("board", deps=["revenue"])]
    start(project, daemon, on_drift="pause", notify="${HOOK}")
    project.script({"orders": orders(**{"<!channel> | [a](b)": TEXT})})
    assert r"| ` <!channel>  `\|`  [a](b) added as text ` |" in value(daemon.discover(), "report")
    for _ in range(2):
        daemon.tick("shop_drift")
        daemon.discover()
    (message,) = webhook.messages
    assert "- orders: &lt;!channel&gt; | [a](b) added as text; its column is added" in message["text"]
    assert "Downstream assets: board, revenue" in message["text"]
    assert message["mrkdwn"] is False

    daemon.discover(accept=True)
    daemon.tick("shop_drift")
    assert webhook.texts()[1].startswith("shop: accepted 1 schema change")


def test_a_failing_webhook_loses_no_event_and_shows_no_url(project, daemon, webhook, monkeypatch, capfd):
    start(project, daemon, notify="${HOOK}")
    daemon.tick("shop_drift")
    for fields in ({"a": TEXT}, {"a": TEXT, "b": TEXT}):
        project.script({"orders": orders(**fields)})
        daemon.discover()
    said = []
    for webhook.status in (500, 302):
        said.append(daemon.tick("shop_drift").skip_message)
        assert f"status {webhook.status}. Check its URL. Events kept for the next tick: 2." in said[-1]
    with monkeypatch.context() as patch:
        patch.setenv("HOOK", f"{webhook.url} with a space")
        said.append(daemon.tick("shop_drift").skip_message)
    assert "cannot be reached" in said[-1]
    assert "not-for-logs" not in "".join([*said, *capfd.readouterr(), daemon.cursors["shop_drift"]])

    webhook.status = 200
    daemon.tick("shop_drift")
    daemon.tick("shop_drift")
    assert [text.splitlines()[1][:11] for text in webhook.texts()] == ["- orders: a", "- orders: b"]


def test_the_command_shows_a_pause_and_accepts_it(project, daemon):
    start(project, daemon, on_drift="pause")
    project.script({"orders": orders(note=TEXT)})
    assert "additive  orders: note added as text" in project.run("discover").stdout
    assert "shop is paused" in project.run("sync").stderr
    assert "Name it" in project.run("discover", "--accept", exit=2).stderr
    assert "accepted 1 schema change" in project.run("discover", "shop", "--accept").stdout
    assert daemon.schedule().run_requests


@pytest.mark.parametrize("setting", [{"discover_every": 60}, {"discover_every": "0s"}, {"freshness": "59s"}])
def test_a_bad_time_is_refused_with_its_line(project, setting):
    project.configure(**setting)
    with pytest.raises(ConfigError, match=rf"tapgate\.yaml:\d+: sources\.shop\.{next(iter(setting))}: .* such as 90m"):
        read_project(project.file)
