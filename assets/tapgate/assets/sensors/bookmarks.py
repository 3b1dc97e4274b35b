"""Follow a source's acknowledged bookmarks from tick to tick."""

from dataclasses import dataclass
from typing import Any

import dagster as dg
import msgspec

from tapgate.assets.keys import catalog_key, stream_keys
from tapgate.assets.sensors.ticks import Tick
from tapgate.core.errors import ConfigError
from tapgate.core.stored import streams_of
from tapgate.pipeline.bookmarks import parse_state
from tapgate.project.config.setting_types import spelt
from tapgate.project.positions import digest, directions, positions
from tapgate.schema.values import dump_json
from tapgate.singer.messages import bookmarks_of
from tapgate.singer.selection import SelectedStream

_WHOLE_STATE = "(the whole state)"  # the name of a state that is not kept by stream
_STALL_RUNS = 3
_STALL_SECONDS = 86_400
_SHOWN_CHARACTERS = 1_000
_LINES_TOLD = 20


class SeenBookmark(msgspec.Struct, omit_defaults=True):
    digest: str
    positions: dict[str, str]
    since: float  # when it last moved
    stalled: bool = False


@dataclass(frozen=True)
class _WatchedBookmark:
    label: str
    asset: dg.AssetKey
    stream: SelectedStream | None


class BookmarkWatch:
    def __init__(self, tick: Tick[Any]) -> None:
        self._tick = tick
        self._redact = tick.source.reader().redact
        self._catalog = tick.source.known_catalog(allow_stale=True)
        self._stored = stored = tick.watched.stored  # after what may fail, or each tick would query in vain
        self._keys = stream_keys(tick.source, self._catalog.streams if self._catalog else streams_of(stored))
        self._aliases = self._catalog.aliases() if self._catalog else {}
        try:
            self._selected = tick.source.select(self._catalog).streams if self._catalog else {}
        except ConfigError:  # the source's runs say why
            self._selected = {}
        self._backwards: list[str] = []
        self._stalled: list[str] = []
        self.advanced = False

    def follow(self, before: dict[str, SeenBookmark]) -> dict[str, SeenBookmark]:
        state = parse_state(self._stored.state)
        marks = bookmarks_of(state)
        marks = {_WHOLE_STATE: state} if marks is None else {name: mark for name, mark in marks.items() if mark}
        after = {name: self._follow(name, mark, before.get(name)) for name, mark in marks.items()}
        for name in before.keys() - after.keys():
            self._observe(self._named(name), "The bookmark was removed.", "removed")
        source = self._tick.source.name
        self._tell(
            f"{source}: a bookmark went backwards.",
            self._backwards,
            f"The tap will send records again. If nobody meant that, see `tapgate state show {source}`.",
        )
        self._tell(
            f"{source}: a bookmark has stalled while runs succeed.",
            self._stalled,
            "Check that the source still gets data, and that its replication key is kept up to date.",
        )
        return after

    def _follow(self, name: str, mark: Any, old: SeenBookmark | None) -> SeenBookmark:
        bookmark = self._named(name)
        found = positions(mark, bookmark.stream.replication_key if bookmark.stream else None)
        new = SeenBookmark(digest(mark), {self._redact(k): self._redact(v) for k, v in found.items()}, self._tick.now)
        # Taps keep tokens in a state of their own shape, so of that only the positions are shown.
        shown = self._redact(dump_json(new.positions if name == _WHOLE_STATE else mark))[:_SHOWN_CHARACTERS]
        moves = directions(old.positions, new.positions) if old else {}
        if old and (back := [position for position, direction in moves.items() if direction < 0]):
            told = "; ".join(
                f"{position} from {old.positions[position]} to {new.positions[position]}" for position in back
            )
            self._backwards.append(f"{bookmark.label}: {told}")
            self._observe(bookmark, "The bookmark went backwards.", "backwards", bookmark=shown, moved=told)
        elif not old or (new.positions != old.positions if new.positions else new.digest != old.digest):
            self.advanced |= any(moves.values())
            self._observe(bookmark, "A new bookmark was acknowledged.", "moved", bookmark=shown)
        else:
            new.since, new.stalled = old.since, old.stalled or self._has_stalled(bookmark, old.since)
            if new.stalled and not old.stalled:
                waited = spelt(self._tick.now - old.since)
                self._stalled.append(f"{bookmark.label}: unchanged for {waited}")
                self._observe(bookmark, f"The bookmark has stalled for {waited}.", "stalled", bookmark=shown)
        return new

    def _has_stalled(self, bookmark: _WatchedBookmark, since: float) -> bool:
        # Streams that share one state always sync together, so any of them counts the runs.
        stream = next(iter(self._selected.values()), None) if bookmark.label == _WHOLE_STATE else bookmark.stream
        if stream is None or stream.replication == "full_table":
            return False
        window = self._tick.source.options.freshness_of(stream.id)
        due = since + (window.total_seconds() if window else _STALL_SECONDS)
        if self._tick.now < due:
            return False
        later = dg.AssetRecordsFilter(self._keys[stream.id], after_timestamp=since)
        runs = self._tick.context.instance.fetch_materializations(later, limit=_STALL_RUNS).records
        return len(runs) == _STALL_RUNS and runs[0].timestamp >= due

    def _named(self, name: str) -> _WatchedBookmark:
        ids = (name,) if name in self._keys else self._aliases.get(name, ())
        if len(ids) == 1:
            return _WatchedBookmark(ids[0], self._keys[ids[0]], self._selected.get(ids[0]))
        return _WatchedBookmark(self._redact(name), catalog_key(self._tick.source), None)

    def _observe(self, of: _WatchedBookmark, description: str, status: str, **more: str) -> None:
        metadata: dict[str, Any] = {"bookmark_of": of.label, "status": status, **more, "commits": self._stored.revision}
        self._tick.observations.append(dg.AssetObservation(of.asset, description, metadata))

    def _tell(self, headline: str, lines: list[str], next_step: str) -> None:
        if lines:
            rest = [f"and {len(lines) - _LINES_TOLD:,} more"] if len(lines) > _LINES_TOLD else []
            self._tick.tell("\n".join([headline, *lines[:_LINES_TOLD], *rest, next_step]))
