"""Records that are too long or too deep to be worked on. They are kept aside as the Singer lines that they would be."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import KEPT_MESSAGE
from tapgate.core.events import ARRIVAL, MESSAGE, TIME_EXTRACTED, VERSION, ChangeBatch, Unreadable
from tapgate.core.settings import MAX_DEPTH
from tapgate.formats.arrow_records import json_values
from tapgate.formats.tokens import is_tokens
from tapgate.schema.arrow import Mask, as_mask
from tapgate.schema.values import dump_json, is_deeper, parse_json
from tapgate.singer.messages import KEPT_OF_A_LONG_LINE, too_deep, too_long

_IN_ENVELOPE = {VERSION: "version", TIME_EXTRACTED: "time_extracted", MESSAGE: KEPT_MESSAGE}


def split_oversized(batch: ChangeBatch, most_bytes: int) -> tuple[ChangeBatch, list[Unreadable]]:
    suspects = np.zeros(batch.count, bool)
    suspects[list(_large_rows(batch, 0, most_bytes // 2))] = True
    for column in filter(is_tokens, batch.columns.values()):
        suspects |= _may_be_too_deep(column.storage)
    refused = {}
    for row in np.flatnonzero(suspects).tolist():
        if found := _refusal(batch.slice(row, row + 1), most_bytes):
            refused[row] = replace(found, stream=batch.stream, arrival=batch.meta[ARRIVAL][row].as_py())
    if refused:
        batch = batch.take(np.delete(np.arange(batch.count), list(refused)))
    return batch, list(refused.values())


def _large_rows(batch: ChangeBatch, first: int, most_bytes: int) -> Iterator[int]:
    if batch.nbytes <= most_bytes:
        return
    if batch.count == 1:
        yield first
        return
    half = batch.count // 2
    yield from _large_rows(batch.slice(0, half), first, most_bytes)
    yield from _large_rows(batch.slice(half, batch.count), first + half, most_bytes)


def _may_be_too_deep(tokens: pa.Array) -> Mask:
    is_long = as_mask(pc.greater(pc.binary_length(tokens), 2 * MAX_DEPTH))
    if is_long.any():
        long = tokens.filter(is_long)
        brackets = pc.add(pc.count_substring(long, "{"), pc.count_substring(long, "["))
        is_long = is_long.copy()
        is_long[is_long] = as_mask(pc.greater_equal(brackets, MAX_DEPTH))
    return is_long


def _refusal(record: ChangeBatch, most_bytes: int) -> Unreadable | None:
    present = (name for name in record.columns if name not in record.present or record.present[name][0].as_py())
    fields = {name: _token(record.columns[name]) for name in present}
    envelope = {"type": '"RECORD"', "stream": dump_json(record.stream), "record": _object(fields)}
    for name, key in _IN_ENVELOPE.items():
        if name in record.meta and not record.meta[name].null_count:
            envelope[key] = _token(record.meta[name])
    line = _object(envelope).encode()
    if len(line) > most_bytes:
        return too_long(line[:KEPT_OF_A_LONG_LINE], len(line), most_bytes, record.stream)
    try:
        return too_deep(line) if is_deeper(parse_json(envelope["record"]), MAX_DEPTH) else None
    except RecursionError:
        return too_deep(line)


def _token(cell: pa.Array) -> str:
    """Spell a value without parsing it, which a deep one may not survive."""
    return (cell.storage[0].as_py() or "null") if is_tokens(cell) else dump_json(json_values(cell)[0])


def _object(tokens: dict[str, str]) -> str:
    return "{" + ",".join(f"{dump_json(name)}:{token}" for name, token in tokens.items()) + "}"
