"""Records that come as columns, through the transforms and the bulk lane."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.bulk_lane import Column, prove
from tapgate.core.bulk import Bulk
from tapgate.core.load import EXTRACTED_AT, SEQUENCE, VERSION
from tapgate.formats.arrow_records import json_rows
from tapgate.pipeline.stream import StreamLoader
from tapgate.schema.arrow import TIMESTAMP
from tapgate.schema.scalars import spelt_time
from tapgate.schema.values import dump_json
from tapgate.singer.messages import SOURCE_FILE, Record


def sort_bulk(loader: StreamLoader, bulk: Bulk, first: int) -> tuple[pa.Table, list[tuple[int, Record]]]:
    """The rows that are proved clean, and the other records with their sequence numbers."""
    batch, count = bulk.batch, len(bulk.batch)
    time = spelt_time(bulk.extracted_at)
    changed: list[dict[str, Any]] = [{}] * count
    if transformer := loader.transformer:
        fields = tuple(batch.schema.names)
        if transformer.watch and SOURCE_FILE in fields:
            transformer.watch.enter_file(batch[SOURCE_FILE][0].as_py())
        needed = transformer.touched(fields)
        touched = [*needed.read, *(name for name in needed.if_nested if _may_nest(batch[name].type))]
        metadata = {"stream": bulk.stream, "version": bulk.version, "time_extracted": time}
        if touched or transformer.transforms:
            changed = [transformer(record, metadata, fields) for record in json_rows(batch.select(touched))]
        else:
            transformer({}, metadata, fields)  # for its watch
        batch = batch.drop_columns([*touched, *needed.dropped])
    names = dict.fromkeys(name for record in changed for name in record) if transformer else {}
    given: dict[str, Column] = dict(zip(batch.schema.names, batch.columns, strict=True))
    given |= {name: [record.get(name) for record in changed] for name in names}

    columns, doubtful = prove(loader.gate, given, count)
    if names:  # a missing field is not a null
        doubtful.update(row for row, record in enumerate(changed) if len(record) < len(names))
    ours = {VERSION: pa.scalar(bulk.version, pa.int64()), EXTRACTED_AT: pa.scalar(bulk.extracted_at, TIMESTAMP)}
    columns |= {name: pa.repeat(value, count) for name, value in ours.items()}
    rows = pa.table(columns | {SEQUENCE: pa.arange(first, first + count)})
    if not doubtful:
        return rows, []
    left = sorted(doubtful)
    records = zip(left, json_rows(batch.take(left)) if batch.num_columns else [{}] * len(left), strict=True)
    order = bulk.batch.schema.names
    plain = [
        (first + row, Record(bulk.stream, _ordered(rest | changed[row], order), bulk.version, time))
        for row, rest in records
    ]
    return rows.filter(pc.invert(pc.is_in(pa.arange(0, count), pa.array(left)))), plain


def as_lines(bulk: Bulk) -> list[bytes]:
    envelope = {"type": "RECORD", "stream": bulk.stream, "version": bulk.version}
    envelope["time_extracted"] = spelt_time(bulk.extracted_at)
    return [dump_json(envelope | {"record": record}).encode() + b"\n" for record in json_rows(bulk.batch)]


def _may_nest(type_: pa.DataType) -> bool:
    return pa.types.is_nested(type_) or isinstance(type_, pa.JsonType)


def _ordered(record: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: record[name] for name in names if name in record} | record
