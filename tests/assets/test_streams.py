import json
import re

import dagster as dg

from support.harness import stream


def materialized(result):
    events = result.get_asset_materialization_events()
    return {each.asset_key.path[-1]: values(each.materialization.metadata) for each in events}


def values(metadata):
    return {name: value.value for name, value in metadata.items()}


def checks(result):
    return {(each.asset_key.path[-1], each.check_name): each for each in result.get_asset_check_evaluations()}


def outcomes(result):
    return {key: "PASS" if each.passed else each.severity.value for key, each in checks(result).items()}


@dg.asset(deps=[dg.AssetKey(["shop", "orders"])])
def downstream() -> None:
    pass


def test_one_tap_feeds_every_stream_and_each_shows_its_load(project, materialize):
    project.configure(contract="freeze-and-discard")
    project.script({"orders": stream(5, -1, 7), "refunds": stream()})
    result = materialize(None, downstream)
    assert project.amounts("shop.orders") == [5, 7]
    assert [call["discover"] for call in project.tap_calls()] == [True, False]

    assert materialized(result).keys() == {"orders", "refunds", "downstream"}
    orders = materialized(result)["orders"]
    assert [orders[name] for name in ("dagster/row_count", "read", "written", "kept_aside")] == [2, 3, 2, 1]
    assert json.loads(orders["bookmark"]) == {"sent": 3}
    assert {"id", "amount"} < {column.name for column in orders["dagster/column_schema"].columns}
    assert orders["schema_changes"] > 0
    assert outcomes(result) == {
        ("orders", "contract"): "WARN",
        ("orders", "row_counts"): "PASS",
        ("refunds", "contract"): "PASS",
        ("refunds", "row_counts"): "PASS",
    }
    [violation] = checks(result)["orders", "contract"].metadata["violations_by_field"].records
    assert violation.data == {"field": "amount", "reason": "rules", "keyword": "minimum", "count": 1}


def test_a_subset_runs_alone_and_uninvited_streams_are_recorded(project, materialize):
    project.configure()
    project.script({"orders": stream(5), "refunds": stream(1)})
    assert materialized(materialize(["shop/orders"])).keys() == {"orders"}
    project.script({"orders": stream(5), "refunds": stream(1), "New-One": stream(-2, uninvited=True)})
    result = materialize()
    assert materialized(result).keys() == {"orders", "refunds", "new_one"}
    assert outcomes(result)["new_one", "contract"] == "WARN"
    assert project.amounts("shop.new_one") == [-2]


def test_a_stop_fails_its_stream_and_the_others_materialize(project, materialize):
    project.configure()
    project.script({"refunds": stream(1), "orders": stream(5)})
    materialize()
    project.script({"refunds": stream(1, 2), "orders": stream(5, 6, "![x](y)")})
    result = materialize(None, downstream, contract="freeze-and-raise")
    assert not result.success
    assert materialized(result).keys() == {"refunds"}
    assert outcomes(result) == {
        ("orders", "contract"): "ERROR",
        ("orders", "row_counts"): "PASS",
        ("refunds", "contract"): "PASS",
        ("refunds", "row_counts"): "PASS",
    }
    assert (project.amounts("shop.orders"), project.amounts("shop.refunds")) == ([5], [1, 2])
    said = checks(result)["orders", "contract"].description
    assert re.search(r"`` ?Stream 'orders' broke .*!\[x\]\(y\).*``", said)


def test_past_max_bad_the_load_commits_and_downstream_is_blocked(project, materialize):
    project.configure(contract={"types": "freeze-and-discard", "max_bad": 0})
    project.script({"orders": stream(5, "x"), "refunds": stream(1)})
    result = materialize(None, downstream)
    assert not result.success
    assert materialized(result).keys() == {"orders", "refunds"}
    assert (outcomes(result)["orders", "contract"], outcomes(result)["refunds", "contract"]) == ("ERROR", "PASS")
    assert project.amounts("shop.orders") == [5]


def test_stray_lines_show_in_the_check(project, materialize):
    project.configure()
    project.script({"orders": stream(5)}, stdout=["print('debug')"])
    check = checks(materialize())["orders", "contract"]
    assert (check.passed, check.metadata["stray_lines"].value) == (False, 1)


def test_a_failed_tap_materializes_nothing_but_shows_what_committed(project, materialize):
    project.configure()
    project.script({"orders": stream(5)}, exit=1)
    result = materialize(None, downstream)
    assert (result.success, materialized(result)) == (False, {})
    assert result.asset_observations_for_node("shop_streams")[0].metadata["written"].value == 1


def test_checks_alone_read_what_is_stored_and_start_no_tap(project, materialize):
    project.configure(contract="freeze-and-discard")
    project.script({"orders": stream(5, "x"), "refunds": stream(1)})
    materialize(["shop/orders"])
    calls = project.tap_calls()
    result = materialize(dg.AssetSelection.checks_for_assets("shop/orders", "shop/refunds"))
    assert project.tap_calls() == calls
    assert outcomes(result) == {
        ("orders", "contract"): "WARN",
        ("orders", "row_counts"): "PASS",
        ("refunds", "contract"): "WARN",
        ("refunds", "row_counts"): "WARN",
    }


def test_full_refresh_by_run_config(project, materialize):
    project.configure()
    project.script({"orders": stream(5, 6)})
    materialize()
    project.script({"orders": stream(7)})
    materialize(full_refresh=True)
    assert project.amounts("shop.orders") == [7]


def test_the_taps_log_reaches_dagster_whole_in_few_events(project, materialize, instance):
    metric = 'INFO METRIC: {"type": "counter", "metric": "record_count", "value": 41}'
    project.configure()
    project.script({"orders": stream(5)}, stderr=[metric, *(f"line {number} of 100%" for number in range(150))])
    messages = [entry.user_message for entry in instance.all_logs(materialize().run_id) if not entry.is_dagster_event]
    assert "record_count" in "".join(messages)
    assert "".join(messages).count("of 100%") == 150
    assert len(messages) < 75


def test_tables_that_appear_at_run_time_show_as_assets(project, materialize):
    project.configure(route={"table": "of_{amount}"})
    project.script({"orders": stream(5, 7, None), "refunds": stream(5)})
    result = materialize()
    shown = materialized(result)
    assert [shown["of_5"][name] for name in ("dagster/row_count", "written", "streams")] == [2, 2, "orders, refunds"]
    assert [row.data["table"] for row in shown["orders"]["routed_to"].records] == ["of_5", "of_7"]
    assert (outcomes(result)["orders", "contract"], outcomes(result)["orders", "row_counts"]) == ("WARN", "PASS")
    assert project.amounts("shop.of_7") == [7]
