"""Any Singer target: what it is sent, and that nothing commits until it has acknowledged that."""

import io
import json
import re

import dagster as dg
import pyarrow as pa
import pytest

from destinations import test_meaning
from support.cases import CASES, check_case, unmet
from support.destinations.backend import Dataset
from support.destinations.target import SCRIPTED_TARGET, SECRET, ScriptedTarget, received
from support.harness import stream
from support.warehouse import messages
from tapgate.assets import load_definitions
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.capabilities import Capabilities
from tapgate.core.errors import ConfigError
from tapgate.pipeline import stored
from tapgate.project.project import read_project

KEYED = 'SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":["integer","null"],"maximum":9}}\n'
MORE_THAN_A_PIPE = KEYED + "\n".join(f'RECORD t {{"id":{id}}}' for id in range(2000)) + "\nRECORD t {}\nSTATE 1"
DISCARD = {"contract": "freeze-and-discard"}


@pytest.fixture
def target(tmp_path):
    return Dataset(tmp_path, ScriptedTarget())


def records(target, *names):
    return [[each["record"].get(name, "-") for name in names] for each in received(target.folder, "RECORD")]


def versions(target):
    return [(each["type"][0], each.get("version")) for each in received(target.folder, "RECORD", "ACTIVATE_VERSION")]


def said(target):
    return "\n".join(target.told.heard)


NUMBER_CASES = [
    name
    for name, case in CASES.items()
    if re.match("values: .*(decimal|variant|digit)", name)
    and not unmet(case.get("needs", []), Capabilities(holds_rows=False))
]


@pytest.mark.parametrize("name", NUMBER_CASES)
def test_case(target, name):
    check_case(target, CASES[name], checkpoints=False)


def test_a_switch_from_append_to_merge_needs_a_refresh(target):
    target.load(KEYED + 'RECORD t {"id":1}', write="append")
    outcome = target.load("\n".join([KEYED, 'RECORD t {"id":1}']))
    assert (outcome.exit, "--full-refresh" in outcome.said) == (2, True)
    assert [target.load(KEYED + 'RECORD t {"id":1}', write=write).exit for write in ("replace", "merge")] == [0, 0]


def test_the_edges_of_every_type_arrive(target, tmp_path):
    test_meaning.test_the_edges_of_every_type_come_back(target, tmp_path)


@pytest.mark.parametrize(
    ("mischief", "words"),
    [
        ("dies", 'failed with exit code 1. Its last log lines:\n  cannot log in with {"password":"***"}'),
        ("leaves", "without echoing"),
        ("hangs", "raise `target.stall_seconds`"),
        ("never echoes", "without echoing"),
        ("echoes another", "without echoing"),
        ("echoes and fails", "failed with exit code 3"),
    ],
)
def test_a_target_that_does_not_acknowledge_commits_nothing(tmp_path, mischief, words):
    target = Dataset(tmp_path, ScriptedTarget(stall_seconds=0.3 if mischief == "hangs" else 180))
    (tmp_path / "mischief").write_text(mischief)
    outcome = target.load(MORE_THAN_A_PIPE)
    assert (outcome.exit, outcome.states, target.destination.read_source("raw").revision) == (1, [], 0)
    assert target.destination.count_bad_records("raw", BadRecordFilter()) == []
    assert words in outcome.said
    assert SECRET not in outcome.said + said(target)


def test_a_target_that_floods_its_output_before_it_reads_is_no_deadlock(target):
    (target.folder / "mischief").write_text("floods")
    assert target.load(MORE_THAN_A_PIPE).states == [1]
    assert len(records(target)) == 2000


def test_a_missing_command_is_named(tmp_path):
    outcome = Dataset(tmp_path, ScriptedTarget(command="target-nowhere")).load('RECORD t {"id":1}')
    assert (outcome.exit, "target.command: `target-nowhere` is not on PATH" in outcome.said) == (2, True)


def test_a_run_that_was_overtaken_sends_nothing(target):
    class Overtaken(io.BytesIO):
        def read(self, size):
            if not self.tell():
                target.load('RECORD t {"id":1}\nSTATE 1')
            return super().read(size)

    outcome = target.load(Overtaken(messages('RECORD t {"id":2}\nSTATE 2')))
    assert (outcome.exit, "Another run" in outcome.said, records(target, "id")) == (1, True, [[1]])


def test_a_load_with_no_news_starts_no_target(target):
    target.load(KEYED)
    assert [each["type"] for each in received(target.folder)] == ["SCHEMA", "STATE"]
    (target.folder / "mischief").write_text("dies")
    assert target.load(KEYED + "STATE 5").states == [5]
    stored.reset_state(target.destination, "raw")
    assert target.destination.read_source("raw").state is None


def test_the_last_change_of_each_key_is_sent_and_doubtful_ones_are_warned_of(target):
    run = ['{"id":1,"n":1}', '{"id":1}', '{"id":2}', '{"id":3,"n":3,"_sdc_deleted_at":"2025-01-01"}']
    outcome = target.load(KEYED + "\n".join(f"RECORD t {each}" for each in run), missing_fields="keep", deletes="hard")
    assert sorted(records(target, "id", "n", "_sdc_deleted_at")) == [
        [1, 1, None],
        [2, "-", None],
        [3, None, "2025-01-01T00:00:00+00:00"],
    ]
    assert (outcome.report.streams["t"].written, outcome.report.streams["t"].superseded) == (3, 1)
    assert "`missing_fields: keep`" in said(target)
    assert "deletes are sent" in said(target)


def test_child_tables_are_streams_keyed_by_parent_and_position(target):
    schema = 'SCHEMA t ["id"] {"id":{"type":"integer"},"items":{"type":"array","items":{"properties":{"a":{}}}}}\n'
    target.load(
        schema + 'RECORD t {"id":1,"items":[{"a":1},{"a":2}]}\nRECORD t {"id":1,"items":[{"a":3}]}', nesting="tables"
    )
    keys = {each["stream"]: each["key_properties"] for each in received(target.folder, "SCHEMA")}
    assert keys == {"t": ["id"], "t__items": ["_tapgate_parent_id", "_tapgate_position"]}
    assert records(target, "_tapgate_list_1", "_tapgate_sequence", "a") == [[2, 2, "-"], ["-", 2, 3]]
    assert "remove child rows" in said(target)


def test_rows_without_a_key_from_before_the_keys_stay_apart(target):
    target.load('RECORD t {"n":1}\nRECORD t {"n":2}\n' + KEYED + 'RECORD t {"id":1,"n":3}')
    assert (target.column("select n from t"), "it now has keys" in said(target)) == ([1, 2, 3], True)


def test_each_replace_activates_a_higher_version(target):
    for id in (1, 2):
        target.load(KEYED + f'RECORD t {{"id":{id}}}', write="replace")
    assert target.column("select id from t") == [2]
    assert "A target that ignores it keeps the old rows" in said(target)
    target.load(KEYED + 'RECORD t {"id":3} {"version":7}\nACTIVATE t 7')
    assert (versions(target)[-1], "from a replace" in said(target)) == (("R", 7), True)


def test_an_activation_follows_its_rows_and_gives_them_its_version(target):
    target.load(KEYED + 'ACTIVATE t 7\nRECORD t {"id":1}\nSTATE 1\nRECORD t {"id":2}', checkpoint={"rows": 1})
    assert (versions(target), said(target)) == ([("R", 7), ("R", 7), ("A", 7)], "")


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ('RECORD t {"id":1,"n":10} {"version":7}\nACTIVATE t 7', "was kept aside"),
        ('RECORD t {"id":2}\nSTATE 1\nACTIVATE t 7', "with no version"),
    ],
)
def test_an_activation_that_would_retire_current_rows_is_held_back(target, run, words):
    target.load(KEYED + 'RECORD t {"id":1}')
    assert target.load(KEYED + run, checkpoint={"rows": 1}, **DISCARD).exit == 0
    assert (received(target.folder, "ACTIVATE_VERSION"), words in said(target)) == ([], True)


def test_rows_sent_with_no_version_are_remembered_by_the_run_that_resumes(target):
    assert target.load(KEYED + 'RECORD t {"id":1}\nSTATE 1\nACTIVATE t 7\nSTATE 2\n{<CUT>', checkpoint={"rows": 1}).exit
    target.destination = target.backend.open(target.folder, target.destination.dataset, target.told)
    assert target.load(KEYED + 'RECORD t {"id":2}\nACTIVATE t 7').exit == 0
    assert (target.column("select id from t"), "with no version" in said(target)) == ([1, 2], True)


def test_replay_sends_only_what_no_later_record_can_have_replaced(target):
    bad = 'RECORD t {"id":1,"n":10}\nRECORD t {"id":2,"n":20}\nRECORD t {"id":"1","n":3}'
    target.load(KEYED + bad, cast=False, **DISCARD)
    target.load(KEYED + 'RECORD t {"id":1,"n":1}', **DISCARD)
    assert "cannot be asked" in str(target.replay().streams["t"].left)
    assert records(target, "id", "n") == [[1, 1], [2, 20]]
    assert target.column("select status from bad order by _tapgate_sequence") == ["superseded", "replayed", "kept"]


def configure(project, others=None, **destination):
    project.configure(others)
    project.write(
        "tapgate.yaml", json.dumps(json.loads(project.file.read_text()) | {"destinations": {"out": destination}})
    )


@pytest.mark.parametrize(
    ("destination", "words"),
    [
        ({"format": "avro"}, "url: is required"),
        ({"url": "duckdb:///w.duckdb", "config": {}}, "Add `target`"),
        ({"target": {"command": "x"}, "url": "file://./lake"}, "cannot be a folder"),
        ({"target": {"command": "x"}, "config": {"a": "${UNSET_FOR_SURE}"}}, "config.a: the variable"),
    ],
)
def test_a_wrong_destination_is_named(project, destination, words):
    configure(project, **destination)
    with pytest.raises(ConfigError, match=words):
        read_project(project.file).stores["out"].open("raw")


def test_in_dagster_all_works_but_reading_the_rows_back(project):
    @dg.asset(ins={"orders": dg.AssetIn(["shop", "orders"])})
    def reader(orders: pa.Table) -> None:
        pass

    def run(selection):
        extra = dg.Definitions([reader], jobs=[dg.define_asset_job("test", selection)])
        job = dg.Definitions.merge(load_definitions(project.path), extra).resolve_job_def("test")
        return job.execute_in_process(instance=instance, raise_on_error=False)

    configure(project, {"other": {}}, target={"command": SCRIPTED_TARGET})
    project.script({"orders": stream(5, 6)})
    project.run("sync", "shop")
    assert len(received(project.path, "RECORD")) == 2
    assert (project.path / "out-state.duckdb").exists()
    project.run("contract", "freeze", "shop")
    assert "amount" in (project.path / "contracts" / "shop.yaml").read_text()
    assert "belongs to the source 'shop'" in project.run("sync", "other", exit=2).stderr
    with project.instance() as instance:
        checks = run(dg.AssetSelection.checks_for_assets(["shop", "orders"])).get_asset_check_evaluations()
        assert [check.passed for check in checks] == [True, True]
        (failure,) = run(dg.AssetSelection.assets("reader")).get_step_failure_events()
        assert "cannot give them back" in str(failure.step_failure_data.error)
        definitions = load_definitions(project.path)
        tick = definitions.resolve_sensor_def("shop_state").evaluate_tick(
            dg.build_sensor_context(instance, definitions=definitions)
        )
        assert [each.asset_key.path for each in tick.asset_events] == [["shop", "orders"]]
