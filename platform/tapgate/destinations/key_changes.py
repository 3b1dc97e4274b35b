"""Rows that got another key, and whose missing values are those that they had under the old one."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapgate.core.load import DELETED_AT, INHERITS_FROM, SEQUENCE, Rows
from tapgate.destinations.key_histories import Numbers, digests_of_keys
from tapgate.schema.arrow import Mask


class KeyFamilies:
    """Gives the same number to all keys that one of the staged `rows` has had, so that they are worked on together."""

    def __init__(self, keys: Sequence[str], rows: Rows) -> None:
        self._keys = keys
        self._parents: dict[int, int] = {}  # by digest, another of its family
        new_keys: dict[int, int] = {}  # by the sequence number of the old key's delete
        for batch in rows.batches() if INHERITS_FROM in rows.schema.names else ():
            new_keys |= self._digests_by(INHERITS_FROM, batch.filter(batch[INHERITS_FROM].is_valid()))
        for batch in rows.batches() if new_keys else ():
            for sequence, old_key in self._digests_by(SEQUENCE, batch.filter(batch[DELETED_AT].is_valid())).items():
                if sequence in new_keys:
                    self._parents[self._root(new_keys[sequence])] = self._root(old_key)

    def numbers(self, batch: pa.RecordBatch) -> Numbers:
        digests = digests_of_keys(batch.select(self._keys).columns)
        return np.array(list(map(self._root, digests.tolist()))) if self._parents else digests

    def _digests_by(self, column: str, batch: pa.RecordBatch) -> dict[int, int]:
        if not len(batch):
            return {}
        digests = digests_of_keys(batch.select(self._keys).columns)
        return dict(zip(batch[column].to_pylist(), digests.tolist(), strict=True))

    def _root(self, digest: int) -> int:
        while (parent := self._parents.get(digest, digest)) != digest:
            self._parents[digest] = self._parents.get(parent, parent)  # shortens the way for the next look
            digest = parent
        return digest


def rows_to_inherit_from(rows: pa.RecordBatch, is_delete: Mask, is_first: Mask) -> Numbers:
    """Give each row that inherits the place of its old key's row before the delete, and any other its own place.

    `rows` are in order by key. Where the old key had no row, its delete stands in, which has no values.
    """
    origins, deletes = np.arange(len(rows)), np.flatnonzero(is_delete)
    found = pc.index_in(rows[INHERITS_FROM], rows[SEQUENCE].take(deletes), skip_nulls=True).fill_null(-1).to_numpy()
    own_deletes = deletes[found[found >= 0]]
    origins[found >= 0] = own_deletes - ~is_first[own_deletes]
    return origins


def followed_back(origins: Numbers) -> Numbers:
    """Follow each place to one that is its own origin."""
    while not np.array_equal(further := origins[origins], origins):
        origins = further
    return origins
