"""From JSON records to a `ChangeBatch`, and back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tapgate.core.events import MESSAGE, SCHEMA_ID, TIME_EXTRACTED, VERSION, ChangeBatch, Record
from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import is_tokens, tokens_of
from tapgate.schema.arrow import as_mask

BATCH_BYTES = 32 * 2**20  # of JSON text: each batch costs a few milliseconds, whatever its size
MOST_NAMES = 2000  # of one batch's columns, where records use names as data
_ROWS_AT_ONCE = 256


def values_of(batch: ChangeBatch, names: Iterable[str] | None = None) -> Iterator[dict[str, Any]]:
    """Yield each record's fields, or only those named, as JSON values."""
    names = list(batch.columns if names is None else names)
    for start in range(0, batch.count, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, batch.count)
        records: list[dict[str, Any]] = [{} for _ in range(start, stop)]
        for name in names:
            values = json_values(batch.columns[name][start:stop])
            present = batch.present[name][start:stop].to_pylist() if name in batch.present else [True] * len(values)
            for record, value, is_present in zip(records, values, present, strict=True):
                if is_present:
                    record[name] = value
        yield from records


def records_of(batch: ChangeBatch, names: Iterable[str] | None = None) -> Iterator[Record]:
    """Yield each record with its metadata."""
    wanted = (VERSION, TIME_EXTRACTED, SCHEMA_ID, MESSAGE)
    meta = ChangeBatch(batch.stream, batch.count, {name: batch.meta[name] for name in wanted if name in batch.meta})
    for values, about in zip(values_of(batch, names), values_of(meta), strict=True):
        yield Record(batch.stream, values, *map(about.get, wanted))


def field_names(batch: ChangeBatch) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Give the different sets of fields that the records have, and for each record the place of its own."""
    firsts, places = distinct_rows([as_mask(present) for present in batch.present.values()], batch.count)
    has = {name: present.take(firsts).to_pylist() for name, present in batch.present.items()}
    sets = [tuple(name for name in batch.columns if name not in has or has[name][row]) for row in range(len(firsts))]
    return sets, places


def codes_of(column: pa.Array) -> np.ndarray:
    """Number a column's different values, null included."""
    if not (is_tokens(column) or pa.types.is_string(column.type) or pa.types.is_integer(column.type)):
        column = tokens_of(json_values(column))
    values = column.storage if is_tokens(column) else column
    codes: np.ndarray = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
    return codes


def distinct_rows(codes: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Group rows by columns of small whole numbers. Give each group's first row, in order, and each row's group."""
    groups = np.zeros(count, np.int64)
    for column in codes:
        combined = groups * (int(column.max(initial=0)) + 1) + column
        groups = pa.array(combined).dictionary_encode().indices.to_numpy().astype(np.int64)
    # Groups are numbered as they first appear, so each first row is where the highest number so far goes up.
    return np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1)), groups
