"""Finding and changing values inside a record. The record itself is never changed."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from tapgate.core.bad_records import ValuePath
from tapgate.schema.types import FieldPath


def without(value: Any, paths: Collection[FieldPath]) -> Any:
    """Drops those fields, through lists too."""
    if type(value) is list:
        return [without(item, paths) for item in value]
    if type(value) is not dict:
        return value
    kept = dict(value)
    inner: dict[str, list[FieldPath]] = {}
    for path in paths:
        if len(path) == 1:
            kept.pop(path[0], None)
        else:
            inner.setdefault(path[0], []).append(path[1:])
    return kept | {name: without(kept[name], rest) for name, rest in inner.items() if name in kept}


def with_null(value: Any, path: ValuePath) -> Any:
    if not path or type(value) not in (dict, list):
        return None if not path else value
    copy = value.copy()
    copy[path[0]] = with_null(value.get(path[0]) if type(value) is dict else value[path[0]], path[1:])
    return copy


def refused_texts(value: Any, is_fine: Callable[[str], bool], path: ValuePath = ()) -> Iterator[ValuePath]:
    """The paths of the strings and field names that are not fine."""
    if type(value) is str and not is_fine(value):
        yield path
    if type(value) not in (dict, list):
        return
    for step, item in value.items() if type(value) is dict else enumerate(value):
        if isinstance(step, str) and not is_fine(step):
            yield (*path, step)
        else:
            yield from refused_texts(item, is_fine, (*path, step))
