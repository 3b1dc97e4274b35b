"""A selected stream, with its table as it is now."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.core.events import StreamSchema
from tapgate.core.settings import Mode, StreamSettings
from tapgate.schema.field_names import FieldSet
from tapgate.singer.selection import SelectedStream
from tapgate.sources.database.discovery import json_schema
from tapgate.sources.database.engine import Column, Follow, Position, Table

_NOT_READ = "excluded"


@dataclass(frozen=True)
class Stream:
    selected: SelectedStream
    settings: StreamSettings
    table: Table
    keys_repeat: bool = False  # across the tables that inherit from its own

    @property
    def id(self) -> str:
        return self.selected.id

    @property
    def keys(self) -> tuple[str, ...]:
        if self.keys_repeat:
            return ()
        return self.selected.keys if self.settings.keys is not None else self.table.keys or self.selected.keys

    @property
    def merges(self) -> bool:
        return bool(self.keys) and self.settings.write != "append"

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        unwanted = FieldSet(self.settings.exclude, paths=self.selected.deselected)
        return tuple(column for column in self.table.columns if (column.name,) not in unwanted)

    def column(self, name: str, role: str) -> Column:
        found = next((column for column in self.columns if column.name == name), None)
        if found is None:
            raise ConfigError(
                f"Stream `{self.id}`: {role} `{name}` is not among the selected columns of {self.table.name} "
                f"({', '.join(column.name for column in self.columns)}). Correct the name, or run `tapgate discover`."
            )
        return found

    def schema(self) -> StreamSchema:
        """Include the columns that are not read, so that the run can tell when an excluded one is renamed."""
        return StreamSchema(self.id, json_schema(self.table.columns), self._selected_keys())

    def _selected_keys(self) -> tuple[str, ...]:
        return tuple(self.column(key, "the key").name for key in self.keys)

    def follow(self, position: Position | None, is_incomplete: bool) -> Follow:
        if self.table.is_view or not self.keys:
            cause = "is a view, which has no log" if self.table.is_view else "has no key to apply its changes by"
            remedy = "" if self.table.is_view else "Give the table a primary key, or the stream `keys`. Otherwise: "
            raise ConfigError(
                f"Stream `{self.id}` cannot be log_based: {self.table.name} {cause}. "
                f"{remedy}Set `replication` to full_table or incremental."
            )
        settings = self.settings
        whole_rows = (
            is_incomplete
            or settings.missing_fields == "clear"
            or not self.merges
            or any(transform.when for transform in settings.transforms)
            # The stored row may lack them, and an update supersedes the bad record that has them.
            or any(mode in (Mode.DISCARD, Mode.TRIM) for mode in settings.contract.modes.values())
        )
        return Follow(self.id, self.table, self.columns, self._selected_keys(), position, whole_rows)

    def outline(self) -> dict[str, Any]:
        """For a log-based bookmark: what `unlogged_change` compares."""
        columns = dict.fromkeys((column.name for column in self.table.columns), _NOT_READ)
        columns |= {column.name: f"{column.sql_type} {column.stamp}".strip() for column in self.columns}
        return {"columns": columns, "storage": self.table.stamp}

    def unlogged_change(self, bookmark: Mapping[str, Any]) -> str | None:
        """Why the log alone would leave stored rows unlike the source's."""
        now = self.outline()
        known = bookmark.get("columns", now["columns"])
        if bookmark.get("storage", now["storage"]) != now["storage"]:
            return "its partitions have changed"
        # An excluded column has no stamp, but one that took its name after a rename stands behind the renamed one.
        from_first_new = dropwhile(known.__contains__, now["columns"])
        is_name_reused = any(known.get(name) == _NOT_READ for name in from_first_new)
        may_be_renamed = is_name_reused or bool(known.keys() - now["columns"].keys())
        for column in self.columns:
            if column.name not in known:
                if column.is_filled or may_be_renamed:
                    return f"its rows have values in the new column `{column.name}`"
            elif known[column.name] != now["columns"][column.name]:
                return f"the column `{column.name}` has changed, or is newly selected"
        return None
