"""Transforms on a batch. The columns that they do not touch stay as they are, and are never parsed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.events import ChangeBatch, Record
from tapgate.core.settings import HEADER
from tapgate.formats.arrow_records import json_values
from tapgate.formats.batches import codes_of, field_names, records_of
from tapgate.formats.tokens import Fields, first_bytes, is_tokens, split_records
from tapgate.singer.messages import SOURCE_FILE
from tapgate.transforms.records import Transformer

_OPENING_BRACKETS = np.frombuffer(b"[{", np.uint8)


def transform_batch(batch: ChangeBatch, transformer: Transformer) -> ChangeBatch:
    needed = transformer.touched(tuple(batch.columns))
    wanted = {*needed.read, *(name for name in needed.if_nested if _may_nest(batch.columns[name]))}
    touched = [name for name in batch.columns if name in wanted]
    if touched or transformer.transforms:
        changed = split_records(_transformed(batch, touched, transformer))
    else:
        changed = Fields({}, {})
        _watch_names(batch, transformer)
    gone = {*touched, *needed.dropped} - changed.columns.keys()
    columns = {name: column for name, column in {**batch.columns, **changed.columns}.items() if name not in gone}
    present = {name: mask for name, mask in batch.present.items() if name in columns and name not in changed.columns}
    return replace(batch, columns=columns, present=present | changed.present)


def transform_record(record: Record, transformer: Transformer) -> Record:
    return replace(record, record=transformer(record.record, _metadata(record)))


def _transformed(batch: ChangeBatch, touched: list[str], transformer: Transformer) -> Iterator[dict[str, Any]]:
    name_sets, places = field_names(batch)
    files = _file_starts(batch)
    records = records_of(batch if transformer.reads_metadata else replace(batch, meta={}), touched)
    for row, (record, place) in enumerate(zip(records, places.tolist(), strict=True)):
        if transformer.watch and row in files:
            transformer.watch.enter_file(files[row])
        yield transformer(record.record, _metadata(record) if transformer.reads_metadata else {}, name_sets[place])


def _watch_names(batch: ChangeBatch, transformer: Transformer) -> None:
    """Show the watch only the records that differ from the one before, as it learns nothing from the others."""
    if not transformer.watch:
        return
    name_sets, places = field_names(batch)
    files = _file_starts(batch)
    for row in sorted({*_starts_of_runs(places), *files}):
        if row in files:
            transformer.watch.enter_file(files[row])
        transformer.watch.see_record(name_sets[places[row]], {})


def _file_starts(batch: ChangeBatch) -> dict[int, Any]:
    """Give each file's name by its first row."""
    if SOURCE_FILE not in batch.columns:
        return {}
    column = batch.columns[SOURCE_FILE]
    rows = _starts_of_runs(codes_of(column))
    return {row: file for row, file in zip(rows, json_values(column.take(rows)), strict=True) if file is not None}


def _starts_of_runs(codes: np.ndarray) -> list[int]:
    rows: list[int] = np.flatnonzero(np.diff(codes, prepend=-1)).tolist()
    return rows


def _may_nest(column: pa.Array) -> bool:
    if is_tokens(column):
        return bool(np.isin(first_bytes(pc.ascii_ltrim_whitespace(column.storage)), _OPENING_BRACKETS).any())
    return bool(pa.types.is_nested(column.type))


def _metadata(record: Record) -> dict[str, Any]:
    """Give what SET can take `from` a record."""
    found = {"stream": record.stream, "version": record.version, "time_extracted": record.time_extracted}
    if not record.message:
        return found
    headers = record.message.get("headers") or {}
    return record.message | {HEADER + name: value for name, value in headers.items()} | found
