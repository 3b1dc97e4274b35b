"""Writes a selection into a catalog entry, in each place where some kind of tap looks for it."""

from typing import Any

from tapgate.core.settings import Replication
from tapgate.schema.types import FieldPath
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.catalog import Breadcrumb, CatalogStream, breadcrumb_of, field_path, schema_nodes


class EntryWriter:
    """Edits a copy of the entry."""

    def __init__(self, stream: CatalogStream) -> None:
        self._stream = stream
        self._entry: dict[str, Any] = parse_json(dump_json(stream.entry))
        self._entry.update(tap_stream_id=stream.id, stream=stream.name, schema=self._entry.get("schema") or {})
        self._items: dict[Breadcrumb, dict[str, Any]] = {}
        for item in self._entry.get("metadata") or ():
            breadcrumb = breadcrumb_of(item)
            earlier = self._items.get(breadcrumb, {}).get("metadata", {})
            values = earlier | (item.get("metadata") or {})
            self._items[breadcrumb] = {**item, "breadcrumb": item.get("breadcrumb") or [], "metadata": values}

    def select_stream(self, selected: bool) -> None:
        own = self._metadata(())
        own["selected"] = self._entry["schema"]["selected"] = selected
        if "selected" in self._entry:
            self._entry["selected"] = selected
        if not selected and own.get("inclusion") == "automatic":
            own["inclusion"] = "available"  # or the SDK would send it anyway

    def select_fields(self, deselected: frozenset[FieldPath]) -> None:
        is_legacy = not self._stream.entry.get("metadata")
        nodes = dict(schema_nodes(self._entry["schema"]))
        for breadcrumb in dict.fromkeys([*nodes, *self._stream.nodes]):
            path = field_path(breadcrumb)
            if path is None:
                continue
            selected = not any(path[:length] in deselected for length in range(1, len(path) + 1))
            if len(path) == 1 or path in deselected or breadcrumb in self._items:
                self._metadata(breadcrumb)["selected"] = selected
            node = nodes.get(breadcrumb)
            if node is not None and (is_legacy or "selected" in node or "inclusion" in node):
                node["selected"] = selected

    def set_replication(self, method: Replication | None, key: str | None) -> None:
        own = self._metadata(())
        if method is None:
            if self._stream.metadata().valid_replication_keys:
                return  # the tap may keep a bookmark of its own accord
            method = "full_table"  # database taps refuse a stream with no method
        own["replication-method"] = self._entry["replication_method"] = method.upper()
        if key is None:
            own.pop("replication-key", None)
            self._entry.pop("replication_key", None)
        elif key != self._stream.metadata().replication_key:
            own["replication-key"] = self._entry["replication_key"] = key
        else:  # the tap's own spelling stays: some give a list
            spelt = self._stream.metadata().values["replication-key"]
            own["replication-key"] = self._entry["replication_key"] = spelt

    def set_view_keys(self, keys: tuple[str, ...]) -> None:
        self._metadata(())["view-key-properties"] = self._entry["key_properties"] = list(keys)

    def entry(self) -> dict[str, Any]:
        return {**self._entry, "metadata": list(self._items.values())}

    def _metadata(self, breadcrumb: Breadcrumb) -> dict[str, Any]:
        item = self._items.setdefault(breadcrumb, {"breadcrumb": list(breadcrumb), "metadata": {}})
        values: dict[str, Any] = item["metadata"]
        return values
