"""Load the same inputs into DuckDB with the released wheel and with this code, and compare what they store.

After each run, the exit code, the acknowledged states and every table's columns and rows must be the same. An input of
several runs is also begun by the release and continued by this code. The release's environment and its results are
kept under .venv/release, so only this code's loads take time when you compare again.
"""

import argparse
import hashlib
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

from release.inputs import (
    KNOWN_DIFFERENCES,
    announced_change,
    cases,
    for_the_release,
    reword,
    seeded,
    without_field_order,
    without_notes_and_erased,
)

RELEASE = "a9830d6"
REPOSITORY = Path(__file__).parents[2]
HOME = REPOSITORY / ".venv" / "release" / RELEASE
PYTHON = HOME / "bin" / "python"
LOADER = Path(__file__).with_name("loader.py")
SHOWN_DIFFERENCES = 4


def has_history():
    command = ["git", "-C", REPOSITORY, "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0


def is_installed():
    return (HOME / "ready").exists()


def install_release():
    """Build the release's wheel from git history, and install it with the versions that it pinned."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    shutil.rmtree(HOME, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        subprocess.run([*uv, "build", "--wheel", "--out-dir", "dist"], cwd=source, check=True)
        subprocess.run([*uv, "venv", "--python", sys.executable, HOME], check=True)
        (wheel,) = Path(source, "dist").glob("*.whl")
        install = ["pip", "install", "--python", HOME, "--constraints", "requirements-dev.txt", wheel]
        subprocess.run([*uv, *install], cwd=source, check=True)
    (HOME / "ready").touch()


class Loader:
    """One side's process, which is started on first use."""

    def __init__(self, python):
        self._command = [python, "-I", LOADER]
        self._process = None

    def load(self, folder, run, settings):
        if self._process is None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        (folder / "input.jsonl").write_bytes(run)
        (folder / "config.json").write_text(json.dumps(settings))
        print(folder, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{self._command[0]} ended with code {self._process.wait()} in the middle of a load.")
        return json.loads(answer)

    def close(self):
        if self._process:
            self._process.communicate()


def released_results(release, given):
    """Return the release's result of each run, and its compressed database after the first."""
    settings = for_the_release(given.settings)
    digest = hashlib.sha256(repr((given.runs, settings, LOADER.read_text())).encode()).hexdigest()
    cached = HOME / "results" / digest
    if cached.exists():
        return pickle.loads(cached.read_bytes())
    results, first_database = [], None
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "w.duckdb")
        for run, run_settings in zip(given.runs, settings, strict=True):
            results.append(release.load(Path(folder), run, run_settings))
            if len(results) == 1 and len(given.runs) > 1 and database.exists():
                first_database = zlib.compress(database.read_bytes(), 1)
    cached.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as partial:
        pickle.dump((results, first_database), partial)
    Path(partial.name).replace(cached)
    return results, first_database


def differences(old, new):
    """Yield each part of a result that differs, with a line that shows how."""
    if old["exit"] != new["exit"]:
        yield "exit", f"{old['exit']} -> {new['exit']}: {new['said'].strip()[-300:]}"
    if old["states"] != new["states"]:
        yield "states", f"{old['states']} -> {new['states']}"
    for name in sorted(old["tables"].keys() | new["tables"].keys()):
        old_table, new_table = old["tables"].get(name), new["tables"].get(name)
        if old_table is None or new_table is None:
            yield name, "only this code has the table" if old_table is None else "only the release has the table"
        elif old_table["columns"] != new_table["columns"]:
            pairs = zip_longest(old_table["columns"], new_table["columns"])
            yield name, next(f"column {before} -> {after}" for before, after in pairs if before != after)
        elif old_table["rows"] != new_table["rows"]:
            yield name, first_changed_row(old_table["rows"], new_table["rows"])


def first_changed_row(old_rows, new_rows):
    before, after = next(pair for pair in zip_longest(old_rows, new_rows, fillvalue={}) if pair[0] != pair[1])
    lines = [f"{len(old_rows)} -> {len(new_rows)} rows, first at sequence {(before or after).get('_tapgate_sequence')}"]
    for column in before or after:
        if before.get(column) != after.get(column):
            old_text, new_text = repr(before.get(column)), repr(after.get(column))
            same = next(place for place, pair in enumerate(zip_longest(old_text, new_text)) if pair[0] != pair[1])
            shown = slice(max(same - 60, 0), same + 100)
            lines.append(f"{column}: {old_text[shown]} -> {new_text[shown]}")
    return "\n      ".join(lines[: SHOWN_DIFFERENCES + 1])


def compare(release, current, given):
    """Return the differences on one input, each as its part and its description."""
    expected, first_database = released_results(release, given)
    found = []
    for first_run in (0, 1) if first_database else (0,):
        with tempfile.TemporaryDirectory() as folder:
            if first_run:
                Path(folder, "w.duckdb").write_bytes(zlib.decompress(first_database))
            for number in range(first_run, len(given.runs)):
                result = current.load(Path(folder), given.runs[number], given.settings[number])
                run = f"run {number + 1}" + (" after the release's first" if first_run else "")
                old = reword(expected[number])
                if change := announced_change(old, result):
                    print(f"known {given.name}, {run}: announced: {change}")
                    return found
                old, result = without_notes_and_erased(old, result)
                unordered = without_field_order(old), without_field_order(result)
                if any(differences(old, result)) and not any(differences(*unordered)):
                    print(
                        f"known {given.name}, {run}: announced: fields follow the order in which they were first seen"
                    )
                found += [(part, f"{run}, {part}: {how}") for part, how in differences(*unordered)]
    return found


def compare_all(inputs):
    """Print what differs, and return the names of the inputs with a difference that is not known."""
    failed = []
    with closing(Loader(PYTHON)) as release, closing(Loader(sys.executable)) as current:
        for given in inputs:
            found = compare(release, current, given)
            parts, reason = KNOWN_DIFFERENCES.get(given.name, ((), ""))
            unexpected = [description for part, description in found if part not in parts]
            if parts and not found:
                unexpected = ["is listed in KNOWN_DIFFERENCES, but no longer differs"]
            if unexpected:
                failed.append(given.name)
                print(f"DIFFERS {given.name}", *unexpected[:SHOWN_DIFFERENCES], sep="\n  ", flush=True)
            elif found:
                print(f"known {given.name}: {reason}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40, help="how many seeded streams (default: 40)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--no-cases", action="store_true", help="leave out the case files")
    parser.add_argument("-k", default="", metavar="TEXT", help="only inputs whose name holds this text")
    options = parser.parse_args()

    if not is_installed():
        if not has_history():
            sys.exit(f"The release is built from commit {RELEASE}, which is not here. Run `git fetch --unshallow`.")
        install_release()
    inputs = [seeded(seed) for seed in range(options.first_seed, options.first_seed + options.seeds)]
    if not options.no_cases:
        inputs += cases()
    inputs = [given for given in inputs if options.k in given.name]
    failed = compare_all(inputs)
    print(f"{len(inputs)} inputs compared with release {RELEASE}, {len(failed)} differ (release -> this code)")
    sys.exit(1 if failed or not inputs else 0)


if __name__ == "__main__":
    main()
