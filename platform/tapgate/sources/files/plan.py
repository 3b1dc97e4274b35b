"""What has happened to a stream's files, and which stored rows that replaces. It is settled before a row is sent."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from tapgate.core.errors import ConfigError
from tapgate.sources.base import FileRows, StoredFiles
from tapgate.sources.files.key_order import keep_key_order
from tapgate.sources.files.snapshot import Mark, Snapshot, digests_at, is_untouched, natural_order, take_snapshot
from tapgate.sources.files.steps import Draft, Step, StoredRows

_FORGOTTEN = Mark(0, "")  # of a file that may have rows in the table, though the state was reset
_MOST_GROWN_MOVES = 100  # each costs every new file a digest
# Of its stored rows, the share that a corrected file may lack. Deltas share some keys, and by chance even a few rows.
_MOST_LOST_KEYS, _MOST_LOST_ROWS = 0.5, 0.9

_UNRELATED = "has too few of its old rows to be taken for a correction, and may be the next delta or a failed export"
_VERSIONS = "lacks rows that the table has kept from earlier versions of it"
_DELETED = "is gone but has stored rows, and only the catalog says that the stream is FULL_TABLE"
_UNNAMED = "may replace stored rows, but `_sdc_source_file` does not say which"
_UNREADABLE = "may replace stored rows, but a Singer target cannot be asked which"


def plan_steps(draft: Draft) -> None:
    """Fill in the steps, or raise `ConfigError` where rows could be replaced only on a guess.

    Of the marks, it changes only what holds whether or not the steps are carried out.
    """
    changes, history = _Changes(draft), draft.job.history
    if history and history.has_table and not draft.marks:
        stored = history.files() if draft.names_files else set()
        if draft.job.full_table and (gone := stored - draft.paths.keys()):
            raise changes.refusal(min(gone), _DELETED)
        draft.marks.update(dict.fromkeys(sorted({*stored, *draft.paths}), _FORGOTTEN))
    for name, path in draft.paths.items():
        if name in draft.marks:
            changes.survey(Step(path))
        else:
            draft.steps.append(Step(path))
    if history:
        changes.find_moves()
        changes.find_forgotten_moves()
        changes.replace_rows(history)
    if draft.job.merges and draft.steps and draft.marks:
        keep_key_order(draft, changes.released, has_replacements=bool(changes.successors))
    draft.steps.sort(key=lambda step: natural_order(step.name))


class _Changes:
    def __init__(self, draft: Draft) -> None:
        self.successors: dict[str, Step] = {}  # by a file's name, the step whose rows may replace its stored ones
        self.released: list[np.ndarray] = []  # keys whose row must now come from another file, if one has them
        self._continued: set[str] = set()  # the files whose successor begins with all their bytes
        self._draft = draft
        self._job = draft.job
        self._marks = draft.marks

    def survey(self, step: Step) -> None:
        """Add the step of a known file, if that has changed."""
        draft, job = self._draft, self._job
        path, earlier = job.stream.folder / step.path, self._marks[step.name]
        if not earlier.gone and is_untouched(path, earlier):
            return
        with draft.skipping_unreadable(step), take_snapshot(path, earlier) as snapshot:
            step.mark, step.known_bytes = snapshot.mark, snapshot.known_bytes
            has_returned = earlier.gone and job.merges  # an older file may have taken its keys meanwhile
            if snapshot.mark.sha256 == earlier.sha256 and not has_returned:
                self._marks[step.name] = snapshot.mark.after(earlier)
                return
            if not step.known_bytes:
                step.is_rewritten = bool(earlier.size)
                if earlier.size or not earlier.has_one_version:
                    self.successors[step.name] = step
            elif job.history and (has_returned or draft.reader.was_cut(step.path, snapshot)):
                self._continue(step.name, step)
            draft.steps.append(step)

    def _continue(self, name: str, step: Step) -> None:
        self.successors[name] = step
        self._continued.add(name)

    def find_moves(self) -> None:
        """Find the files that begin with all the bytes that another path had and has no more."""
        draft, rewritten = self._draft, self.successors.keys() - self._continued
        left = {name: mark for name, mark in self._marks.items() if name in rewritten or name not in draft.paths}
        usual = {mark.sha256 for name, mark in self._marks.items() if name not in left}
        by_digest = defaultdict(list)
        for name, mark in left.items():
            if mark.size:
                by_digest[mark.sha256].append(name)
        recent = sorted((name for name in left if not left[name].gone), key=lambda name: name not in rewritten)
        sizes = {left[name].size for name in recent[:_MOST_GROWN_MOVES]}

        def origins(snapshot: Snapshot) -> Iterator[str]:
            starts = digests_at(snapshot, [size for size in sizes if snapshot.known_bytes < size < snapshot.mark.size])
            for digest in (snapshot.mark.sha256, *reversed(starts)):
                names = [name for name in by_digest.get(digest, ()) if name not in self._continued]
                yield from (name for name in names if left[name].modified == snapshot.mark.modified)
                # Equal bytes alone prove no move where other files have them too, or where the file went long ago.
                yield from (name for name in names if not left[name].gone and digest not in usual)

        for step in draft.steps if by_digest else ():
            if left.keys() == {step.name} or (step.known_bytes and not sizes):
                continue
            with draft.skipping_unreadable(step), step.snapshot(self._job.stream.folder) as snapshot:
                step.mark = snapshot.mark
                if origin := next(origins(snapshot), None):
                    step.is_needed = True
                    self._continue(origin, step)
                    if step.known_bytes:
                        self._continue(step.name, step)
        for step in self.successors.values():
            step.known_bytes = 0

    def find_forgotten_moves(self) -> None:
        """After a state reset, find the files that have no stored rows, and just the rows of a path that is gone."""
        draft = self._draft
        left = [name for name, mark in self._marks.items() if mark == _FORGOTTEN and name not in draft.paths]
        if not left or self._job.merges or not draft.names_files:  # keys double no row
            return
        steps = [step for step in draft.steps if self._marks.get(step.name) == _FORGOTTEN]
        stored = draft.compare(steps, {*left, *(step.name for step in steps)}, by_values=True) if steps else {}
        by_rows = {np.sort(stored[name].digests).tobytes(): name for name in left if name in stored}
        for step in steps:
            origin = by_rows.get(np.sort(step.digests[step.digests > 0]).tobytes())
            if origin and origin not in self._continued and step.name not in stored:
                step.is_needed = True
                self._continue(origin, step)

    def replace_rows(self, history: StoredFiles) -> None:
        """Settle which files' stored rows go."""
        draft, job = self._draft, self._job
        # A file that another was moved over, as the oldest of rotated logs is, was deleted, unless that corrects it.
        moved_over = {step.name for name, step in self.successors.items() if name != step.name} - self._continued
        for name in self.successors.keys() - self._continued:
            if job.keeps_rows or (name in moved_over and self._marks[name].shared):
                del self.successors[name]
        stored: StoredRows = {}
        if self.successors and draft.names_files and history.has_rows:
            is_certain = all(name in self._continued and self._marks[name].has_one_version for name in self.successors)
            stored = self._compare(self.successors, by_values=not (job.merges or is_certain))
        self._forget_unreadable()
        if not draft.names_files:
            self._refuse_unless_all_keys_come(history)
            return
        refused = self._judge(stored)
        for name, step in self.successors.items():
            if name not in refused:
                step.replaces.append(name)
                step.is_needed = True
            elif not (job.keeps_rows or name in moved_over):
                raise self.refusal(name, refused[name])

    def _compare(self, names: Collection[str], by_values: bool) -> StoredRows:
        steps = list(dict.fromkeys(self.successors[name] for name in names))
        return self._draft.compare(steps, set(names), min(self._marks[name].since for name in names), by_values)

    def _forget_unreadable(self) -> None:
        unreadable = self._draft.unreadable
        self.successors = {name: step for name, step in self.successors.items() if step.name not in unreadable}

    def _judge(self, stored: StoredRows) -> dict[str, str]:
        """Give the cause for each file whose successor may be something else than its correction."""
        merges, refused, released, doubted = self._job.merges, {}, {}, []
        for name, step in self.successors.items():
            mark, (digests, has_versions) = self._marks[name], stored.get(name, FileRows())
            if merges:
                lost_keys = digests[~np.isin(digests, step.digests)]
                released[name] = digests if natural_order(step.name) < natural_order(name) else lost_keys
                lost = len(lost_keys)
            else:
                lost = len(digests) - _count_common(digests, step.digests)
            if lost and (mark.shared or (has_versions and not mark.since)):
                refused[name] = _VERSIONS
            elif lost and name not in self._continued:
                if lost > len(digests) * (_MOST_LOST_KEYS if merges else _MOST_LOST_ROWS):
                    refused[name] = _UNRELATED
                elif merges:
                    doubted.append(name)
        if doubted:
            stored = self._compare(doubted, by_values=True)
            for name in doubted:
                if not _count_common(stored.get(name, FileRows()).digests, self.successors[name].digests):
                    refused[name] = _UNRELATED
            self._forget_unreadable()
        self.released = [keys for name, keys in released.items() if name in self.successors and name not in refused]
        return refused

    def _refuse_unless_all_keys_come(self, history: StoredFiles) -> None:
        """Go on without replacing rows by their file only where that leaves no row behind."""
        if self._job.keeps_rows or not (history.has_rows and self.successors):
            return
        if self._job.merges and history.is_readable:
            every = [Step(path, is_needed=True) for path in self._draft.paths.values()]
            stored = self._draft.compare(every, None)
            keys = np.concatenate([step.digests for step in every])
            if all(np.isin(rows.digests, keys).all() for rows in stored.values()):
                return
        raise self.refusal(next(iter(self.successors.values())).name, _UNNAMED if history.is_readable else _UNREADABLE)

    def refusal(self, name: str, cause: str) -> ConfigError:
        message = (
            f"Stream {self._job.stream.name}: {name} {cause}. Nothing of the stream was loaded. To keep the stored "
            f"rows and add what comes, set `write: {'merge' if self._job.merges else 'append'}`. To keep only what "
            "the files hold now, set `replication: full_table`, or sync once with --full-refresh."
        )
        return ConfigError("\n".join([*self._draft.unreadable.values(), message]))


def _count_common(old: np.ndarray, new: np.ndarray) -> int:
    """Count the old rows that came again, where one that is stored twice must come twice."""
    (old, old_counts), (new, new_counts) = np.unique(old, return_counts=True), np.unique(new, return_counts=True)
    _, in_old, in_new = np.intersect1d(old, new, assume_unique=True, return_indices=True)
    return int(np.minimum(old_counts[in_old], new_counts[in_new]).sum())
