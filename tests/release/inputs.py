"""What both sides load, and the differences between them that are known."""

import json
import re
import tomllib
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from support.streams import AWKWARD, Generator
from support.warehouse import messages
from tapgate.destinations.own_tables import ERASED

TESTS = Path(__file__).parents[1]
CASE_FOLDERS = {"cases": TESTS / "data" / "cases", "shared": TESTS.parents[1] / "shared" / "cases"}

# For an input's name: the parts of its result that differ, and why.
KNOWN_DIFFERENCES = {
    "cases/routing: streams with other keys cannot share a table": (
        ("merged", "_tapgate_tables", "_tapgate_state", "_tapgate_bad_records"),
        "announced: a stream fails alone, so the first one is loaded",
    ),
}

# The release left a column null where a number had too many digits for it.
_WITHOUT_LONG_NUMBERS = [
    text for text in AWKWARD if not re.fullmatch(r'"?-?(\d{16,}|.*\.\d{3,}|\d{9,}\.\d+|.*[eE]-\d+|1\..*e.*)"?', text)
]

# The release takes no globs under `exclude`, and tells `b` from `B`.
EXCLUDED_NAMES = {"b*": ["b", "B"], "a.a*": ["a.a"]}


@dataclass(frozen=True)
class Input:
    name: str
    runs: list[bytes]
    settings: list[dict]  # one for each run


def seeded(seed):
    generator = Generator(seed, _WITHOUT_LONG_NUMBERS)
    streams = {name: generator.rng.choice([["id"], ["id"], [], None]) for name in ("t", "u")}
    runs = [generator.run(streams, version) for version in (1, 2)]
    return Input(f"seed {seed}", runs, [generator.settings()] * 2)


def cases():
    """Return the inputs of the case files, each once."""
    inputs = []
    for label, folder in CASE_FOLDERS.items():
        for file in sorted(folder.glob("*.toml")):
            for case in tomllib.loads(file.read_text())["case"]:
                runs = [messages(run) for run in case["runs"]]
                config = json.loads(case.get("config", "{}"))
                settings = config if isinstance(config, list) else [config] * len(runs)
                if not any((known.runs, known.settings) == (runs, settings) for known in inputs):
                    inputs.append(Input(f"{label}/{file.stem}: {case['name']}", runs, settings))
    return inputs


def for_the_release(settings):
    """Spell settings as the release does."""
    if isinstance(settings, list):
        return [for_the_release(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    spelt = {name: for_the_release(value) for name, value in settings.items() if name != "not_hidden"}
    if spelt.get("key") is False:  # the release's only kind of hash
        del spelt["key"]
    if "exclude" in spelt:
        spelt["exclude"] = [name for glob in spelt["exclude"] for name in EXCLUDED_NAMES.get(glob, [glob])]
    return spelt


def announced_change(old, new):
    """Name the changed default that this run has met, after which the two sides hold different tables."""
    if _is_refused_replace(old, new):
        return "only bad records fail a `replace`"
    bad_records = json.dumps(new["tables"].get("_tapgate_bad_records"))
    if "Stored approximately" in new["said"] or "has more digits than fit" in bad_records:
        return "a number with too many digits is rounded in its column"
    types = [_number_types(result) for result in (old, new)]
    if any(types[1].get(column, type_) != type_ for column, type_ in types[0].items()):
        return "a column of numbers widens"
    return None


def _number_types(result):
    definitions = (row["definition"] for row in result["tables"].get("_tapgate_tables", {}).get("rows", []))

    def walk(type_, path):
        if type_["kind"] in ("integer", "numeric", "double"):
            yield path, type_
        elif type_["kind"] == "list":
            yield from walk(type_["item"], path)
        for field in type_.get("fields", ()):
            yield from walk(field["type"], (*path, field["name"]))

    tables = map(json.loads, filter(None, definitions))
    return dict(pair for table in tables if "row" in table for pair in walk(table["row"], (table["name"],)))


def _is_refused_replace(old, new):
    """Both must refuse the same records."""

    def refused(result):
        rows = result["tables"].get("_tapgate_bad_records", {}).get("rows", [])
        return [(row["_tapgate_sequence"], row["reason"], row["record"]) for row in rows]

    stopped = (old["exit"], new["exit"]) == (0, 3) and "all its records are bad" in new["said"]
    return stopped and refused(old) == refused(new)


def reword(old):
    """Give the release's result today's wording: unreadable text is removed wherever anything is hidden."""
    return json.loads(json.dumps(old).replace("as the source has masks", "as the source hides fields"))


def without_notes_and_erased(old, new):
    """Leave out of both what tables now note of their keys, and the values that a hard delete now erases."""
    old, new = deepcopy(old), deepcopy(new)

    def rows(result, table):
        return result["tables"].get(table, {}).get("rows", [])

    for row in rows(new, "_tapgate_tables"):
        if definition := json.loads(row["definition"] or "null"):
            for part in (definition, *definition.get("members", {}).values()):
                part.pop("appended", None)
                part.pop("key_scope", None)
            row["definition"] = json.dumps(definition)
    for before, after in zip(rows(old, "_tapgate_bad_records"), rows(new, "_tapgate_bad_records"), strict=False):
        if after["message"] == ERASED["message"] and after["status"] != "kept":
            before |= {name: after[name] for name in (*ERASED, "record", "truncated")}
            before["field"] = after["field"] = None
    return old, new


def without_field_order(result):
    """Leave out what follows the order of a record's fields: that of new columns, and of a record's violations."""

    def in_order(value):
        if isinstance(value, dict):
            value = {name: in_order(item) for name, item in value.items()}
            return value | {"fields": sorted(value["fields"], key=repr)} if "fields" in value else value
        return list(map(in_order, value)) if isinstance(value, list) else value

    result = deepcopy(result)
    for table in result["tables"].values():
        table["columns"].sort()
    for row in result["tables"].get("_tapgate_tables", {}).get("rows", []):
        row["definition"] = in_order(json.loads(row["definition"] or "null"))  # a child table has none
    for row in result["tables"].get("_tapgate_bad_records", {}).get("rows", []):
        row["violations"] = sorted(json.loads(row["violations"]), key=repr)
        if len(row["violations"]) > 1:
            row["field"] = row["message"] = None
    return result
