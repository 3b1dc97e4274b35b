import json
import os
import subprocess

from end_to_end.dagster_ui import ask, launch, materializable, outcome, ui
from support.harness import REPOSITORY, free_port, is_running, stream, wait_until

OWN_ASSET = """
import dagster as dg

@dg.asset(ins={"orders": dg.AssetIn(["shop", "orders"])}, io_manager_key="warehouse")
def doubled(orders):
    return orders[["id"]].assign(amount=orders["amount"] * 2)
"""


def test_the_demo_materializes_from_the_browser_and_shows_its_checks(project, page):
    project.run("init", ".", "--demo")
    # The hourly schedule could start a run of its own meanwhile.
    project.write("tapgate.yaml", project.file.read_text().replace("schedule:", "# schedule:"))
    markup = "![x](y) www.example.com <b>`|"
    project.write("data/orders/2025-03.jsonl", json.dumps({"id": 1, "customer_id": 1, "status": markup, "total": 1}))
    with ui(project) as url:
        page.goto(f"{url}/asset-groups")
        page.get_by_text("reports").first.wait_for()
        page.get_by_text("Materialize all").click()
        page.get_by_text("Launched run").wait_for()
        assert outcome(url) == "SUCCESS"
        page.goto(f"{url}/assets/shop/orders?view=checks")
        page.get_by_text("row_counts").first.wait_for()
        report = page.get_by_text("Kept aside: 4.").first.locator("..")
        rows = [row.split("\t") for row in report.inner_text().splitlines()]
        assert ["status", "rules: enum", "2", "freeze-and-discard"] in rows
        assert f'status: "{markup}" breaks enum' in report.inner_text()
        assert "tapgate bad-records replay shop --stream orders" in report.inner_text()
        assert report.locator("a, img, b").count() == 0
    revenue = """
        select country, count(*), sum(total) from shop.orders join shop.customers on customer_id = customers.id
        where status != 'cancelled' group by country order by country"""
    assert project.rows("select country, orders, revenue from reports.revenue_by_country order by 1") == project.rows(
        revenue
    )


def test_streams_appear_after_discovery_and_a_cancel_leaves_no_tap(project):
    project.configure()
    project.script({"orders": stream(5)})
    project.write("definitions.py", OWN_ASSET)
    with ui(project) as url:
        assert wait_until(lambda: materializable(url), "the project loads") == {"shop/_catalog", "doubled"}
        launch(url, "shop/_catalog")
        assert outcome(url) == "SUCCESS"
        wait_until(lambda: "shop/orders" in materializable(url), "the stream appears")
        launch(url, "shop/orders", "doubled")
        assert outcome(url) == "SUCCESS"
        assert project.amounts("public.doubled") == [10]

        project.script({"orders": stream(5)}, hang=True)
        run = launch(url, "shop/orders")
        wait_until((project.path / "hanging").exists, "the tap hangs")
        ask(url, f'mutation {{ terminateRun(runId: "{run}") {{ __typename }} }}')
        assert outcome(url) == "CANCELED"
        wait_until(lambda: not is_running(project.tap_calls()[-1]["pid"]), "the tap is gone")

        (project.path / "hanging").unlink()
        launch(url, "shop/orders")
        wait_until((project.path / "hanging").exists, "the tap hangs again")
    wait_until(lambda: not is_running(project.tap_calls()[-1]["pid"]), "the tap has gone with the UI")


def test_the_root_workspace_opens_the_demo(project):
    port = free_port()
    words = ("--workspace", str(REPOSITORY / "workspace.yaml"), "--host", "127.0.0.1", "--port", str(port))
    words += ("--uvicorn-log-level", "info")
    project.write("dagster.yaml", (REPOSITORY / "dagster_home" / "dagster.yaml").read_text())
    env = os.environ | {"DAGSTER_HOME": str(project.path)}
    with project.started(*words, program="dagster-webserver", env=env, stderr=subprocess.STDOUT) as process:
        assert any("Uvicorn running" in line for line in process.stdout)
        assert {"shop/_catalog", "shop/orders", "reports/revenue_by_country"} < materializable(
            f"http://127.0.0.1:{port}"
        )
