"""How much of each stream a tap will send, as far as its catalog and the state that it is given can tell."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any

from tapgate.contracts.context import StreamPlan
from tapgate.core.errors import ConfigError
from tapgate.core.scopes import Values
from tapgate.core.stored import StoredSource, Table, TapStream, tables_of
from tapgate.pipeline.plan import SelectedStreams
from tapgate.pipeline.scopes import as_transformed
from tapgate.schema import types as t
from tapgate.singer.bookmarks import beside_bookmarks, key_of, positions, time_of
from tapgate.singer.messages import bookmarks_of, without_bookmarks
from tapgate.sources.singer.ending import Ending


class Extent(Enum):
    WHOLE = auto()  # FULL_TABLE, and nothing in the state can make it less
    PROMISED = auto()  # FULL_TABLE, but the catalog names no parents, and another stream's bookmark may limit it
    UNKNOWN = auto()
    INCREMENT = auto()


@dataclass(frozen=True)
class TapStart:
    selected: SelectedStreams
    stored: StoredSource
    state: Any  # as the tap is given it; under `tapgate load`, as it is stored
    ending: Ending | None = None  # where the tap's exit code is not known
    is_one_process: bool = True

    def names_of(self, stream: str, state: Any) -> list[str]:
        return [name for name in bookmarks_of(state) or () if stream in (self.selected.ids_named(name) or (name,))]

    def bookmark(self, stream: str, state: Any) -> Any:
        return next((state["bookmarks"][name] for name in self.names_of(stream, state)), None)

    def facts(self, stream: str) -> TapStream:
        return self.stored.facts.tap_streams.get(stream, TapStream())

    def is_versioned(self, stream: str) -> bool:
        return any(table.active_version is not None or table.pending for table in tables_of(self.stored, stream))

    def has_keys(self, plan: StreamPlan) -> bool:
        tables = tables_of(self.stored, plan.id)
        return bool(plan.settings.keys or any(table.keys for table in tables) or (not tables and plan.catalog_keys))

    def keeps_rows(self, plan: StreamPlan) -> bool:
        """Tell whether the user has chosen to keep the rows that do not come again."""
        own = plan.settings
        return own.write == "append" or (own.write == "merge" and own.replication is None and self.has_keys(plan))

    def key_column(self, plan: StreamPlan, table: Table) -> t.Field | None:
        """Find the column that holds the replication key as the tap sent it."""
        selected = self.selected.selection.streams.get(plan.id) if self.selected.selection else None
        key = (selected or plan.settings).replication_key or key_of(self.bookmark(plan.id, self.state))
        try:
            column = table.row.base_fields().get(as_transformed(Values(key, ()), plan).field) if key else None
        except ConfigError:
            return None
        return column if column and is_plain(column) else None

    def time_column(self, plan: StreamPlan, table: Table, holds_rows: bool) -> t.Field | None:
        """Find the column that tells how far back a bookmark may go, where a second read doubles nothing."""
        if plan.is_log_based or plan.settings.write == "append" or not (table.keys or holds_rows):
            return None
        column = self.key_column(plan, table)
        return column if column and isinstance(column.type, t.Date | t.Timestamp) else None

    def without_bookmarks(self, holds_rows: bool) -> "TapStart":
        """Leave out the bookmarks that would keep rows from coming: of full tables, and those in the future."""
        if not bookmarks_of(self.state):
            return self
        plans, now = self.selected.plans.values(), datetime.now(UTC)
        full = {
            plan.id
            for plan in plans
            if plan.replication == "full_table" and not (self.keeps_rows(plan) or self.is_versioned(plan.id))
        }
        stuck = {
            plan.id
            for plan in plans
            if (time_of(self.bookmark(plan.id, self.state)) or now) > now
            and any(self.time_column(plan, table, holds_rows) for table in tables_of(self.stored, plan.id))
        }
        placed = self._placed() - full
        streams = stuck | {stream for stream in full if not self._follows_parent(stream, placed)}
        names = {name for stream in streams for name in self.names_of(stream, self.state)}
        return replace(self, state=without_bookmarks(self.state, names))

    @property
    def is_first_read(self) -> bool:
        """Tell whether the tap is known to have been given nothing to go on from."""
        return self.selected.selection is not None and not (self.is_opaque or self._placed())

    def is_child(self, stream: str) -> bool:
        return self.selected.selection is not None and stream in self.selected.selection.catalog.parents

    @property
    def is_opaque(self) -> bool:
        return bookmarks_of(self.state) is None or bool(positions(beside_bookmarks(self.state)))

    def extent(self, plan: StreamPlan) -> Extent:
        selection, placed = self.selected.selection, self._placed()
        if selection is None or plan.replication not in (None, "full_table"):
            return Extent.INCREMENT
        if plan.id in placed or self._follows_parent(plan.id, placed):
            return Extent.INCREMENT
        if self.is_opaque or placed - selection.catalog.streams.keys():  # that may be any stream's place
            return Extent.UNKNOWN if plan.replication else Extent.INCREMENT
        if plan.replication is None:
            return Extent.UNKNOWN
        return Extent.PROMISED if placed and not selection.catalog.parents else Extent.WHOLE

    def _placed(self) -> set[str]:
        """Name the streams that have a place to go on from."""
        names = (name for name, bookmark in (bookmarks_of(self.state) or {}).items() if positions(bookmark))
        return {stream for name in names for stream in self.selected.ids_named(name) or (name,)}

    def _follows_parent(self, stream: str, placed: Collection[str]) -> bool:
        """Tell whether the stream is a child that is read only for the new rows of its parent."""
        catalog = self.selected.selection and self.selected.selection.catalog
        if catalog and catalog.parents:
            return any(ancestor in placed for ancestor in catalog.ancestors(stream))
        return bool(placed) and self.facts(stream).interleaved and self.facts(stream).partitioned


def is_plain(column: t.Field) -> bool:
    return not isinstance(column.type, t.Json | t.Struct | t.List)
