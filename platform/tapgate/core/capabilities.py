"""What a destination can and cannot do, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    merges: bool = True  # else a keyed stream is appended as a change log
    holds_rows: bool = True  # else they are handed on, and cannot be read back
    nul: bool = True  # text may hold U+0000
    null_items: bool = True  # a list may hold null
    null_lists: bool = True  # a null list is not stored as an empty one
    json_as_spelt: bool = True  # else JSON is parsed, and a number that would be rounded there becomes a string
    required_fields: bool = False  # not only keys are NOT NULL, but `Table.required` too
    partitions: bool = False  # it obeys `partition_by` and `cluster_by`
    message_bytes: int | None = None  # the most that `limits.message_bytes` may be
    columns: int | None = None  # the most that `limits.columns` may be
    row_bytes: int | None = None  # of a row once its long values are moved out, as Postgres stores it
    checkpoint_seconds: float = 0  # the least time between two commits of a run
