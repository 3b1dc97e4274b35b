"""Gives each key the row of the last file that has it, by the files' places and not by which was read last."""

from collections.abc import Iterable, Sequence

import numpy as np

from tapgate.schema.arrow import Mask
from tapgate.sources.base import FileRows, StoredFiles
from tapgate.sources.files.steps import Draft, Step


def keep_key_order(draft: Draft, released: Sequence[np.ndarray], has_replacements: bool) -> None:
    """Narrow the steps and add to them. `released` are the keys whose stored rows their file gives up."""
    history, places = draft.job.history, draft.places
    if draft.job.was_appended:  # the merge keeps a key's last row, so send them in order, but undo no deleted file
        last_gone = max((places[name] for name in draft.marks.keys() - draft.paths.keys()), default=0)
        first = min([last_gone, *(places[step.name] for step in draft.steps)])
        _repeat(draft, (name for name in draft.paths if places[name] > first))
        return
    if not (has_replacements or _late_steps(draft)):
        return
    # The table does not show which file deleted a key, or gave which part of a row.
    if history and draft.names_files and not (draft.job.keeps_missing or draft.reader.has_deletes):
        _leave_out_outdated_rows(draft, history)
        if draft.names_files:
            _regain_keys(draft, np.sort(np.concatenate([FileRows().digests, *released])))
            return
    if history and has_replacements:
        _repeat(draft, draft.paths)
    elif draft.steps:
        first = min(places[step.name] for step in draft.steps)
        _repeat(draft, (name for name in draft.paths if places[name] > first))


def _staying(draft: Draft) -> set[str]:
    """Give the files whose stored rows are not replaced."""
    return draft.marks.keys() - {name for step in draft.steps for name in step.replaces}


def _late_steps(draft: Draft) -> list[Step]:
    """List the steps that a stored file may outrank. A deleted one outranks old files only, as inboxes get emptied."""
    staying, places = _staying(draft), draft.places
    last = max((places[name] for name in staying), default=0)
    last_there = max((places[name] for name in staying & draft.paths.keys()), default=0)
    return [step for step in draft.steps if places[step.name] < (last if step.is_known else last_there)]


def _leave_out_outdated_rows(draft: Draft, history: StoredFiles) -> None:
    if not (late := _late_steps(draft)):
        return
    first = min(draft.places[step.name] for step in late)
    later = {name for name in _staying(draft) if draft.places[name] > first}
    if troubled := history.files_with_bad_keys() & later & draft.paths.keys():
        _repeat_bad_keys(draft, late, troubled)
        late = _late_steps(draft)
    stored = draft.compare(late, None, min(draft.marks[name].since for name in later))
    holders = list(later & _staying(draft) & stored.keys())
    if not (holders and draft.names_files):
        return
    keys = np.concatenate([stored[name].digests for name in holders])
    files = np.repeat(np.arange(len(holders)), [len(stored[name].digests) for name in holders])
    order = np.argsort(keys)
    keys, files = keys[order], files[order]
    places = [(draft.places[name], name in draft.paths) for name in holders]
    for step in late:
        own = draft.places[step.name]
        outranks = np.array([place > own and (is_there or step.is_known) for place, is_there in places])
        is_stored, found = _find(step.digests, keys)
        step.rows = ~(is_stored & outranks[files[found]])
        step.outdated = int((~step.rows).sum())


def _repeat_bad_keys(draft: Draft, late: Sequence[Step], troubled: set[str]) -> None:
    """Repeat the files that have a key kept aside, where an older row of that key could supersede the bad record."""
    probes = _unchanged_parts(draft, troubled)
    draft.compare([*late, *probes], ())
    keys = np.concatenate([step.digests for step in late])
    _repeat(draft, [probe.name for probe in probes if np.isin(probe.digests, keys[keys > 0]).any()])


def _regain_keys(draft: Draft, keys: np.ndarray) -> None:
    """Send the rows that earlier files have for those keys, which are sorted."""
    if not len(keys):
        return
    last = max(draft.places[step.name] for step in draft.steps if step.replaces)
    if earlier := _unchanged_parts(draft, {name for name in draft.paths if draft.places[name] < last}):
        draft.compare(earlier, ())
    for step in earlier:
        step.rows, _ = _find(step.digests, keys)
        if step.rows.any():
            draft.steps.insert(0, step)  # before the rows that its file has gained


def _unchanged_parts(draft: Draft, names: set[str]) -> list[Step]:
    """Give a step for what was read before of each of those files, unless this run reads it whole or cannot."""
    whole = {step.name for step in draft.steps if not step.known_bytes}
    wanted = (names & draft.marks.keys()) - whole - draft.unreadable.keys()
    return [Step(draft.paths[name], draft.marks[name], is_needed=True) for name in sorted(wanted)]


def _repeat(draft: Draft, names: Iterable[str]) -> None:
    """Read those files whole, in their turn."""
    grown = {step.name: step for step in draft.steps}
    for step in _unchanged_parts(draft, set(names)):
        if step.name in grown:
            step.mark = grown[step.name].mark
            draft.steps.remove(grown[step.name])
        if draft.names_files and draft.marks[step.name].has_one_version:
            step.replaces.append(step.name)  # so that its bad records are not kept twice
        draft.steps.append(step)


def _find(wanted: np.ndarray, keys: np.ndarray) -> tuple[Mask, np.ndarray]:
    """Tell which of the wanted are among the sorted keys, and where."""
    places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return keys[places] == wanted, places
