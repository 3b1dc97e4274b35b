"""Which rows of a load decide what its keys end as. That needs only the keys, and a partition of them at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.spool import Spool
from tapgate.schema.arrow import has_value

Numbers = npt.NDArray[np.integer[Any]]

# A row's fate is one of these, or else a number that it shares with the rows of its key that are folded into one.
DROPPED, PASSED = -1, -2

_OWN_COLUMNS = _SEQUENCE, _PATCH, _POSITION = "sequence", "patch", "position"
_ROWS_A_PARTITION = 2**19
_PARTITIONS_IN_MEMORY = 32 * 2**20  # bytes


class Partitions:
    """Rows dealt out by a number, so that those with the same number can be worked on together in little memory."""

    def __init__(self, count: int) -> None:
        self._spool = Spool(_PARTITIONS_IN_MEMORY)
        self._places: list[list[int]] = [[] for _ in range(count)]

    def add(self, batch: pa.RecordBatch, rows: Numbers, numbers: Numbers) -> None:
        """Deal out those rows of the batch, each by its number."""
        # Scrambled, as keys and positions often follow a pattern.
        homes = (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) % len(self._places)
        for home in np.flatnonzero(np.bincount(homes.astype(np.int64))):
            self._places[home].append(self._spool.add(batch.take(rows[homes == home])))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for places in filter(None, self._places):
            yield pa.concat_batches([self._spool[place] for place in places])


class KeyHistories:
    """Takes the keys of that many rows in turn, and then tells each row's fate."""

    def __init__(self, count: int) -> None:
        self._count = 0
        self._partitions = Partitions(count // _ROWS_A_PARTITION + 1)

    def add(self, keys: Sequence[pa.Array], sequence: pa.Array, patches: pa.Array) -> None:
        """`patches` holds the mask of each partial row, and null for the others. A row without its key stands alone."""
        positions = np.arange(self._count, self._count + len(sequence), dtype=np.int32)
        self._count += len(sequence)
        columns = {f"key {place}": _comparable(key) for place, key in enumerate(keys)}
        batch = pa.record_batch(columns | {_SEQUENCE: sequence, _PATCH: patches, _POSITION: positions})
        rows = _deciding_rows(batch, _key_codes(batch))  # already here, so that a busy key fills no partition
        self._partitions.add(batch, rows, digests_of_keys(columns.values())[rows])

    def fates(self) -> Numbers:
        fates = np.full(self._count, DROPPED, np.int32)
        for partition in self._partitions:
            codes = _key_codes(partition)
            rows = _deciding_rows(partition, codes)
            codes, positions = codes[rows], partition[_POSITION].to_numpy()[rows]
            fates[positions] = np.where(np.bincount(codes)[codes] == 1, PASSED, group_max(codes, positions))
        return fates


def _deciding_rows(batch: pa.RecordBatch, codes: Numbers) -> Numbers:
    """Pick each key's last whole row or delete, and of the later patches the last one with each mask."""
    sequence, is_patch = batch[_SEQUENCE].to_numpy(), has_value(batch[_PATCH])
    decides = sequence >= group_max(codes, np.where(is_patch, -1, sequence))
    patches = np.flatnonzero(decides & is_patch)
    if len(patches):
        alike = _paired(codes[patches], _codes(batch[_PATCH].take(patches)))
        decides[patches] = sequence[patches] == group_max(alike, sequence[patches])
    return np.flatnonzero(decides)


def group_max(codes: Numbers, values: Numbers) -> Numbers:
    """Give each row the highest value among the rows with its code."""
    highest = np.full(int(codes.max()) + 1, -1, values.dtype)
    np.maximum.at(highest, codes, values)
    return highest[codes]


def _key_codes(batch: pa.RecordBatch) -> Numbers:
    return codes_of_keys(batch.drop_columns(_OWN_COLUMNS).columns)


def codes_of_keys(keys: Iterable[pa.Array]) -> Numbers:
    """Give small numbers that are equal just where the keys are."""
    return reduce(_paired, (_codes(_comparable(key)) for key in keys))


def digests_of_keys(keys: Iterable[pa.Array]) -> Numbers:
    digests: Numbers = np.sum([_digests(_comparable(key)) for key in keys], axis=0)
    return digests


def _codes(column: pa.Array) -> Numbers:
    encoded = column.dictionary_encode()
    codes: Numbers = encoded.indices.fill_null(0).to_numpy().astype(np.int64)
    if column.null_count:
        codes[~has_value(column)] = len(encoded.dictionary) + np.arange(column.null_count)  # null equals nothing
    return codes


def _paired(first: Numbers, second: Numbers) -> Numbers:
    return _codes(pa.array(first << 32 | second)) if second.any() else first


def _comparable(key: pa.Array) -> pa.Array:
    """Give a key column as integers or texts, which are equal where SQL takes the keys for equal."""
    if pa.types.is_nested(key.type):
        return pa.array([None if value is None else repr(value) for value in key.to_pylist()], pa.string())
    if pa.types.is_floating(key.type):
        key = pc.add(key, 0.0)  # turns -0.0 into 0.0
    return key.cast(pa.int64() if pa.types.is_integer(key.type) or pa.types.is_timestamp(key.type) else pa.string())


def _digests(key: pa.Array) -> Numbers:
    """Give numbers that are equal for equal keys, and spread well enough for dealing them out."""
    if pa.types.is_integer(key.type):
        numbers: Numbers = key.fill_null(0).to_numpy()
        return numbers
    texts = pc.ascii_rpad(key.fill_null(""), 1, " ")  # none is empty
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1)
    data = np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1]).astype(np.uint32)
    return np.add.reduceat(data * data * data, offsets[:-1], dtype=np.uint32).astype(np.int64)
