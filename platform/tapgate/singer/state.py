"""A tap's state is opaque, except that most taps keep each stream's part under `bookmarks.<stream>`."""

from collections.abc import Callable, Collection
from typing import Any


def bookmarks_of(state: Any) -> dict[str, Any] | None:
    """The bookmarks by name, or None where the state cannot be told apart by stream."""
    if state is None:
        return {}
    if not isinstance(state, dict):
        return None
    if isinstance(state.get("bookmarks"), dict):
        return dict(state["bookmarks"])
    return {} if state.keys() <= {"currently_syncing"} else None


def with_bookmarks(state: Any, bookmarks: dict[str, Any]) -> Any:
    return state if bookmarks == bookmarks_of(state) else {**(state or {}), "bookmarks": bookmarks}


def without_bookmarks(state: Any, names: Collection[str]) -> Any:
    """The state with those streams starting afresh. It must have bookmarks."""
    bookmarks = bookmarks_of(state)
    assert bookmarks is not None
    state = with_bookmarks(state, {name: mark for name, mark in bookmarks.items() if name not in names})
    if state and isinstance(state.get("currently_syncing"), str) and state["currently_syncing"] in names:
        return {**state, "currently_syncing": None}
    return state


def merge_bookmarks(old: dict[str, Any], new: dict[str, Any], may_move: Callable[[str], bool]) -> dict[str, Any]:
    """Each bookmark from `new` where it may move, else from `old`."""
    sides = {name: new if may_move(name) else old for name in (*new, *old)}
    return {name: side[name] for name, side in sides.items() if name in side}
