"""Match the dotted names of settings with a source's fields, however the source spells them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from tapgate.schema.types import FieldPath

_CACHED = 2**14
_LEVELS = re.compile(r"\.|(?<=[^_])__(?=[^_])")  # taps that flatten objects join their names with `__`
_FLATTENED = re.compile(r"(?<=[^_])__(?=[^_])(?!(?:c|pc|r|s)$)")  # but for the endings of Salesforce
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[ -]+(?![^[]*\])")
_DELETE_MARK = "_sdc_deleted_at"


@lru_cache(_CACHED)
def normalised(name: str) -> str:
    """Return the name without case, accents and punctuation: `E-Mail` and `email` are one field.

    Dots, signs and a leading underscore stay, as `salary %` is not `salary`, and `_id` is not `id`.
    """
    levels = []
    for level in _LEVELS.split(name.strip()):
        letters = "".join(char for char in unicodedata.normalize("NFKD", level).casefold() if _has_meaning(char))
        if letters:
            levels.append(f"_{letters}" if level.startswith("_") else letters)
    return ".".join(levels) or name


def _has_meaning(char: str) -> bool:
    return char.isalnum() or char in "%#" or unicodedata.category(char).startswith("S")


@lru_cache(_CACHED)
def _flattened_from(name: str) -> tuple[str, ...]:
    """Return the objects that a name such as `card__pin` was taken out of."""
    return tuple(normalised(name[: join.start()]) for join in _FLATTENED.finditer(name))


def normalised_path(path: FieldPath) -> str:
    return ".".join(map(normalised, path))


def is_glob(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def is_within(dotted: str, outer: str) -> bool:
    """Tell whether a dotted name is the outer field, or lies inside it."""
    return f"{normalised(dotted)}.".startswith(f"{normalised(outer)}.")


def steps_along(dotted: str, names: Iterable[str], *, exact: bool) -> Iterator[tuple[str, str | None]]:
    """Yield each name that the dotted path starts with, and the rest of the path, or None where it ends there."""
    wanted = dotted if exact else normalised(dotted)
    for name in names:
        start = name if exact else normalised(name)
        if start == wanted or (not exact and wanted in _flattened_from(name)):
            yield name, None
        elif wanted.startswith(f"{start}."):
            yield name, wanted[len(start) + 1 :]


def paths_in(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the path of every field in a JSON value, through lists too."""
    if type(value) is list:
        for item in value:
            yield from paths_in(item, path)
    elif type(value) is dict:
        for name, item in value.items():
            yield (*path, name)
            yield from paths_in(item, (*path, name))


class FieldSet:
    """The fields that some dotted names and globs stand for. A `*` reaches across dots."""

    def __init__(self, patterns: Iterable[str] = (), names: Iterable[str] = (), paths: Iterable[FieldPath] = ()):
        """`patterns` may be globs, `names` are not, and `paths` count only as they are spelt."""
        patterns = tuple(patterns)
        self._globs = [pattern for pattern in patterns if is_glob(pattern)]
        self._names = {normalised(name) for name in (*names, *patterns) if name not in self._globs}
        self._paths = frozenset(paths)
        self._matches = lru_cache(_CACHED)(self._find_match)
        self.may_lie_inside = lru_cache(_CACHED)(self._may_lie_inside)

    def __bool__(self) -> bool:
        return bool(self._globs or self._names or self._paths)

    def __contains__(self, path: object) -> bool:
        return self._matches(path)

    def covers(self, path: FieldPath) -> bool:
        """Tell whether the field is in the set, or lies inside one that is."""
        return any(path[:length] in self for length in range(1, len(path) + 1))

    def names_one_inside(self, path: FieldPath) -> bool:
        """Tell whether a name, or a glob's part before its first wildcard, leads into that field."""
        starts = (normalised(_WILDCARD.split(glob)[0] + "x") for glob in self._globs)
        return any(name.startswith(f"{normalised_path(path)}.") for name in (*self._names, *starts))

    def _may_lie_inside(self, path: FieldPath) -> bool:
        inside = f"{normalised_path(path)}."
        starts = (normalised(_WILDCARD.split(glob)[0]) for glob in self._globs if "*" in glob or "." in glob)
        return self.names_one_inside(path) or any(map(inside.startswith, starts))

    def _find_match(self, path: FieldPath) -> bool:
        if path in self._paths or normalised_path(path) in self._names:
            return True
        outer = (normalised_path((*path[:-1], name)) for name in _flattened_from(path[-1]))
        if not self._names.isdisjoint(outer):
            return True
        dotted = ".".join(path)
        if dotted == _DELETE_MARK:  # `*_at` must not turn deletes into updates
            return False
        return any(
            dotted.lower() == glob.lower()  # a header such as `Weight [kg]`
            or fnmatchcase(dotted.lower(), glob.lower())
            or fnmatchcase(_snake_case(dotted), _snake_case(glob))
            for glob in self._globs
        )


def _snake_case(text: str) -> str:
    return _WORD_START.sub("_", _LEVELS.sub(".", text.strip())).lower()
