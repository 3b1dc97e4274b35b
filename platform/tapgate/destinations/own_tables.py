"""The rows of Tapgate's own tables that are the same in every destination: bad records and loads."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice, takewhile

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.bad_records import BAD_RECORDS_SCHEMA
from tapgate.core.load import NO_ROWS, SEQUENCE, VERSION, Load, Rows, TableLoad, Tally
from tapgate.core.table_ops import Merge, UpdateKept
from tapgate.schema import types as t
from tapgate.schema.arrow import TIMESTAMP, conform

KEPT_COLUMNS = ("id", "stream", "table_name", "key", VERSION, SEQUENCE)
_KEPT_SCHEMA = pa.schema(BAD_RECORDS_SCHEMA.field(name) for name in KEPT_COLUMNS)
# What a hard delete leaves in the bad records of its key, whose `record` becomes that key. A message may quote values.
ERASED = {"message": "its values were removed by a hard delete of its key", "violations": "[]", "trace": None}
# Such a bad record is erased too once a swap or a scope has removed its row.
OUTDATED = ("superseded", "replayed", "dismissed")


TRIMMED_AT_ONCE = 2_000
_LOADS_BETWEEN_TRIMS = 100

FIELDS = t.named_fields(
    load_id=t.Text(), run_id=t.Text(), source=t.Text(), revision=t.Integer(), loaded_at=t.Timestamp(), streams=t.Text()
)


# A load's bad records as they are stored, and the kept ones that its writes may supersede.


def bad_rows(load: Load) -> Rows:
    """Give the load's revised and new bad records, with every column."""

    def batches() -> Iterator[pa.RecordBatch]:
        yield from (load.revised or NO_ROWS).batches()
        for batch in (load.bad_records or NO_ROWS).batches():
            ids = pc.binary_join_element_wise(load.id, batch[SEQUENCE].cast(pa.string()), "-")
            batch = batch.append_column("id", ids)
            same = {"load_id": load.id, "source": load.source, "status": "kept"}
            for name, value in (same | {"rejected_at": pa.scalar(load.time, TIMESTAMP)}).items():
                batch = batch.append_column(name, pa.repeat(value, len(batch)))
            yield conform(batch, BAD_RECORDS_SCHEMA)

    return Rows(BAD_RECORDS_SCHEMA, sum(rows.count for rows in (load.revised, load.bad_records) if rows), batches)


def discarded_rows(load: Load) -> Rows:
    """Give those of the load's bad records that have no row. A trimmed one has."""
    added = bad_rows(load)
    batches = added.batches
    return Rows(
        added.schema, added.count, lambda: (rows.filter(pc.field("action") == "discarded") for rows in batches())
    )


def kept_after(stored: Iterable[pa.RecordBatch], added: Rows) -> pa.Table:
    """Give `KEPT_COLUMNS` of the records that are kept once `added` joins the stored kept ones."""
    old = pa.Table.from_batches([conform(batch, _KEPT_SCHEMA) for batch in stored], _KEPT_SCHEMA)
    if not added.count:
        return old
    new = pa.Table.from_batches(batch.select([*KEPT_COLUMNS, "status"]) for batch in added.batches())
    old = old.filter(pc.invert(pc.is_in(old["id"], new["id"])))
    return pa.concat_tables([old, new.filter(pc.equal(new["status"], "kept")).select(KEPT_COLUMNS)])


def streams_superseded(load: Load) -> list[str]:
    """List the streams whose part of the load may change kept records."""
    streams = []
    for part in load.tables:
        if part.is_routed or any(isinstance(op, Merge | UpdateKept) for op in part.ops):
            streams += [rows.stream for rows in part.streams]
    return list(dict.fromkeys(streams))


def kept_of(part: TableLoad, kept: pa.Table) -> pa.Table:
    """Pick the kept records that were meant for that table."""
    is_its = pc.is_in(kept["stream"], pa.array([rows.stream for rows in part.streams]))
    return kept.filter(pc.and_(is_its, pc.equal(kept["table_name"], part.table.name)) if part.is_routed else is_its)


def not_sent_again(records: pa.Table, load: Load) -> pa.Table:
    """Leave out the records of each key that has a bad one in this run. Though it has no row, the source has it."""
    sent = records.filter(pc.field(SEQUENCE) >= load.run_sequence).select(["stream", "key"])
    return records.join(sent, ["stream", "key"], join_type="left anti")


# The table of loads, which is the same in every destination.


def row(load: Load, tallies: dict[str, Tally]) -> tuple[str, str, str, int, datetime, str]:
    return load.id, load.run_id, load.source, load.revision + 1, load.time, msgspec.json.encode(tallies).decode()


def tallies_in(streams: str) -> dict[str, Tally]:
    return msgspec.json.decode(streams, type=dict[str, Tally])


def trimming_to(load: Load, kept_loads: int | None) -> int | None:
    """Give the revision up to which live loads are deleted after this one, or None if it is not their turn."""
    revision = load.revision + 1
    if load.is_live and kept_loads and revision > kept_loads and not revision % min(kept_loads, _LOADS_BETWEEN_TRIMS):
        return revision - kept_loads
    return None


def needless(newest_first: Iterable[tuple[int, str, str]]) -> list[int]:
    """Pick, from old loads' `revision`, `run_id` and `streams`, the revisions that `last_run` will never read."""
    last_runs: dict[str, str] = {}
    revisions = []
    for revision, run_id, streams in islice(newest_first, TRIMMED_AT_ONCE):
        names = msgspec.json.decode(streams, type=dict[str, msgspec.Raw])
        if run_id not in {last_runs.setdefault(stream, run_id) for stream in names}:
            revisions.append(revision)
    return revisions


def last_run(newest_first: Iterable[tuple[str, str]], stream: str) -> list[Tally]:
    """Collect the stream's tallies from each load's `run_id` and `streams`, reading no further than its last run."""
    loads = ((run, tallies_in(streams).get(stream)) for run, streams in newest_first)
    run_id, last = next(((run, tally) for run, tally in loads if tally), ("", None))
    earlier = (tally for _, tally in takewhile(lambda load: load[0] == run_id, loads))
    return [tally for tally in (last, *earlier) if tally][::-1]
