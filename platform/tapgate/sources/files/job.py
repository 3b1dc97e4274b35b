"""A stream's part in a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tapgate.schema.field_names import FieldSet
from tapgate.schema.types import FieldPath, Type
from tapgate.sources.files.config import FileStream


@dataclass(frozen=True)
class Job:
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
    # Where the run replaces a table that has rows: the state with which those were read.
    replaced_state: dict[str, Any] | None = None

    @property
    def fixed_types(self) -> dict[str, Type]:
        return dict(self.chosen) if self.rebuilds else {**self.chosen, **self.stored}

    @property
    def hides_values(self) -> bool:
        return self.has_masks or any(not path[0].startswith("_sdc_") for path in self.deselected)
