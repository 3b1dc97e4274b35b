"""The fast path: a stream's RECORD lines straight to Arrow, for the records that it can prove clean."""

from concurrent.futures import Executor, Future
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.contracts.expectations import Expectations, UndecidableError
from tapgate.contracts.fast_columns import Finisher, Judge, Leaf, Packed, TemporalColumn
from tapgate.contracts.fast_nesting import ColumnChooser, can_match
from tapgate.contracts.fitting import fitter_for
from tapgate.contracts.gate import Gate
from tapgate.core.load import EXTRACTED_AT, PRESENT, SEQUENCE, VERSION
from tapgate.schema import types as t

FINISH_RECORDS = 8192
_Version = Annotated[int, msgspec.Meta(ge=t.INT64_MIN, le=t.INT64_MAX)]


class Proved(NamedTuple):
    rows: pa.Table  # in order of arrival
    doubtful: list[int]  # sequence numbers of the records that must take the plain path after all


def basis_of(gate: Gate) -> tuple[Any, ...]:
    """All that a lane is built from: it is out of date once this changes."""
    shape = gate.shape
    return shape.table.row, shape.table.keys, shape.declared, shape.rules, shape.provisional, gate.null_fields


def lane_for(stream: str, gate: Gate, threads: Executor) -> "FastLane | None":
    if gate.validators or not gate.table_allowed or not can_match(stream):
        return None
    if gate.shape.table.unnesting and gate.row_limit(gate.shape.table.row):
        return None
    try:
        return FastLane(stream, gate, threads)
    except UndecidableError:
        return None


class FastLane:
    def __init__(self, stream: str, gate: Gate, threads: Executor) -> None:
        self._threads = threads
        self._partial = gate.merges and gate.shape.plan.keeps_missing
        self._row_limit = gate.row_limit(gate.shape.table.row)
        self._record = ColumnChooser(gate).record(complete=self._partial)
        self._mask = "".join("01"[field.name in self._record.names] for field in gate.shape.table.row.fields)
        judge = Judge(fitter_for(t.Timestamp(), False, False), Expectations((), ()), True, False, 0)
        self._extracted = TemporalColumn(t.Timestamp(), judge)
        self._leaves = [*[Leaf(pa.int64())] * 3, *self._extracted.leaves, *self._record.leaves]
        self._pack_type = pa.struct((str(place), pa.list_(leaf.type)) for place, leaf in enumerate(self._leaves))
        self.message_type = msgspec.defstruct(
            "Record",
            [
                ("type", Literal["RECORD"]),
                ("record", self._record.annotation),
                ("version", _Version | None, None),
                ("time_extracted", str | None, None),
            ],
            tag_field="stream",
            tag=stream,
            gc=False,
        )
        self.messages: list[Any] = []  # parsed as `message_type`, with their numbers in `sequence`
        self.sequence: list[int] = []
        self._packed: list[pa.Array] = []
        self._packed_count = 0
        self._finishing: list[Future[Proved]] = []
        self._finishing_count = 0

    @property
    def count(self) -> int:
        return self._finishing_count + self._packed_count + len(self.messages)

    @property
    def doubts(self) -> int:
        """The records that are known by now to need the plain path."""
        return sum(len(future.result().doubtful) for future in self._finishing if future.done())

    def pack(self) -> None:
        """In one call, as each costs Arrow as much as a hundred values."""
        messages = self.messages
        versions, times = [each.version for each in messages], [each.time_extracted for each in messages]
        is_alike = versions.count(versions[0]) == times.count(times[0]) == len(messages)  # as with most taps
        packed: Packed = [self.sequence]
        packed += ([len(messages)], versions[:1], times[:1]) if is_alike else ([1] * len(messages), versions, times)
        self._record.pack([each.record for each in messages], packed)
        try:
            self._packed.append(pa.array([tuple(packed)], self._pack_type, from_pandas=False))
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            mended = (
                leaf.mend(values) if leaf.mend else values for leaf, values in zip(self._leaves, packed, strict=True)
            )
            self._packed.append(pa.array([tuple(mended)], self._pack_type, from_pandas=False))
        self._packed_count += len(self.messages)
        self.messages.clear()
        self.sequence.clear()
        if self._packed_count >= FINISH_RECORDS:
            self._start_finishing()

    def flush(self) -> None:
        """Sends what is left to be finished."""
        if self.messages:
            self.pack()
        if self._packed:
            self._start_finishing()

    def take(self) -> Proved:
        """Empties the lane, which must be flushed and not empty."""
        parts = [future.result() for future in self._finishing]
        self._finishing, self._finishing_count = [], 0
        return Proved(pa.concat_tables(each.rows for each in parts), [n for each in parts for n in each.doubtful])

    def _start_finishing(self) -> None:
        self._finishing.append(self._threads.submit(self._finish, self._packed, self._record.finisher()))
        self._finishing_count += self._packed_count
        self._packed, self._packed_count = [], 0

    def _finish(self, packed: list[pa.Array], finish_records: Finisher) -> Proved:
        sequence, repeats, versions, times, *leaves = (each.values for each in pa.concat_arrays(packed).flatten())
        records, doubtful = finish_records(iter(leaves))
        times, doubtful_times = self._extracted.finish(times)
        if len(repeats) < len(sequence):
            ends = pc.cumulative_sum(repeats)
            places = pc.run_end_decode(pa.RunEndEncodedArray.from_arrays(ends, pa.arange(0, len(ends))))
            versions, times = versions.take(places), times.take(places)
            if doubtful_times:
                doubtful_times = set(pc.indices_nonzero(pc.is_in(places, pa.array(doubtful_times))).to_pylist())
        names = [*self._record.names, EXTRACTED_AT, VERSION, SEQUENCE]
        rows = pa.RecordBatch.from_arrays([*records.flatten(), times, versions, sequence], names)
        if self._row_limit:
            doubtful = doubtful | self._row_limit.doubtful(rows)
        if self._partial:
            rows = rows.append_column(PRESENT, pa.repeat(self._mask, len(rows)))
        if not (doubtful := doubtful | doubtful_times):
            return Proved(pa.Table.from_batches([rows]), [])
        numbers = sequence.take(sorted(doubtful))
        return Proved(pa.Table.from_batches([rows.filter(pc.invert(pc.is_in(sequence, numbers)))]), numbers.to_pylist())
