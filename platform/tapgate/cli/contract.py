"""`tapgate contract freeze` and `tapgate contract diff`."""

import os
import sys
from collections import Counter
from collections.abc import Iterable

from tapgate.cli.terminal import counted, one_line, say, watching
from tapgate.core.errors import ContractError
from tapgate.project.config.options import parse_run_contract
from tapgate.project.contracts.diff import diff_contract
from tapgate.project.contracts.file import contract_path
from tapgate.project.contracts.freeze import freeze, write_contract
from tapgate.project.project import find_project

_LABELS = ("breaking", "additive", "stricter")


def freeze_source(
    name: str, origin: str | None, stream: str | None, modes: Iterable[str], stdout: bool, force: bool
) -> None:
    source = find_project().source(name)
    chosen = parse_run_contract(modes, "--contract")
    with watching(f"Freezing {name}") as observer:
        frozen = freeze(source, origin, stream, chosen, observer)
    if stdout:
        sys.stdout.buffer.write(frozen.text.encode())
        return
    path = contract_path(source.folder, name)
    if not write_contract(path, frozen.text, force):
        say(f"{os.path.relpath(path)} already matches {frozen.origin}.")
        return
    say(f"Wrote {os.path.relpath(path)}: {counted(frozen.tables, 'table')} from {frozen.origin}.")
    say(f"Modes: {', '.join(f'{what} {mode}' for what, mode in frozen.contract.modes.items())}.")
    say(f"Review and commit it. Every sync enforces it from now on; try `tapgate sync {name} --dry-run`.")


def diff_source(name: str) -> int:
    source = find_project().source(name)
    with watching(f"Discovering {name}") as observer:
        found = diff_contract(source, observer)
    path = os.path.relpath(contract_path(source.folder, name))
    if not found:
        say(f"{name} matches {path}.")
        return 0
    for drift, outcome in sorted(found, key=lambda difference: _LABELS.index(difference[0].label)):
        place = drift.stream if drift.field is None else f"{drift.stream}.{drift.field}"
        say(one_line(f"{drift.label}  {place}: {drift.change}"))
        say(one_line(f"          {outcome}"))
    counts = Counter(drift.label for drift, _ in found)
    say(f"\n{name} against {path}: {', '.join(f'{counts[label]:,} {label}' for label in _LABELS if counts[label])}.")
    if not counts["breaking"]:
        return 0
    say(f"To accept a change, edit the file; `tapgate contract freeze {name} --from catalog --stdout` shows today's.")
    if any(drift.breaking and drift.kind in ("retyped", "keys") for drift, _ in found):
        say("Where a type or a key differs on purpose, also set the stream's `columns` or `keys` in tapgate.yaml.")
    return ContractError.exit_code
