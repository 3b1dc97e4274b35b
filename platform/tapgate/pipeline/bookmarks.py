"""Which part of a tap's state may commit with a load."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.bookmarks import beside_bookmarks, has_partitions
from tapgate.singer.messages import bookmarks_of, merge_bookmarks, with_bookmarks

UNCHANGED: Any = object()
BLOCKED: Any = object()  # the state covers rows that cannot commit yet, and cannot be taken apart
_TOGETHER = "The other streams fail with it, as"


@dataclass(frozen=True)
class SourceState:
    value: Any  # parsed JSON, which may be null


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
        self._held: dict[StreamLoader, dict[str, Any]] = {}  # by failed stream, the bookmarks that cover its work
        self.without_parent: set[StreamLoader] = set()  # known to be read whatever the others' bookmarks say
        self._had_bookmark = {name for name, mark in (bookmarks_of(start) or {}).items() if mark not in (None, {})}

    def hold(self, stream: StreamLoader, sealed: SourceState | None) -> None:
        """Keep a failed stream's bookmark where that state has it, or else where it is stored."""
        self._held[stream] = (bookmarks_of(sealed.value) or {}) if sealed else {}

    def is_opaque(self, latest: SourceState | None) -> bool:
        return bookmarks_of(latest.value if latest else self.committed) is None

    def why_shared(self, latest: SourceState | None, failed: Collection[StreamLoader]) -> str | None:
        """Say why the other streams cannot commit with this state while the failed ones keep their bookmarks."""
        selection = self._registry.selected_streams.selection
        if not failed or (selection and selection.kind != "tap"):
            return None
        state = latest.value if latest else self.committed
        old = bookmarks_of(self.committed) or {}
        marks = {name: mark for name, mark in (bookmarks_of(state) or {}).items() if mark}
        moved = {
            self._owner(name)
            for name, mark in marks.items()
            if mark != old.get(name) and not self._is_known_other(name)
        }
        if self.is_opaque(latest) or None in moved or beside_bookmarks(state) != beside_bookmarks(self.committed):
            return f"{_TOGETHER} they share one state, which is not kept by stream (under `bookmarks`)."

        # A child stream is read for the parent rows that are new, so its place is its parent's bookmark. Few catalogs
        # say which are children, so any stream without a bookmark of its own may be one.
        placed = {self._owner(name) for name, mark in marks.items() if not has_partitions(mark)}
        others = [stream for stream in self._registry.streams.values() if stream not in failed]
        for stream, other in product(failed, others):
            if selection and (other in moved or other.seen) and selection.catalog.are_related(stream.id, other.id):
                return f"{_TOGETHER} {stream.id!r} and {other.id!r} are parent and child, and share their state."
            if stream not in placed | self.without_parent and other in moved:  # its rows would be passed over
                return f"{_TOGETHER} {stream.id!r} has no bookmark of its own, and may share another's state."
            if other not in placed and stream in moved and other.appends_rows:  # its rows would come twice
                return f"{_TOGETHER} {other.id!r} has no bookmark of its own, and may share another's state."
            if other in moved and stream.plan.is_log_based and other.plan.is_log_based:
                return f"{_TOGETHER} the tap's log-based streams share one position in its state."
        return None

    def _is_known_other(self, name: str) -> bool:
        """Tell whether a bookmark is of a stream that this run leaves out."""
        is_known = bool(self._registry.selected_streams.ids_named(name)) or name in self._registry.skipped
        return is_known and not self._owner(name)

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
        for name, owner in owners.items():
            if owner and owner in self._held:
                new.pop(name, None)
                if name in (marks := old | self._held[owner]):
                    new[name] = marks[name]

        def is_left_out(name: str) -> bool:
            return self._is_known_other(name) or (not owners[name] and selected_streams.is_partial and name not in new)

        def must_wait(name: str) -> bool:
            owner = owners[name]
            if owner and owner.id in waiting:
                return True
            if not owner and (waiting or (not complete and self._settings.of(name).replaces)):
                return True
            has_records = owner is not None and any(
                loader.report.read or loader.sealed.read for loader in owner.loaders
            )
            return not ((complete and owner not in self._held) or has_records or name in self._had_bookmark)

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
        stale = {
            name for name, owner in owners.items() if owner and self._is_restarted(owner) and owner.id not in waiting
        }
        kept = {name: mark for name, mark in old.items() if name not in stale}
        return UNCHANGED if kept == old else with_bookmarks(self.committed, kept)

    def _is_restarted(self, owner: StreamLoader | None) -> bool:
        return bool(owner and owner.restarts and owner.spoke and self._registry.selected_streams.plans)

    def _owner(self, name: str) -> StreamLoader | None:
        loaders = self._registry.streams
        if ids := self._registry.selected_streams.ids_named(name):
            return loaders.get(ids[0])
        # Without a catalog: taps bookmark `shop-public-orders` for a stream that they call `public-orders`.
        alike = [loader for stream, loader in loaders.items() if name.endswith((f"-{stream}", f".{stream}"))]
        return loaders.get(name) or (alike[0] if len(alike) == 1 else None)

    def by_stream(self) -> Mapping[str, str]:
        owned = ((self._owner(name), mark) for name, mark in (bookmarks_of(self.committed) or {}).items())
        return {owner.id: dump_json(mark) for owner, mark in owned if owner}


def parse_state(text: str | None) -> Any:
    return None if text is None else parse_json(text)


def dump_state(state: Any) -> str | None:
    return None if state is None else dump_json(state)
