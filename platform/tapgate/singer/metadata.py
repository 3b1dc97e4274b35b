"""Singer metadata: the reserved keys, read leniently, and the helper that writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tapgate.core.settings import Replication
from tapgate.schema.types import FieldPath

Breadcrumb = tuple[str, ...]
Inclusion = Literal["automatic", "available", "unsupported"]

_INCLUSIONS: dict[str, Inclusion] = {"automatic": "automatic", "available": "available", "unsupported": "unsupported"}
_METHODS: dict[str, Replication] = {"FULL_TABLE": "full_table", "INCREMENTAL": "incremental", "LOG_BASED": "log_based"}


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
