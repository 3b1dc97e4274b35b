"""A load's rows for one table, brought down to one change for each key, as if each row were applied in turn.

The keys alone tell each row's fate, and most rows are dropped or pass as they are. Values are combined only for a key
that has several rows and ends in a partial one, a partition of such keys at a time.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.load import DELETED_AT, PRESENT, SEQUENCE, STAGED_COLUMNS, VERSION, Rows, TableLoad
from tapgate.core.spool import Spool
from tapgate.core.stored import STREAM
from tapgate.core.table_ops import KeptKeys
from tapgate.destinations.key_histories import DROPPED, PASSED, KeyHistories, Numbers, Partitions
from tapgate.destinations.scratch import duckdb_type, literal, query, quote
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask, arrow_schema, as_mask, conform, has_value

# Null for a whole row, `REMOVE` for a hard delete, and for a patch its `PRESENT` mask at full length.
CHANGE = "_tapgate_change"
CHANGE_FIELD = t.Field(CHANGE, t.Text(), CHANGE)
REMOVE = "-"
RECORD_ID = "_tapgate_id"  # of a bad record, beside its key

_FATE = "_tapgate_fate"
_FOLD_BYTES = 16 * 2**20
_SPOOL_BYTES = 32 * 2**20


class TableChanges:
    """The changes of one table. Without a `Merge`, every row is one.

    `stored` are rows from before the table had keys or was merged, which merge like the load's own.
    """

    def __init__(self, load: TableLoad, run_sequence: int, stored: Iterable[pa.RecordBatch] = ()) -> None:
        self.fields = (*load.layout.staged_columns, *STAGED_COLUMNS)
        self.keys = load.key_fields
        self.count = load.rows.count
        self.removals = self.patches = 0
        self.written = Counter({stream.stream: stream.count for stream in load.streams})  # this run's, by stream
        # Whether some changes may have the numbers of earlier runs, and so count for none of this one's records.
        self.has_earlier_rows = load.rekeys or any(stream.uncounted is not None for stream in load.streams)
        self._load = load
        self._merge = load.merge
        self._run_sequence = run_sequence
        self._set_by = load.layout.set_by
        self._width = len(load.table.row.fields)
        self._patched = np.zeros(self._width, bool)  # the fields that some patch sets
        self._spared = np.zeros(self._width, bool)  # the fields that some patch leaves alone
        self._fates: Numbers | None = None  # None where every row passes
        self._stored, self._folded = Spool(_SPOOL_BYTES), Spool(_SPOOL_BYTES)
        if self._merge:
            self._reduce(stored)

    @property
    def is_plain(self) -> bool:
        """Whether every change is a whole row."""
        return not (self.removals or self.patches)

    def rows(self, fields: Sequence[t.Field] | None = None) -> Rows:
        """Give the changes with those columns. By default these are `fields`, and `CHANGE` unless it is all null."""
        default = self.fields if self.is_plain else (*self.fields, CHANGE_FIELD)
        return self._selected(fields or default, self.count)

    def inserts(self, with_patches: bool = True) -> Rows:
        """Give the rows for keys that the table lacks. A patch is such a row, with null for what it does not set."""
        if with_patches:
            return self._selected(self.fields, self.count - self.removals, lambda marks: ~_is_removal(marks))
        return self._selected(self.fields, self.count - self.removals - self.patches, lambda marks: ~has_value(marks))

    def patch_rows(self) -> Rows:
        return self._selected((*self.fields, CHANGE_FIELD), self.patches, _is_patch)

    def unreduced(self, stored: bool = False) -> Iterator[pa.RecordBatch]:
        """Yield every row of the load, or else every stored one, with its `CHANGE`."""
        batches = self._stored if stored else self._load.rows.batches()
        return (batch.append_column(CHANGE, self._marks(batch)) for batch in batches if len(batch))

    def unset(self, change: str) -> list[str]:
        """List the columns that a value of `CHANGE` leaves as they are."""
        return [name for name, position in self._set_by.items() if change[position : position + 1] == "0"]

    def is_patched(self, column: str) -> bool:
        """Tell whether some patch sets the column."""
        return column not in self._set_by or bool(self._patched[self._set_by[column]])

    def is_spared(self, column: str) -> bool:
        """Tell whether some patch leaves the column alone."""
        return column in self._set_by and bool(self._spared[self._set_by[column]])

    def superseded(self, kept: pa.Table) -> pa.ChunkedArray:
        """Give the ids of those kept records whose key has a later change."""
        if not (self._merge and self.count and len(kept)):
            return kept["id"][:0]
        latest = self.rows([field for field in self.fields if field in self.keys or field.name == SEQUENCE])
        return self._followed_by(latest, kept)

    @property
    def has_deletes(self) -> bool:
        """Whether any row is one, though its key may come again."""
        return any(batch[DELETED_AT].null_count < len(batch) for batch in self._arrived())

    @property
    def has_hard_deletes(self) -> bool:
        return bool(self._merge and self._merge.hard_deletes) and self.has_deletes

    def hard_deleted(self, records: pa.Table) -> pa.ChunkedArray:
        """Give the ids of those bad records whose key has a later delete."""
        if not len(records):
            return records["id"]
        names = [*(key.name for key in self.keys), SEQUENCE]
        deletes = (batch.select(names).filter(batch[DELETED_AT].is_valid()) for batch in self._arrived())
        return self._followed_by(Rows.spooled(deletes, self._load.rows.select(names).schema), records)

    def _followed_by(self, later: Rows, records: pa.Table) -> pa.ChunkedArray:
        same = " AND ".join(f"CAST(l.{quote(key.name)} AS {key_type(key)}) = {kept_key(key)}" for key in self.keys)
        sql = f"SELECT DISTINCT b.id FROM later AS l JOIN records AS b ON {same} WHERE l.{SEQUENCE} > b.{SEQUENCE}"
        return query(sql, records=records, later=later).to_table()["id"].cast(pa.string())

    def kept_keys(self, kept: pa.Table, which: KeptKeys) -> pa.Table:
        """Give the keys whose newest record is among the kept ones."""
        schema = arrow_schema(self.keys)
        if not len(kept):
            return schema.empty_table()
        columns = ", ".join(f"{kept_key(key)} AS {quote(key.name)}" for key in self.keys)
        is_new = f"b.{SEQUENCE} >= {which.since:d}"
        if which.version is not None:
            is_new = f"coalesce(b.{VERSION} >= {which.version:d}, {is_new})"
        newest = kept.filter(pc.invert(pc.is_in(kept["id"], self.superseded(kept))))
        keys = query(f"SELECT DISTINCT {columns} FROM kept AS b WHERE {is_new}", kept=newest)
        return keys.to_table().cast(schema).drop_null()

    def _reduce(self, stored: Iterable[pa.RecordBatch]) -> None:
        counted_before = Counter[str]()  # stored rows that an earlier commit of this run wrote
        for batch in stored:
            batch = conform(batch, self._load.rows.schema)
            if self._merge and self._merge.appended:
                masks = self._masks_by_nulls(batch, self._merge.appended.null_is_missing)
                batch, self.has_earlier_rows = batch.set_column(batch.schema.names.index(PRESENT), PRESENT, masks), True
            self._stored.add(batch)
            self.count += len(batch)
            counted_before += self.count_own(batch)
        if not self._has_rising_keys():
            self._fates = self._decide_fates()
            if self._fates.max() > DROPPED:
                self._fold_all()
        self.count, self.written = 0, Counter()
        for batch in self._batches([STREAM, SEQUENCE, CHANGE] if self._load.is_routed else [SEQUENCE, CHANGE]):
            self._tally(batch)
        self.written.subtract(counted_before)
        self.written.subtract({stream.stream: stream.uncounted or 0 for stream in self._load.streams})

    def _tally(self, changes: pa.RecordBatch) -> None:
        self.count += len(changes)
        self.written += self.count_own(changes) if self.has_earlier_rows else self._count_by_stream(changes)
        marks = changes[CHANGE].drop_null()
        if len(marks):
            patches = marks.filter(_is_patch(marks))
            self.patches += len(patches)
            self.removals += len(marks) - len(patches)
            flags = flags_of(patches.unique(), self._width)
            self._patched |= flags.any(axis=0)
            self._spared |= ~flags.all(axis=0)

    def count_own(self, batch: pa.RecordBatch) -> Counter[str]:
        """Count this run's rows by stream."""
        return self._count_by_stream(batch.filter(pc.greater_equal(batch[SEQUENCE], self._run_sequence)))

    def _count_by_stream(self, batch: pa.RecordBatch) -> Counter[str]:
        if not self._load.is_routed:
            return Counter({self._load.streams[0].stream: len(batch)})
        return Counter({entry["values"]: entry["counts"] for entry in batch[STREAM].value_counts().to_pylist()})

    def _arrived(self) -> Iterator[pa.RecordBatch]:
        return filter(len, chain(self._stored, self._load.rows.batches()))

    def _has_rising_keys(self) -> bool:
        """Tell whether the keys are plainly distinct, as in most snapshots."""
        if not isinstance(self.keys[0].type, t.Integer | t.Text):
            return not self.count
        last = None
        for batch in self._arrived():
            keys = batch[self.keys[0].name]
            if keys.null_count or not pc.all(pc.less(keys[:-1], keys[1:]), min_count=0).as_py():
                return False
            if last is not None and keys[0].as_py() <= last:
                return False
            last = keys[-1].as_py()
        return True

    def _marks(self, batch: pa.RecordBatch) -> pa.Array:
        """Give the `CHANGE` of each row that arrived."""
        assert self._merge
        marks = batch[PRESENT]
        if self._merge.keyed_from:
            early_masks = self._masks_by_nulls(batch, self._merge.keeps_missing)
            marks = pc.if_else(pc.less(batch[SEQUENCE], self._merge.keyed_from), early_masks, marks)
        if marks.null_count < len(marks):
            masks = marks.dictionary_encode()
            marks = self._as_marks(flags_of(masks.dictionary, self._width)).take(masks.indices)
        if self._merge.hard_deletes and batch[DELETED_AT].null_count < len(batch):
            marks = pc.if_else(has_value(batch[DELETED_AT]) & self._has_key(batch), REMOVE, marks)
        return marks

    def _as_marks(self, flags: Mask) -> pa.Array:
        is_whole = flags[:, list(self._set_by.values())].all(axis=1)
        return pc.if_else(is_whole, None, _masks(flags))

    def _has_key(self, batch: pa.RecordBatch) -> Mask:
        """Tell which rows have their key. Only one from before the table had keys can lack it, and is left as it is."""
        has_key: Mask = np.logical_and.reduce([has_value(batch[key.name]) for key in self.keys])
        return has_key

    def _masks_by_nulls(self, batch: pa.RecordBatch, keeps_missing: bool) -> pa.Array:
        """Give masks for rows that were appended. They do not tell missing from null, so null is missing."""
        flags = np.zeros((len(batch), self._width), bool)
        for name, position in self._set_by.items():
            flags[:, position] |= has_value(batch[name])
        is_partial = self._has_key(batch) & (keeps_missing | has_value(batch[DELETED_AT]))
        return pc.if_else(is_partial, _masks(flags), None)

    def _decide_fates(self) -> Numbers:
        histories = KeyHistories(self.count)
        for batch in self._arrived():
            marks = self._marks(batch)
            patches = pc.if_else(_is_patch(marks), marks, None)
            histories.add([batch[key.name] for key in self.keys], batch[SEQUENCE], patches)
        return histories.fates()

    def _with_fates(self) -> Iterator[tuple[pa.RecordBatch, Numbers]]:
        start = 0
        for batch in self._arrived():
            end = start + len(batch)
            yield batch, np.full(len(batch), PASSED) if self._fates is None else self._fates[start:end]
            start = end

    def _fold_all(self) -> None:
        size = sum(batch.nbytes * np.mean(fates >= 0) for batch, fates in self._with_fates())
        partitions = Partitions(int(size // _FOLD_BYTES) + 1)
        for batch, fates in self._with_fates():
            if len(rows := np.flatnonzero(fates >= 0)):
                batch = batch.append_column(CHANGE, self._marks(batch)).drop_columns(PRESENT)
                partitions.add(batch.append_column(_FATE, pa.array(fates)), rows, fates[rows])
        for partition in partitions:
            self._folded.add(self._fold(partition))

    def _fold(self, histories: pa.RecordBatch) -> pa.RecordBatch:
        """Make one change of each key's rows: every column comes from the last row that sets it."""
        fates = histories[_FATE].to_numpy()
        order = np.lexsort((histories[SEQUENCE].to_numpy(), fates))
        starts = np.flatnonzero(np.diff(fates[order], prepend=-1))
        last_rows = order[np.append(starts[1:], len(order)) - 1]
        # A hard delete sets every field to null.
        is_removal = _is_removal(histories[CHANGE])
        masks = pc.if_else(is_removal, None, histories[CHANGE]).fill_null("1" * self._width).dictionary_encode()
        flags, mask_of_row = flags_of(masks.dictionary, self._width), masks.indices.to_numpy()[order]

        sources: dict[bytes, tuple[pa.Array, Mask]] = {}  # fields that the same masks set come from the same rows
        columns, is_set = {}, np.zeros((len(starts), self._width), bool)
        for name, position in self._set_by.items():
            setters = flags[:, position]
            if setters.tobytes() not in sources:
                latest = np.maximum.reduceat(np.where(setters[mask_of_row], np.arange(len(order)), -1), starts)
                rows = order[latest]
                sources[setters.tobytes()] = pa.array(rows, mask=(latest < 0) | is_removal[rows]), latest >= 0
            source_rows, is_set[:, position] = sources[setters.tobytes()]
            columns[name] = histories[name].take(source_rows)
        columns |= {field.name: histories[field.name].take(last_rows) for field in STAGED_COLUMNS}
        return pa.record_batch(columns | {CHANGE: self._as_marks(is_set)})

    def _selected(
        self, fields: Sequence[t.Field], count: int, is_wanted: Callable[[pa.Array], Mask] | None = None
    ) -> Rows:
        names, schema = [field.name for field in fields], arrow_schema(fields)
        is_wanted = None if count == self.count else is_wanted
        return Rows(schema, count, lambda: (conform(batch, schema) for batch in self._batches(names, is_wanted)))

    def _batches(
        self, names: list[str], is_wanted: Callable[[pa.Array], Mask] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield those columns of the changes, or of those whose marks are wanted."""
        for batch, fates in self._with_fates():
            keep = fates == PASSED
            if not keep.any():
                continue
            if is_wanted or CHANGE in names:
                batch = batch.append_column(CHANGE, self._marks(batch))
            if is_wanted:
                keep &= is_wanted(batch[CHANGE])
            yield from _filtered(batch.select(names), keep)
        for batch in self._folded:
            keep = is_wanted(batch[CHANGE]) if is_wanted else np.ones(len(batch), bool)
            yield from _filtered(batch.select(names), keep)


def _filtered(batch: pa.RecordBatch, keep: Mask) -> Iterator[pa.RecordBatch]:
    if keep.any():
        yield batch if keep.all() else batch.filter(keep)


def _is_removal(marks: pa.Array) -> Mask:
    return as_mask(pc.equal(marks, REMOVE))


def _is_patch(marks: pa.Array) -> Mask:
    return as_mask(pc.not_equal(marks, REMOVE))


def flags_of(masks: pa.Array, width: int) -> Mask:
    """Turn masks, none of them null, into a matrix with a row for each."""
    if not len(masks):
        return np.zeros((0, width), bool)
    padded = pc.binary_slice(pc.ascii_rpad(masks, width, "0").view(pa.binary()), 0, width)
    flags: Mask = np.frombuffer(padded.buffers()[2], np.uint8, len(masks) * width).reshape(-1, width) == ord("1")
    return flags


def _masks(flags: Mask) -> pa.Array:
    count, width = flags.shape
    offsets = np.arange(count + 1, dtype=np.int32) * np.int32(width)
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(flags.ravel() + np.uint8(ord("0"))))


def keys_of_records(keys: Sequence[t.Field], records: pa.Table) -> Rows:
    """Give the keys of the bad records that have one, with `RECORD_ID`."""
    columns = ", ".join(f"{kept_key(key)} AS {quote(key.name)}" for key in keys)
    found = query(f"SELECT {columns}, b.id AS {RECORD_ID} FROM records AS b", records=records).to_table()
    return Rows.of(found.cast(arrow_schema(keys).append(pa.field(RECORD_ID, pa.string()))).drop_null())


def key_type(key: t.Field) -> str:
    return "VARCHAR" if isinstance(key.type, t.Json) else duckdb_type(key.type)


def kept_key(key: t.Field) -> str:
    """Give the SQL for one key column of the kept record `b`."""
    if key.name == STREAM:
        return "b.stream"
    return f"TRY_CAST(json_extract_string(b.key, {literal(f'$.{quote(key.name)}')}) AS {key_type(key)})"
