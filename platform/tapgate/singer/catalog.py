"""A tap's catalog. It is kept whole, so that keys we do not know reach the tap again."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from tapgate.core.encodings import decode
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.settings import Replication
from tapgate.schema.types import FieldPath
from tapgate.schema.values import dump_json, excerpt, is_deeper, is_unicode, parse_json

_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*[}\]])')
_MOST_LEVELS = 250  # more than a SCHEMA message may have, and few enough for Python's stack

# Before metadata existed these stood on the stream itself, and some taps still write only there.
_LEGACY_STREAM_KEYS = {
    "replication_method": "replication-method",
    "replication_key": "replication-key",
    "forced_replication_method": "forced-replication-method",
    "key_properties": "table-key-properties",
    "is_view": "is-view",
    "row_count": "row-count",
    "database_name": "database-name",
    "selected": "selected",
}
_LEGACY_SCHEMA_KEYS = ("selected", "inclusion", "selected-by-default")


Breadcrumb = tuple[str, ...]
Inclusion = Literal["automatic", "available", "unsupported"]

_INCLUSIONS: dict[str, Inclusion] = {"automatic": "automatic", "available": "available", "unsupported": "unsupported"}
_METHODS: dict[str, Replication] = {"FULL_TABLE": "full_table", "INCREMENTAL": "incremental", "LOG_BASED": "log_based"}


# Singer metadata: the reserved keys, read leniently, and the helper that writes them.


@dataclass(frozen=True)
class Metadata:
    """What a catalog says of one stream or field. None means that it says nothing."""

    values: Mapping[str, Any]

    @property
    def selected(self) -> bool | None:
        return self._flag("selected")

    @property
    def selected_by_default(self) -> bool | None:
        return self._flag("selected-by-default")

    @property
    def wanted(self) -> bool | None:
        """The user's choice, else the tap's default."""
        return self.selected_by_default if self.selected is None else self.selected

    @property
    def inclusion(self) -> Inclusion | None:
        return _INCLUSIONS.get((self._text("inclusion") or "").lower())

    @property
    def replication_method(self) -> Replication | None:
        return self._method("replication-method")

    @property
    def forced_replication_method(self) -> Replication | None:
        return self._method("forced-replication-method")

    @property
    def replication_key(self) -> str | None:
        names = self._names("replication-key")
        return names[0] if names else None

    @property
    def valid_replication_keys(self) -> tuple[str, ...] | None:
        return self._names("valid-replication-keys")

    @property
    def table_key_properties(self) -> tuple[str, ...] | None:
        return self._names("table-key-properties")

    @property
    def view_key_properties(self) -> tuple[str, ...] | None:
        return self._names("view-key-properties")

    @property
    def is_view(self) -> bool | None:
        return self._flag("is-view")

    @property
    def row_count(self) -> int | None:
        count = self.values.get("row-count")
        return count if type(count) is int and count >= 0 else None  # Postgres says -1 for "not known"

    @property
    def schema_name(self) -> str | None:
        return self._text("schema-name")

    @property
    def database_name(self) -> str | None:
        return self._text("database-name")

    @property
    def sql_datatype(self) -> str | None:
        return self._text("sql-datatype")

    def _text(self, key: str) -> str | None:
        value = self.values.get(key)
        return value if isinstance(value, str) and value else None

    def _flag(self, key: str) -> bool | None:
        return {"true": True, "false": False}.get(str(self.values.get(key)).lower())

    def _names(self, key: str) -> tuple[str, ...] | None:
        value = self.values.get(key)
        if isinstance(value, list):
            return tuple(name for name in value if isinstance(name, str) and name)
        return (value,) if isinstance(value, str) and value else None

    def _method(self, key: str) -> Replication | None:
        value = self.values.get(key)
        if isinstance(value, dict):  # tap-salesforce gives the method together with a reason
            value = value.get("replication-method")
        return _METHODS.get(str(value).upper())


def field_path(breadcrumb: Breadcrumb) -> FieldPath | None:
    """The field that a breadcrumb leads to, or None where it ends elsewhere, such as at the items of a list."""
    names = []
    at_field = False
    steps = iter(breadcrumb)
    for step in steps:
        name = next(steps, None) if step == "properties" else None
        at_field = name is not None
        if name is not None:
            names.append(name)
    return tuple(names) if at_field else None


def standard_metadata(
    schema: Mapping[str, Any],
    *,
    keys: Sequence[str] = (),
    valid_replication_keys: Sequence[str] | None = None,
    forced_replication: Replication | None = None,
    selected_by_default: bool | None = None,
) -> list[dict[str, Any]]:
    """The `metadata` list of a catalog entry. Keys and replication keys are automatic, other fields available."""
    stream = {
        "inclusion": "available",
        "table-key-properties": list(keys),
        "valid-replication-keys": None if valid_replication_keys is None else list(valid_replication_keys),
        "forced-replication-method": forced_replication.upper() if forced_replication else None,
        "selected-by-default": selected_by_default,
    }
    automatic = {*keys, *(valid_replication_keys or ())}
    return [
        {"breadcrumb": [], "metadata": {key: value for key, value in stream.items() if value is not None}},
        *(
            {
                "breadcrumb": ["properties", name],
                "metadata": {"inclusion": "automatic" if name in automatic else "available"},
            }
            for name in schema.get("properties", ())
        ),
    ]


# A tap's catalog.


@dataclass(frozen=True)
class CatalogStream:
    id: str
    name: str
    entry: Mapping[str, Any]  # as the tap wrote it

    @property
    def schema(self) -> dict[str, Any]:
        return self.entry.get("schema") or {}

    @property
    def table_name(self) -> str | None:
        name = self.entry.get("table_name")
        return name if isinstance(name, str) else None

    @property
    def keys(self) -> tuple[str, ...]:
        own = self.metadata()
        if own.is_view:
            return own.view_key_properties or own.table_key_properties or ()
        return own.table_key_properties or own.view_key_properties or ()

    def metadata(self, breadcrumb: Breadcrumb = ()) -> Metadata:
        """Of the stream itself, or of a node such as `("properties", "lines", "items", "properties", "sku")`."""
        return self.nodes.get(breadcrumb) or Metadata({})

    @cached_property
    def nodes(self) -> dict[Breadcrumb, Metadata]:
        """Every node that the catalog says something of. The `metadata` list wins over the legacy places."""
        found: dict[Breadcrumb, dict[str, Any]] = {(): {}}

        def add(breadcrumb: Breadcrumb, values: Mapping[str, Any]) -> None:
            node = found.setdefault(breadcrumb, {})
            for key, value in values.items():
                if value is not None and value != "" and (value != [] or key not in node):
                    node[key] = value

        add((), {key: self.entry.get(legacy) for legacy, key in _LEGACY_STREAM_KEYS.items()})
        for breadcrumb, node in schema_nodes(self.schema):
            if legacy_values := {key: node[key] for key in _LEGACY_SCHEMA_KEYS if key in node}:
                add(breadcrumb, legacy_values)
        for item in self.entry.get("metadata") or ():
            add(breadcrumb_of(item), item.get("metadata") or {})
        return {breadcrumb: Metadata(values) for breadcrumb, values in found.items()}


@dataclass(frozen=True)
class Catalog:
    document: Mapping[str, Any]
    streams: dict[str, CatalogStream]

    @classmethod
    def parse(cls, text: str | bytes, origin: str) -> Self:
        """Raises `SourceError`. `origin` says in messages where the text came from."""
        try:
            document = parse_edited_json(decode(text) if isinstance(text, bytes) else text)
            return cls(document, _streams(document))
        except ValueError as error:
            raise SourceError(
                f"{origin}: {error}. A catalog is one JSON object with a list of `streams`. "
                "Correct it in a file, and name that file as the source's `catalog`."
            ) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """A user's own file. Raises `ConfigError`."""
        try:
            document = read_edited_json(path)
            return cls(document, _streams(document))
        except OSError as error:
            cause = f"cannot read the catalog ({error.strerror})"
        except ValueError as error:
            cause = str(error)
        raise ConfigError(f"{path}: {cause}. Correct this, or remove the source's `catalog` to use discovery.")

    def aliases(self) -> dict[str, tuple[str, ...]]:
        """The other names that taps use in messages and bookmarks, each with the ids that it may stand for."""
        aliases: dict[str, tuple[str, ...]] = {}
        for id, stream in self.streams.items():
            schema_name = stream.metadata().schema_name
            for name in (stream.name, *([f"{schema_name}-{stream.name}"] if schema_name else [])):
                aliases[name] = (*aliases.get(name, ()), id)
        return aliases

    @cached_property
    def parents(self) -> dict[str, str]:
        """Give the parent of each stream that the catalog declares a child."""
        named = {id: stream.metadata().values.get("parent-tap-stream-id") for id, stream in self.streams.items()}
        return {id: parent for id, parent in named.items() if isinstance(parent, str) and parent in self.streams}

    def are_related(self, one: str, other: str) -> bool:
        """Tell whether either stream descends from the other."""
        return one in self.ancestors(other) or other in self.ancestors(one)

    def ancestors(self, id: str) -> list[str]:
        found: list[str] = []
        while id in self.parents and (id := self.parents[id]) not in found:
            found.append(id)
        return found

    def to_json(self) -> str:
        return dump_json(self.document)

    @cached_property
    def content_hash(self) -> str:
        """The same for catalogs that differ only in order or in row counts."""
        streams = {id: _lasting_content(stream) for id, stream in self.streams.items()}
        return hashlib.sha256(dump_json(_in_order({**self.document, "streams": streams})).encode()).hexdigest()


def parse_edited_json(text: str) -> Any:
    """JSON as people edit it, with trailing commas. Raises `ValueError` with the line and the cause."""
    if not text.strip():
        raise ValueError("it is empty")
    try:
        try:
            return parse_json(text)
        except json.JSONDecodeError:
            return parse_json(_STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", text))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_edited_json(path: Path) -> Any:
    """Raises `OSError` or `ValueError`."""
    return parse_edited_json(decode(path.read_bytes()))


def breadcrumb_of(item: Mapping[str, Any]) -> Breadcrumb:
    return tuple(step if isinstance(step, str) else dump_json(step) for step in item.get("breadcrumb") or ())


def schema_nodes(schema: Any, breadcrumb: Breadcrumb = ()) -> Iterator[tuple[Breadcrumb, dict[str, Any]]]:
    """The schema and all that lies under its `properties` and `items`."""
    if not isinstance(schema, dict):
        return
    yield breadcrumb, schema
    if isinstance(properties := schema.get("properties"), dict):
        for name, child in properties.items():
            yield from schema_nodes(child, (*breadcrumb, "properties", name))
    yield from schema_nodes(schema.get("items"), (*breadcrumb, "items"))


def _streams(document: Any) -> dict[str, CatalogStream]:
    if not isinstance(document, dict) or not isinstance(document.get("streams"), list):
        raise ValueError("it has no list of `streams`")
    if is_deeper(document, _MOST_LEVELS):
        raise ValueError(f"it is nested too deeply, past {_MOST_LEVELS} levels")
    streams: dict[str, CatalogStream] = {}
    for position, entry in enumerate(document["streams"], 1):
        stream = _stream(entry, position)
        if stream.id in streams:
            raise ValueError(f"two streams have the tap_stream_id {excerpt(stream.id)}, and each needs its own")
        streams[stream.id] = stream
    return streams


def _stream(entry: Any, position: int) -> CatalogStream:
    if not isinstance(entry, dict):
        raise ValueError(f"stream {position} is not an object")
    id = entry.get("tap_stream_id") or entry.get("stream")
    name = entry.get("stream") or id
    if not id or not isinstance(id, str) or not isinstance(name, str) or not is_unicode(id + name):
        raise ValueError(f"stream {position} needs text as its `tap_stream_id` and `stream`")
    if not isinstance(entry.get("schema") or {}, dict):
        raise ValueError(f"the `schema` of stream {excerpt(id)} is not an object")
    items = entry.get("metadata") or []
    if not isinstance(items, list) or not all(map(_is_metadata_item, items)):
        shape = '{"breadcrumb": [...], "metadata": {...}}'
        raise ValueError(f"the `metadata` of stream {excerpt(id)} is not a list of {shape}")
    stream = CatalogStream(id, name, entry)
    own = stream.metadata()
    if own.replication_method is None and (method := own.values.get("replication-method")):
        raise ValueError(
            f"stream {excerpt(id)} has the replication method {excerpt(method)}, "
            "which is not FULL_TABLE, INCREMENTAL or LOG_BASED"
        )
    return stream


def _is_metadata_item(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and isinstance(item.get("breadcrumb") or [], list)
        and isinstance(item.get("metadata") or {}, dict)
    )


def _lasting_content(stream: CatalogStream) -> dict[str, Any]:
    metadata = {
        dump_json(breadcrumb): {key: value for key, value in node.values.items() if key != "row-count"}
        for breadcrumb, node in stream.nodes.items()
    }
    return {key: value for key, value in stream.entry.items() if key != "row_count"} | {"metadata": metadata}


def _in_order(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _in_order(value[name], name) for name in sorted(value)}
    if isinstance(value, list):
        items = [_in_order(item) for item in value]
        return sorted(items, key=dump_json) if key in ("type", "required") else items  # taps build these from sets
    return value
