"""What a destination's rows must be, given the source's at each of its commits. Nothing here uses Tapgate."""

from collections import Counter, defaultdict
from itertools import groupby, pairwise
from typing import NamedTuple


class Version(NamedTuple):
    row: tuple  # its id, the number of its transaction, and its values
    valid_from: float | None = None
    valid_to: float | None = None


def check_equal(what, stored, expected):
    """Count the rows, so that one stored twice shows."""
    stored, expected = Counter(stored), Counter(expected)
    lost, extra = list((expected - stored).elements()), list((stored - expected).elements())
    assert not lost and not extra, (
        f"{what}: {len(lost)} lost, as {lost[:2]!s:.300}; {len(extra)} too many, as {extra[:2]!s:.300}"
    )


def moment_of(stored, moments, earliest):
    """Find the commit after which the source's tables were all just so."""
    rows = {table: set(rows) for table, rows in stored.items()}

    def differences(number):
        return sum(len(rows[table].symmetric_difference(moments[number][table].values())) for table in rows)

    nearest = min(range(earliest, len(moments)), key=differences)
    for table in stored:
        check_equal(f"{table} beside the source at its nearest commit", stored[table], moments[nearest][table].values())
    return nearest


def check_whole(table, stored, moments):
    """Allow each key its own moment, as a resumed snapshot is of several."""
    rows = {row[0]: row for row in stored}
    assert len(rows) == len(stored), f"{table}: a key has several current rows"
    for id in rows.keys() | moments[0][table].keys():
        assert rows.get(id) in _states(table, id, moments), (
            f"{table}: readers see neither the old table nor a whole new one. Key {id} has {rows.get(id)!s:.100}"
        )


def check_history(table, stored, moments, earlier, hard_deletes, is_from_log):
    """Check each key's versions. `earlier` are those of the last comparison, which must stay."""
    by_id, rows_before = defaultdict(list), defaultdict(set)
    for version in sorted(stored, key=lambda version: (version.row[1], version.valid_from)):
        by_id[version.row[0]].append(version)
    for version in earlier:
        rows_before[version.row[0]].add(version.row)
    for id in by_id.keys() | rows_before.keys() | {id for moment in moments for id in moment[table]}:
        what, states, versions = f"{table}: the versions of key {id}", _states(table, id, moments), by_id[id]
        rows, required = [version.row for version in versions], states
        while hard_deletes and None in required:
            required = required[required.index(None) + 1 :]
        required = [row for row in required if row and (is_from_log or row in rows_before[id])]
        allowed = required if is_from_log else {*required, *(row for row in rows if row in states)}
        check_equal(what, rows, allowed)
        for version in versions:
            assert version.valid_to is None or version.valid_from < version.valid_to, f"{what}: one ends too early"
        for first, second in pairwise(versions):
            assert first.valid_to is not None and first.valid_to <= second.valid_from, f"{what} overlap"
            was_deleted = None in states[states.index(first.row) : states.index(second.row)]
            assert was_deleted or first.valid_to == second.valid_from, f"{what} leave a gap"


def _states(table, id, moments):
    """List a key's rows in turn, with None while it has none."""
    return [row for row, _ in groupby(moment[table].get(id) for moment in moments)]
