"""Which part of a tap's state may commit with a load."""

from collections.abc import Collection, Mapping
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.state import bookmarks_of, merge_bookmarks, with_bookmarks

UNCHANGED: Any = object()
BLOCKED: Any = object()  # the state covers rows that cannot commit yet, and cannot be taken apart


def refuse_partial_run(source: str) -> ConfigError:
    return ConfigError(
        f"The state of {source} is not kept by stream (under `bookmarks`), so its streams cannot be synced or reset "
        "apart. Take all of them together."
    )


class Bookkeeper:
    def __init__(self, source: str, registry: StreamRegistry, settings: LoadSettings, start: Any) -> None:
        """`start` is the stored state, less the bookmarks that this run forgets for good."""
        self.committed = start
        self._source = source
        self._registry = registry
        self._settings = settings
        self._had_bookmark = {name for name, mark in (bookmarks_of(start) or {}).items() if mark not in (None, {})}

    def committable(self, state: Any, waiting: Collection[str], complete: bool) -> Any:
        """`waiting` are the streams whose rows do not commit now; `complete` says that the tap ended well."""
        selected_streams = self._registry.selected_streams
        new = bookmarks_of(state)
        if new is None:
            if selected_streams.is_partial:
                raise refuse_partial_run(self._source)
            return BLOCKED if waiting else state
        old = bookmarks_of(self.committed) or {}
        owners = {name: self._owner(name) for name in (*new, *old)}

        def is_left_out(name: str) -> bool:
            is_known = bool(selected_streams.ids_named(name)) or name in self._registry.skipped
            return not owners[name] and (is_known or (selected_streams.is_partial and name not in new))

        def must_wait(name: str) -> bool:
            owner = owners[name]
            if owner.plan.id in waiting if owner else waiting or (not complete and self._settings.of(name).replaces):
                return True
            has_records = owner is not None and any(each.report.read or each.sealed.read for each in owner.family)
            return not (complete or has_records or name in self._had_bookmark)

        def may_move(name: str) -> bool:
            # A tap that reports only the stream at hand must not erase the others' bookmarks.
            is_unreported = name not in new and bool(selected_streams.plans) and not self._is_restarted(owners[name])
            return not (is_left_out(name) or must_wait(name) or is_unreported)

        merged = merge_bookmarks(old, new, may_move)
        held_back = any(must_wait(name) and merged.get(name) != new.get(name) for name in owners)
        return UNCHANGED if held_back and merged == old else with_bookmarks(state, merged)

    def at_end_without_state(self, waiting: Collection[str]) -> Any:
        """A stream that started afresh and got no new bookmark must not keep its old one."""
        old = bookmarks_of(self.committed)
        if old is None:
            return None if self._registry.selected_streams.full_refresh and not waiting else UNCHANGED
        owners = {name: self._owner(name) for name in old}
        stale = {name for name, owner in owners.items() if owner and self._is_restarted(owner)}
        kept = {name: mark for name, mark in old.items() if name not in stale or waiting}
        return UNCHANGED if kept == old else with_bookmarks(self.committed, kept)

    def _is_restarted(self, owner: StreamLoader | None) -> bool:
        return bool(owner and owner.restarts and owner.spoke and self._registry.selected_streams.plans)

    def _owner(self, name: str) -> StreamLoader | None:
        loaders = self._registry.loaders
        if ids := self._registry.selected_streams.ids_named(name):
            return loaders.get(ids[0])
        # Without a catalog: taps bookmark `shop-public-orders` for a stream that they call `public-orders`.
        alike = [each for stream, each in loaders.items() if name.endswith((f"-{stream}", f".{stream}"))]
        return loaders.get(name) or (alike[0] if len(alike) == 1 else None)

    def by_stream(self) -> Mapping[str, str]:
        owned = ((self._owner(name), mark) for name, mark in (bookmarks_of(self.committed) or {}).items())
        return {owner.plan.id: dump_json(mark) for owner, mark in owned if owner}


def parse_state(text: str | None) -> Any:
    return None if text is None else parse_json(text)


def dump_state(state: Any) -> str | None:
    return None if state is None else dump_json(state)
