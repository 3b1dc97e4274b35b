"""The `contract` check's report, and the job that replays bad records."""

import dagster as dg
import pytest
from markdown_it import MarkdownIt

from support.harness import ID_AND_AMOUNT, stream
from tapgate.assets import load_definitions

CHECKS = dg.AssetSelection.all_asset_checks() - dg.AssetSelection.checks_for_assets("shop/_catalog")


def contract(result, name="orders"):
    [check] = [
        each
        for each in result.get_asset_check_evaluations()
        if (each.asset_key.path[-1], each.check_name) == (name, "contract")
    ]
    return check


def outcome(check):
    return "PASS" if check.passed else check.severity.value


@pytest.fixture
def replay(project, instance):
    def run(**config):
        job = load_definitions(project.path).resolve_job_def("shop_replay")
        config = {"ops": {"shop_bad_records": {"config": config}}}
        return job.execute_in_process(config, instance=instance, raise_on_error=False)

    return run


def test_the_report_has_counts_samples_modes_and_the_next_step(project, materialize):
    project.configure(contract={"types": "freeze-and-discard"})
    project.script({"orders": stream(5, "x", "y", -1)})
    check = contract(materialize())
    report = check.metadata["report"].md_str
    assert "| `amount` | types | 2 | freeze-and-discard |" in report
    assert "| `amount` | rules: `minimum` | 1 | evolve |" in report
    assert any('{"id":3}' in line and '"y"' in line for line in report.splitlines())
    assert "`tapgate bad-records replay shop --stream orders`" in report
    counts = {name: each.value for name, each in check.metadata.items() if isinstance(each, dg.IntMetadataValue)}
    assert [counts[name] for name in ("read", "bad_records", "trimmed", "violations", "still_kept")] == [4, 2, 0, 3, 2]


def test_names_and_values_stay_text(project, materialize):
    names = ["a|b", "c\\|d", "`", "![x](y)", "<b>", "www.example.com", "two\n\n# lines", "*e* ``f``"]
    records = [{"id": number, name: name} for number, name in enumerate(names)]
    project.configure(contract="freeze-and-discard")
    project.script(
        {"orders": {"properties": ID_AND_AMOUNT | {n: {"type": "integer"} for n in names}, "records": records}}
    )
    blocks = MarkdownIt("commonmark").enable("table").parse(contract(materialize()).metadata["report"].md_str)
    inlines = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inlines} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("example" in token.content for token in inlines if token.type == "text")  # it would become a link
    cells = [blocks[number + 1].children for number, block in enumerate(blocks) if block.type == "td_open"]
    shown = ["".join(token.content for token in cell) for cell in cells[::4]]
    assert sorted(shown) == sorted(name.replace("\n", "\\n") for name in names)


def test_a_secret_in_a_value_reaches_no_report(project, materialize, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    project.configure(contract="freeze-and-discard", config={"token": "${TOKEN}"})
    project.script({"orders": stream("is hunter2-hunter2", "plain")})
    for result in (materialize(), materialize(CHECKS)):
        assert "plain" in str(contract(result).metadata)
        assert "hunter2" not in str(contract(result))
    monkeypatch.delenv("TOKEN")
    definitions = dg.Definitions.merge(
        load_definitions(project.path), dg.Definitions(jobs=[dg.define_asset_job("checks", CHECKS)])
    )
    check = contract(definitions.resolve_job_def("checks").execute_in_process())
    assert (outcome(check), "hunter2" in str(check)) == ("WARN", False)


def test_checks_alone_judge_what_is_kept_and_pass_after_a_replay(project, materialize, replay):
    project.configure(contract="freeze-and-discard")
    project.script({"orders": stream(5, "x"), "refunds": stream("y")})
    materialize()
    project.script({"orders": stream(), "refunds": stream()})
    later = contract(materialize())
    assert (outcome(later), later.metadata["still_kept"].value) == ("PASS", 1)
    calls = project.tap_calls()
    assert outcome(contract(materialize(CHECKS))) == "WARN"

    assert not replay(contract="types=evolve", dry_run=True).get_asset_materialization_events()
    assert project.amounts("shop.orders") == [5]
    refused = replay(streams=["orders"])
    assert refused.asset_observations_for_node("shop_bad_records")[0].metadata["replay_refused"].value == 1

    result = replay(streams=["orders"], contract="types=evolve")
    [made] = result.asset_materializations_for_node("shop_bad_records")
    assert made.asset_key.path == ["shop", "orders"]
    assert (made.metadata["replay_replayed"].value, made.metadata["dagster/row_count"].value) == (1, 2)
    assert project.rows("select id, amount__v_string from shop.orders order by id") == [(1, None), (2, "x")]
    assert outcome(contract(result)) == "PASS"
    checked = materialize(CHECKS)
    assert (outcome(contract(checked)), outcome(contract(checked, "refunds"))) == ("PASS", "WARN")
    assert project.tap_calls() == calls


def test_past_max_bad_the_stored_check_fails_until_enough_is_replayed(project, materialize, replay):
    project.configure(contract={"types": "freeze-and-discard", "rules": "freeze-and-discard", "max_bad": 1})
    project.script({"orders": stream(1, 2, 3, -4)})  # an earlier run's bad record does not count
    materialize()
    project.script({"orders": stream(1, 2, 3, -4, "x", -1)})
    materialize()
    assert outcome(contract(materialize(CHECKS))) == "ERROR"
    assert outcome(contract(replay(reasons=["types"], contract="types=evolve"))) == "WARN"


def test_a_stop_fails_the_stored_check_until_a_later_run_commits(project, materialize):
    project.configure(contract="freeze-and-raise")
    project.script({"orders": stream(5, "x")})
    for check in (contract(materialize()), contract(materialize(CHECKS))):
        assert (outcome(check), "Sync again" in check.metadata["report"].md_str) == ("ERROR", True)
    project.script({"orders": stream(5)})
    materialize()
    assert outcome(contract(materialize(CHECKS))) == "WARN"


def test_a_misspelt_filter_fails_the_replay(project, materialize, replay):
    project.configure()
    project.script({"orders": stream(5)})
    materialize()
    for config, said in [({"reasons": ["type"]}, "`types`"), ({"streams": ["order"]}, "`orders`")]:
        assert f"Did you mean {said}" in replay(**config).failure_data_for_node("shop_bad_records").error.message


def test_a_failed_check_blocks_and_keeps_its_samples_until_they_are_dismissed(project, materialize, instance):
    @dg.asset(deps=[["shop", "orders"]])
    def model() -> None:
        pass

    project.configure(contract={"types": "freeze-and-discard", "max_bad": 0})
    project.script({"orders": stream(5, "forty"), "refunds": stream(1)})
    assert contract(materialize()).description.count("forty") == 1
    project.script({"orders": stream(5, "forty", 7), "refunds": stream(1)})
    synced = materialize(None, model)
    assert not synced.success and synced.is_node_untouched("model")
    for result in (synced, materialize(CHECKS)):
        assert (outcome(contract(result)), outcome(contract(result, "refunds"))) == ("ERROR", "PASS")
        assert contract(result).description.count("forty") == 1
        assert "`tapgate bad-records dismiss shop --stream orders`" in contract(result).description
    assert project.amounts("shop.orders") == [5, 7]

    dismissal = load_definitions(project.path).resolve_job_def("shop_dismiss").execute_in_process(instance=instance)
    assert outcome(contract(dismissal)) == "PASS"
    assert materialize(None, model).is_node_success("model")


def test_a_tap_that_dies_does_not_turn_a_failed_check_green(project, materialize):
    project.configure(contract={"types": "freeze-and-discard", "max_bad": 0})
    project.script({"orders": stream("x")})
    materialize()
    project.script({"orders": stream("x", 6)}, exit=1)
    assert outcome(contract(materialize())) == "ERROR"


def test_dismissing_lines_of_no_stream_evaluates_every_streams_check(project, materialize):
    project.configure(contract={"max_bad": 0})
    for stdout in (["debug"], []):
        project.script({"orders": stream(5), "refunds": stream(1)}, stdout=stdout)
        result = materialize()
        assert [outcome(contract(result, name)) for name in ("orders", "refunds")] == ["ERROR", "ERROR"]
    result = load_definitions(project.path).resolve_job_def("shop_dismiss").execute_in_process()
    assert [outcome(contract(result, name)) for name in ("orders", "refunds")] == ["PASS", "PASS"]
