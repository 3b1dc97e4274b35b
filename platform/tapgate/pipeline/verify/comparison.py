"""Finding the rows of one table that differ from those that the source gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tapgate.destinations.scratch import Scratch, in_scratch
from tapgate.pipeline.verify.rows import Compared, Side, key_hashes
from tapgate.schema import types as t
from tapgate.schema.arrow import Mask

_ROWS_A_BATCH = 1_000_000


def unmatched(expected: Side, stored: Side, compared: Compared) -> tuple[Side, Side]:
    """Pair equal rows off, and give those of each side that are left."""
    for by_value in (False, True) if compared.has_spellings else (False,):  # respelling is slow, and seldom needed
        if expected.count and stored.count:
            expected, stored = _pair_off(expected, stored, compared, by_value)
    return expected, stored


def _pair_off(expected: Side, stored: Side, compared: Compared, by_value: bool) -> tuple[Side, Side]:
    def run(scratch: Scratch) -> tuple[Side, Side]:
        scratch.execute("CREATE TABLE prints (side TINYINT, position BIGINT, hash UBIGINT)")
        for sign, name, side in ((1, "expected", expected), (-1, "stored", stored)):
            query = side.fingerprints(scratch, name, compared, by_value)
            scratch.execute(f"INSERT INTO prints SELECT {sign}, position, hash FROM ({query})")
        # Equal rows have equal sums, so only the few buckets with a difference need their rows paired.
        left = scratch.sql(
            """
            WITH buckets AS (SELECT hash >> 48 FROM prints GROUP BY ALL HAVING sum(hash::HUGEINT * side) <> 0),
                doubted AS (FROM prints WHERE hash >> 48 IN (FROM buckets)),
                uneven AS (SELECT hash, sum(side) AS surplus FROM doubted GROUP BY ALL HAVING surplus <> 0)
            SELECT side, position FROM doubted JOIN uneven USING (hash) WHERE side = sign(surplus)
            QUALIFY row_number() OVER (PARTITION BY hash ORDER BY position DESC) <= abs(surplus)
            """
        )
        masks = {1: np.zeros(expected.rows.count, bool), -1: np.zeros(stored.rows.count, bool)}
        for batch in left.to_arrow_reader(_ROWS_A_BATCH):
            for sign, mask in masks.items():
                mask[np.asarray(batch["position"])[np.asarray(batch["side"]) == sign]] = True
        return expected.only(masks[1]), stored.only(masks[-1])

    return in_scratch(run)


@dataclass(frozen=True)
class Differences:
    """The rows of each side that have no equal on the other. Where there are keys, two with one key are one row."""

    expected: Side
    stored: Side
    keys: Sequence[t.Field]

    @cached_property
    def expected_keys(self) -> np.ndarray:
        return key_hashes(self.expected.batches(), self.keys)

    @cached_property
    def stored_keys(self) -> np.ndarray:
        return key_hashes(self.stored.batches(), self.keys)

    @property
    def count(self) -> int:
        return self.missing.count + self.stored.count

    @cached_property
    def different(self) -> Side:
        """Give the expected rows whose key is stored with other values."""
        if not self.keys:
            return self.expected.first(0)
        return self.expected.among(np.isin(self.expected_keys, self.stored_keys))

    @cached_property
    def missing(self) -> Side:
        return self.expected.only(~self.different.chosen)

    @cached_property
    def extra(self) -> Side:
        """Give the stored rows whose key the source lacks, and the repeats of any key."""
        if not self.keys:
            return self.stored
        is_first = np.zeros(self.stored.count, bool)
        is_first[np.unique(self.stored_keys, return_index=True)[1]] = True
        return self.stored.among(~(is_first & np.isin(self.stored_keys, self.expected_keys)))

    def without(self, of_expected: Mask, of_stored: Mask) -> "Differences":
        """Leave those rows out, and with them the other side's rows of the same keys."""
        expected, stored = self.expected.only(~of_expected), self.stored.only(~of_stored)
        rest = Differences(expected, stored, self.keys)
        if not self.keys:
            return rest
        keys = self.expected_keys[of_expected[self.expected.chosen]], self.stored_keys[of_stored[self.stored.chosen]]
        return rest.without_keys(np.concatenate(keys), self.keys)

    def without_keys(self, hashes: np.ndarray, keys: Sequence[t.Field]) -> "Differences":
        if not len(hashes):
            return self
        expected, stored = (
            side.among(~np.isin(key_hashes(side.batches(), keys), hashes)) for side in (self.expected, self.stored)
        )
        return Differences(expected, stored, self.keys)

    def differing_columns(self, count: int, compared: Compared) -> Iterator[tuple[pa.RecordBatch, tuple[str, ...]]]:
        """Yield the first rows of `different`, each with the names of what differs in it."""
        expected = self.different.first(count)
        if not expected.count:
            return
        keys = key_hashes(expected.batches(), self.keys)
        is_sampled = np.isin(self.stored_keys, keys)
        stored_parts = dict(
            zip(self.stored_keys[is_sampled], _parts(self.stored.among(is_sampled), compared), strict=True)
        )
        rows = (batch.slice(row, 1) for batch in expected.batches() for row in range(len(batch)))
        for row, key, parts in zip(rows, keys, _parts(expected, compared), strict=True):
            names = zip(compared.names, parts, stored_parts[key], strict=True)
            yield row, tuple(name for name, ours, theirs in names if ours != theirs)


def _parts(side: Side, compared: Compared) -> list[list[int]]:
    def run(scratch: Scratch) -> list[list[int]]:
        query = side.fingerprints(scratch, "sampled", compared, by_value=True)
        return [parts for (parts,) in scratch.sql(f"SELECT parts FROM ({query}) ORDER BY position").fetchall()]

    return in_scratch(run)
