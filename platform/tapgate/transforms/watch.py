"""Noticing that a hidden field may have been renamed at the source.

Each schema and each record is a sighting of some fields. A new field is known to be another than a hidden one once
both are in one sighting. Until then it is in doubt, and nothing may be stored.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from tapgate.model.stored import HiddenFields
from tapgate.schema.field_names import FieldSet, normalised, normalised_path, paths_in
from tapgate.schema.types import FieldPath
from tapgate.singer.selection_fields import declared_fields

_MOST_REMEMBERED = 10_000
_OURS = ("_sdc_", "_tapgate")


class FieldWatch:
    """Of one stream. Fields are named as they arrive, and keyed by their normalised names."""

    def __init__(
        self,
        hidden: FieldSet,
        not_hidden: FieldSet,
        memory: HiddenFields,
        stored_fields: Iterable[FieldPath],
        described_by: str,
    ) -> None:
        """`described_by` is as in `Selection`."""
        self._described_by = described_by
        self.met: dict[str, FieldPath] = {}  # all that is declared, sent or stored
        self._hidden = hidden
        self._not_hidden = not_hidden
        stored_fields = [] if memory.known else [path for path in stored_fields if not path[0].startswith(_OURS)]
        self._note([*memory.hidden, *memory.known, *stored_fields])
        watched = (*memory.hidden, *stored_fields)
        self._seen_hidden = {normalised_path(path): path for path in watched if path in hidden}
        self._known = {key: path for key, path in self.met.items() if key not in self._seen_hidden}
        self._is_first_run = not self.met
        self._doubts: dict[str, tuple[FieldPath, set[str]]] = {}  # with the hidden fields that it may be
        self._followed, self._follows = dict(memory.follows), memory.follows  # at first, and now
        self._displaced: dict[str, str] = {}  # by the column that stands in a hidden one's place
        self._last_schema: dict[str, Any] = {}
        self._declared_parents: set[str] = set()
        self._present: set[str] = set()  # the hidden fields of this run
        self._answered: set[str] = set()  # hidden fields that were missing where the user has settled a new field
        self._sighted: set[tuple[Any, ...]] = set()

    def _note(self, paths: Iterable[FieldPath]) -> None:
        for path in paths:
            if len(self.met) < _MOST_REMEMBERED or path in self._hidden:
                self.met.setdefault(normalised_path(path), path)

    def looks_inside(self, dotted: str) -> bool:
        return self._hidden.may_lie_inside(tuple(dotted.split(".")))

    def see_schema(self, schema: dict[str, Any]) -> None:
        if schema == self._last_schema:  # some taps send it before each record
            return
        self._last_schema = schema
        paths = declared_fields(schema).values()
        self._declared_parents.update(normalised_path(path[:-1]) for path in paths)
        if self._described_by == "database":
            self._see_order([path[0] for path in paths if len(path) == 1])
        if self._described_by == "sample":  # it would show an old file's field beside a new file's
            self._note(paths)
        elif paths:
            self._see(paths)

    def _see_order(self, columns: list[str]) -> None:
        """A renamed column keeps its place, also where a new column has taken its old name."""
        after = dict(zip(["", *columns], columns, strict=False))
        self._follows = {column: before for before, column in after.items() if (column,) in self._hidden}
        for column, before in self._follows.items():
            in_its_place = after.get(self._followed.setdefault(column, before), column)
            if not (self._hidden.covers((in_its_place,)) or self._not_hidden.covers((in_its_place,))):
                self._displaced[in_its_place] = column

    def see_record(self, names: tuple[str, ...], values: Mapping[str, Any]) -> None:
        """`values` are those of the fields in which a hidden one may lie."""
        inner = tuple(dict.fromkeys(self._inner_paths(values)))
        if (names, inner) not in self._sighted:
            self._see([*((name,) for name in names), *inner])
            if len(self._sighted) < _MOST_REMEMBERED:
                self._sighted.add((names, inner))

    def _inner_paths(self, values: Mapping[str, Any]) -> Iterator[FieldPath]:
        """Only objects on the way to a hidden field count: the names in others may be data."""
        for name, value in values.items():
            if type(value) in (dict, list):
                for path in paths_in(value, (name,)):
                    if path in self._hidden or self._hidden.names_one_inside(path[:-1]):
                        yield path

    def _see(self, paths: Collection[FieldPath]) -> None:
        self._note(paths)
        fields = {normalised_path(path): path for path in paths if not path[0].startswith(_OURS)}
        parents = {normalised_path(path[:-1]) for path in fields.values()}
        hidden = {key: path for key, path in fields.items() if path in self._hidden}
        # An object that is null, empty or free-form says nothing of the fields that it would have.
        leaves = fields.keys() - parents
        missing = {key for key in self._seen_hidden if key not in hidden and leaves.isdisjoint(_ancestors(key))}
        if hidden.keys() - self._seen_hidden.keys():
            self._answered |= missing
            self._sighted.clear()
        self._seen_hidden |= hidden
        self._present |= hidden.keys()
        if self._is_first_run:  # the settings were written for this data, so a field that comes back is only sparse
            for key, (path, may_be) in list(self._doubts.items()):
                self._settle(key, path, may_be - hidden.keys())
        for key, path in fields.items():
            if key in self._known or self._hidden.covers(path):
                continue
            if self._not_hidden.covers(path):
                self._answered |= missing
                self._settle(key, path, set())
            elif key in parents:
                self._settle(key, path, set())
            else:
                self._settle(key, path, missing & self._doubts.get(key, (path, missing))[1])

    def _settle(self, key: str, path: FieldPath, may_be: set[str]) -> None:
        if may_be:
            self._doubts[key] = path, may_be
            if self._is_first_run:
                self._sighted.clear()
        else:
            self._doubts.pop(key, None)
            if len(self._known) < _MOST_REMEMBERED:
                self._known[key] = path

    def doubts(self) -> tuple[list[str], list[str]]:
        """Return the hidden fields that have vanished, and the new ones that may hold their values."""
        vanished = {self._seen_hidden[key] for _, may_be in self._doubts.values() for key in may_be}
        new = {".".join(path) for path, _ in self._doubts.values()}
        return sorted({*map(".".join, vanished), *self._displaced.values()}), sorted(new | self._displaced.keys())

    def has_met(self, dotted: str) -> bool:
        return normalised(dotted) in self.met

    def is_only_absent(self, dotted: str, is_allowed: bool) -> bool:
        """Tell whether the field may yet come, and nothing in its place looks like its right spelling.

        It may where a catalog allows it, and in any object whose fields no schema lists.
        """
        key = normalised(dotted)
        holder = next((outer for outer in reversed(list(_ancestors(key))) if outer in self.met), None)
        if not is_allowed and (holder is None or holder in self._declared_parents):
            return False
        start = f"{holder}." if holder else ""
        inside = (
            other.removeprefix(start)
            for other, path in self.met.items()
            if other.startswith(start) and not (self._hidden.covers(path) or self._not_hidden.covers(path))
        )
        return not any(_looks_like(key.removeprefix(start), other) for other in inside)

    def memory(self) -> HiddenFields:
        """A vanished field is asked about until the user has answered once."""
        settled = set() if self._doubts else self._answered - self._present
        hidden = {key: path for key, path in self._seen_hidden.items() if key not in settled}
        # With the hidden ones that only a schema has named, so that they still count as met.
        met = {key: path for key, path in self.met.items() if path in self._hidden}
        known = (path for key, path in (self._known | met).items() if key not in hidden)
        follows = self._followed if self._displaced else self._follows
        return HiddenFields(tuple(hidden.values()), tuple(known), follows) if met else HiddenFields()


def _looks_like(name: str, other: str) -> bool:
    is_part = min(len(name), len(other)) > 3 and (name in other or other in name)
    return is_part or SequenceMatcher(None, name, other).ratio() >= 0.7


def _ancestors(key: str) -> Iterator[str]:
    return (key[:place] for place, char in enumerate(key) if char == ".")
