"""A stream's part in a run, with the names and types that its table keeps whatever a later sample would infer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tapgate.core.settings import Kind, StreamSettings, Write
from tapgate.core.stored import Table
from tapgate.formats.spellings import FieldNames
from tapgate.schema import types as t
from tapgate.schema.field_names import FieldSet
from tapgate.schema.types import FieldPath, Type
from tapgate.sources.base import StoredFiles
from tapgate.sources.files.config import FileStream
from tapgate.sources.files.readers import cell_types
from tapgate.sources.files.snapshot import Mark

_SCHEMAS: dict[type, dict[str, Any]] = {
    t.Text: {"type": ["null", "string"]},
    t.Integer: {"type": ["null", "integer"]},
    t.Double: {"type": ["null", "number"]},
    t.Numeric: {"type": ["null", "number"]},
    t.Boolean: {"type": ["null", "boolean"]},
    t.Date: {"type": ["null", "string"], "format": "date"},
    t.Timestamp: {"type": ["null", "string"], "format": "date-time"},
    t.Time: {"type": ["null", "string"], "format": "time"},
}


@dataclass(frozen=True)
class StreamJob:
    """What one run asks of one stream."""

    stream: FileStream
    catalog_schema: dict[str, Any]
    deselected: Collection[FieldPath]
    full_table: bool
    keys: Collection[str]
    has_masks: bool = False
    in_process: bool = False  # so `has_masks` is known; a tap cannot tell what its target hides
    excluded: FieldSet = field(default_factory=FieldSet)  # by the settings of a run in this process
    hidden: FieldSet = field(default_factory=FieldSet)  # those and the masked ones
    stored: Mapping[str, Type] = field(default_factory=dict)  # the columns of its table
    rebuilds: bool = False  # its table takes new types
    chosen: Mapping[str, Type] = field(default_factory=dict)  # the types that settings give
    # Where the run starts without a bookmark: the files as they were last read, also before a state reset.
    earlier: Mapping[str, Mark] = field(default_factory=dict)
    replaces_rows: bool = False  # the run replaces a table that has some
    was_appended: bool = False  # its table may hold a key several times
    history: StoredFiles | None = None  # where a file's rows replace its earlier ones
    since: int = 0  # as in the `Mark` of a file that this run begins
    write: Write | None = None
    keeps_missing: bool = False

    @property
    def merges(self) -> bool:
        return bool(self.keys) and self.write != "append"

    @property
    def keeps_rows(self) -> bool:
        """Tell whether the settings say that a rewritten file only adds and updates rows."""
        return self.merges and self.write == "merge"

    @property
    def fixed_types(self) -> dict[str, Type]:
        return dict(self.chosen) if self.rebuilds else {**self.chosen, **self.stored}

    @property
    def hides_values(self) -> bool:
        return self.has_masks or any(not path[0].startswith("_sdc_") for path in self.deselected)


def stored_columns(tables: Iterable[Table], settings: StreamSettings) -> dict[str, t.Type]:
    """Give the tables' types by the names that the fields have in the files."""
    types = {name: field.type for table in tables for name, field in table.row.base_fields().items()}
    return _before_transforms(types, settings)


def chosen_columns(settings: StreamSettings) -> dict[str, t.Type]:
    """Give the types that the settings decide. A hash is text, and is taken of a cell as it was written."""
    hashed = {transform.field: t.Text() for transform in settings.transforms if transform.kind is Kind.HASH}
    return _before_transforms(settings.columns, settings) | hashed


def with_fixed_types(fields: dict[str, Any], fixed: Mapping[str, t.Type]) -> dict[str, Any]:
    """Replace each inferred schema under which a CSV cell would not be read as its column's fixed type."""
    respelt = FieldNames(fields).respell(fixed)
    wanted = {
        respelt.get(name, name): _SCHEMAS[type(type_)] for name, type_ in fixed.items() if type(type_) in _SCHEMAS
    }
    have, need = cell_types({"properties": fields}), cell_types({"properties": wanted})
    return fields | {name: schema for name, schema in wanted.items() if name in have and have[name] != need[name]}


def _before_transforms(types: Mapping[str, t.Type], settings: StreamSettings) -> dict[str, t.Type]:
    before = dict(types)
    for transform in reversed(settings.transforms):
        if transform.kind is Kind.RENAME and "." not in transform.field and transform.to in before:
            before[transform.field] = before.pop(transform.to)
    return before
