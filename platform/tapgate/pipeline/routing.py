"""The routing stage: a batch's records, grouped by their table and by the schema that they were read under."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapgate.contracts.check import deletes_in
from tapgate.core.bad_records import Violation
from tapgate.core.events import SCHEMA_ID, ChangeBatch, Record
from tapgate.core.load import DELETED_AT
from tapgate.formats.batches import codes_of, distinct_rows, records_of
from tapgate.pipeline.table import TableLoader
from tapgate.schema.arrow import as_mask
from tapgate.transforms.records import top_names
from tapgate.transforms.routes import Route

Target = TableLoader | Violation  # the second says why a record gets no table


class Group(NamedTuple):
    target: Target
    schema_id: int | None
    records: ChangeBatch


def partition(batch: ChangeBatch, route: Route, pick_table: Callable[[Record], Target]) -> list[Group]:
    """A user's router sees every record. Otherwise one record stands for all with the same routed values."""
    if route.calls_python:
        asked, places = records_of(batch), np.arange(batch.count)
    else:
        names = [name for field in route.fields for name in top_names(field) if name in batch.columns]
        codes = [codes_of(batch.columns[name]) for name in names]
        codes += [as_mask(batch.present[name]) for name in names if name in batch.present]
        if route.fields and DELETED_AT in batch.columns:
            names.append(DELETED_AT)
            codes.append(deletes_in(batch))
        if SCHEMA_ID in batch.meta:
            codes.append(codes_of(batch.meta[SCHEMA_ID]))
        firsts, places = distinct_rows(codes, batch.count)
        needed = replace(batch, columns={name: batch.columns[name] for name in names})
        asked = records_of(needed.take(firsts))

    numbers: dict[tuple[Target, int | None], int] = {}
    picked = [numbers.setdefault((pick_table(record), record.schema_id), len(numbers)) for record in asked]
    if len(numbers) == 1:
        return [Group(*key, batch) for key in numbers]
    group_of_row = np.array(picked)[places]
    rows = np.split(np.argsort(group_of_row, kind="stable"), np.cumsum(np.bincount(group_of_row))[:-1])
    return [Group(*key, batch.take(its_rows)) for key, its_rows in zip(numbers, rows, strict=True)]
