"""The cases in tests/data/cases: small inputs with their right results.

A case has `runs`, loaded one after another, and may have `config` (JSON; a list gives one for each run). For its last
run it may give `exit`, `state` (the last acknowledged, or "none"), and words that the report must (`stderr`) or must
not (`secret`) hold. `earlier_exits` are those of the runs before. `expect` pairs queries with their rows. Unless
`whole` is set, a checkpoint after every record must give the same result. `needs` names the capabilities that
a destination must have for it; one with `no ` before it, those that it must lack.
"""

import json
import tomllib

from support.warehouse import DATA

CASES = {
    f"{file.stem}: {case['name']}": case
    for file in sorted((DATA / "cases").glob("*.toml"))
    for case in tomllib.loads(file.read_text())["case"]
}


def unmet(needs, capabilities):
    return [need for need in needs if bool(getattr(capabilities, need.removeprefix("no "))) == need.startswith("no ")]


def with_a_state_after_each_record(run):
    lines = run.strip("\n").split("\n")
    return "\n".join(
        f'{line}\nSTATE {{"line":{n}}}' if line.startswith("RECORD ") else line for n, line in enumerate(lines)
    )


def check_case(warehouse, case, checkpoints):
    config = json.loads(case.get("config", "{}"))
    configs = config if isinstance(config, list) else [config] * len(case["runs"])
    exits = [*case.get("earlier_exits", [0] * (len(configs) - 1)), case.get("exit", 0)]
    for run, settings, exit in zip(case["runs"], configs, exits, strict=True):
        if checkpoints:
            settings = settings | {"checkpoint": {"rows": 1}}
            run = run if "STATE " in run else with_a_state_after_each_record(run)
        outcome = warehouse.load(run, **settings)
        assert outcome.exit == exit, outcome.said

    said = outcome.said.lower()
    assert [word for word in case.get("stderr", []) if word.lower() not in said] == [], outcome.said
    assert [word for word in case.get("secret", []) if word.lower() in said] == [], outcome.said
    if "state" in case:
        assert outcome.states[-1:] == ([] if case["state"] == "none" else [json.loads(case["state"])])
    for sql, rows in case.get("expect", []):
        assert warehouse.rows(sql) == json.loads(rows), sql
