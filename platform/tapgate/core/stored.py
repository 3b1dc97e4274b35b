"""What a destination remembers of a source. The structs are stored as JSON, so their field names never change."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tapgate.schema.scalars import reader_for
from tapgate.schema.types import Field, FieldPath, Struct

FORMAT_VERSION = 1


class Activation(msgspec.Struct, frozen=True):
    version: int
    since: int  # where the first run that sent it began; rows without a version are current from there on


class Unnesting(msgspec.Struct, frozen=True, omit_defaults=True):
    """The names given under `nesting: flatten` or `tables`, each by a path of column names such as `items[].sku`."""

    mode: Literal["flatten", "tables"]
    columns: dict[str, str] = {}
    tables: dict[str, str] = {}
    links: dict[str, str] = {}  # for a list, the parent's column with the sequence number of its child rows
    parent_keys: dict[str, str] = {}  # a key's column in the child tables


class SyncedRange(msgspec.Struct, frozen=True):
    """A range that was made equal to its source, which supersedes the bad records in it from before."""

    column: str
    low: str | None
    high: str | None
    since: int

    def ends(self, row: Struct) -> tuple[Field, Any, Any]:
        """Its column, and its two ends as the column stores them."""
        column = next(field for field in row.fields if field.name == self.column)
        read = reader_for(column.type, cast=True)
        return column, self.low and read(self.low), self.high and read(self.high)


class Member(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of `Table` that a routed table has once for each of its streams."""

    rules: tuple[str, ...] = ()
    alternatives: tuple[str, ...] = ()
    contract: dict[str, str] = {}
    active_version: int | None = None
    pending: Activation | None = None
    removed_until: int = 0
    ranges: tuple[SyncedRange, ...] = ()
    fixed: bool = False


class Table(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    stream: str
    row: Struct = Struct()
    keys: tuple[str, ...] | None = None  # source names; None until a SCHEMA or a setting gives them
    keys_required: bool = True  # false where rows came before the keys were known
    required: tuple[FieldPath, ...] = ()  # in every schema so far, where the destination has `required_fields`
    rules: tuple[str, ...] = ()  # JSON Schemas, all of which hold under frozen `rules`
    alternatives: tuple[str, ...] = ()  # the JSON Schemas of a stream whose records each name their own
    contract: dict[str, str] = {}
    settled: bool = False  # a run that loaded it has succeeded, so frozen `columns` hold
    loaded: bool = False  # it has had rows
    active_version: int | None = None
    pending: Activation | None = None  # until a run that sends its version ends well
    unnesting: Unnesting | None = None  # `row` stays nested whatever this says
    removed_until: int = 0  # a record with a lower sequence number may be of a key that was removed since
    ranges: tuple[SyncedRange, ...] = ()  # since its last swap
    fixed: bool = False  # its stream came by a route to this table alone, so a route by record leaves it be
    members: dict[str, Member] = {}  # of a routed table, by stream; see `routed.py`

    @property
    def key_columns(self) -> list[str]:
        """Empty until every key has its column."""
        fields = self.row.base_fields()
        keys = self.keys or ()
        return [fields[key].name for key in keys] if all(key in fields for key in keys) else []


class HidingRule(msgspec.Struct, frozen=True, omit_defaults=True):
    how: str  # a fingerprint of the field's masks
    clear_before: int = 0  # rows with a lower sequence number may still hold what it hides


class HiddenFields(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is remembered of a stream that has masks or exclusions."""

    hidden: tuple[FieldPath, ...] = ()  # the hidden fields that it has had, as they arrive
    known: tuple[FieldPath, ...] = ()  # its other fields
    follows: dict[str, str] = {}  # in a database, the column before each hidden one; empty for the first
    replaced: tuple[FieldPath, ...] = ()  # hidden until the settings named a new field in their place
    rules: dict[str, HidingRule] = {}  # by masked field or `exclude` pattern


class SourceFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    settled: bool = False  # a run has succeeded, so frozen `tables` hold
    expected: tuple[str, ...] = ()  # selected then but not part of that run; their tables are not new
    log_based: tuple[str, ...] = ()
    unfinished: bool = False  # the last run committed at a checkpoint and did not reach its end
    hidden: dict[str, HiddenFields] = {}  # by stream
    # Only in datasets from before `hidden`: by stream and field, the first sequence number that was masked.
    masks: dict[str, dict[str, int]] = {}
    key_hashes: dict[str, str] = {}  # by stream, a fingerprint of how its keys are hashed
    routed_to: dict[str, str] = {}  # by routed stream, its table, or "" where each record has its own


@dataclass(frozen=True)
class StoredSource:
    revision: int = 0  # counts commits; 0 before the first
    state: str | None = None  # JSON
    next_sequence: int = 1
    facts: SourceFacts = field(default_factory=SourceFacts)
    tables: Mapping[str, Table] = field(default_factory=dict)  # by stream
    owners: Mapping[str, str | None] = field(default_factory=dict)  # the dataset's tables; None: not made by Tapgate
    dropped: frozenset[str] = frozenset()  # streams whose table someone has removed
