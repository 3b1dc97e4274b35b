"""pgoutput's messages (protocol version 1) as batches of changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from struct import unpack_from
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tapgate.core.errors import SourceError
from tapgate.core.events import ChangeBatch, StreamFailed
from tapgate.schema.arrow import Mask
from tapgate.sources.database.base import Boundary, FollowedStream, LogEvent, Truncation
from tapgate.sources.database.changes import ABSENT, NULL, BatchLimits, Cells, RowImages, join_messages, numbers_at
from tapgate.sources.database.postgres.replication import HEADER, MICROSECONDS_TO_2000
from tapgate.sources.database.postgres.tables import as_pg_table

# Gives the named values of the row that has that key, if there is one.
LookUp = Callable[[FollowedStream, list[str | None], list[str]], list[str | None] | None]

_UNCHANGED = -3  # in place of a size: a value that is stored out of line (TOAST), and that the update left alone
_UNLOGGED = -4  # that of a generated column
_TEXT, _NULL, _NEW, _INSERT, _DELETE = b"tnNID"


class _Relation(NamedTuple):
    """A published table, as it was when its rows were logged."""

    columns: list[str]
    identity: set[str]


class PgoutputDecoder:
    def __init__(
        self,
        follows: Sequence[FollowedStream],
        leaves: Mapping[str, Sequence[int]],
        look_up: LookUp,
        limits: BatchLimits,
    ) -> None:
        """Take in `leaves`, by stream, the oids of its table or of its partitions."""
        self._follows = {follow.stream: follow for follow in follows}  # less those that have failed
        # The slot serves the stream that is furthest behind, so the others see again what they have.
        self._starts = {follow.stream: follow.position["lsn"] for follow in follows if follow.position}
        self._leaves = leaves
        self._look_up = look_up
        self._limits = limits
        self._relations: dict[int, _Relation] = {}
        self._messages: list[bytes] = []  # inserts, updates and deletes that are yet to be decoded
        self._runs: list[tuple[int, int, int]] = []  # for each run of those: its length, its commit and its time

    def events(self, runs: Iterable[list[bytes]], end: int) -> Iterator[LogEvent]:
        commit = committed_at = 0
        for run in runs:
            message = run[0][HEADER:]
            match message[:1]:
                case b"I" | b"U" | b"D":
                    self._messages += run
                    self._runs.append((len(run), commit, committed_at))
                    if self._limits.add(len(run), sum(map(len, run))):
                        yield from self._decode_gathered()
                case b"B":
                    commit, since_2000 = unpack_from("!Qq", message, 1)
                    committed_at = since_2000 + MICROSECONDS_TO_2000
                case b"C":
                    (reached,) = unpack_from("!Q", message, 10)
                    end = max(end, reached)
                    if self._limits.is_checkpoint_due:
                        yield from self._decode_gathered()
                        yield Boundary({"lsn": reached})
                        self._limits.restart()
                case b"R":
                    (oid,), relation = unpack_from("!I", message, 1), _read_relation(message)
                    if self._relations.get(oid, relation) != relation:
                        yield from self._decode_gathered()
                    self._relations[oid] = relation
                case b"T":
                    yield from self._decode_gathered()
                    yield from self._truncations(message, commit)
        yield from self._decode_gathered()
        yield Boundary({"lsn": end})

    def _truncations(self, message: bytes, commit: int) -> Iterator[Truncation]:
        """Pass over partitions: truncating one changes its table's stamp, which has the table read anew."""
        oids = unpack_from(f"!{unpack_from('!I', message, 1)[0]}I", message, 6)
        for stream, follow in self._follows.items():
            if as_pg_table(follow.table).oid in oids and commit >= self._starts[stream]:
                yield Truncation(stream)

    def _decode_gathered(self) -> Iterator[ChangeBatch | StreamFailed]:
        if not self._messages:
            return
        data, starts, _ = join_messages(self._messages)
        lengths, commits, times = np.array(self._runs, np.int64).T
        self._messages, self._runs = [], []
        starts += HEADER
        oids = numbers_at(data, starts + 1, ">u4").astype(np.int64)
        commits, times, changed = commits.repeat(lengths), times.repeat(lengths), set(np.unique(oids).tolist())
        for stream, follow in list(self._follows.items()):
            if changed.isdisjoint(self._leaves[stream]):
                continue
            rows = np.flatnonzero(np.isin(oids, self._leaves[stream]) & (commits >= self._starts[stream]))
            try:
                if len(rows):
                    yield self._batch(follow, self._images(follow, data, starts[rows], oids[rows], times[rows]))
            except SourceError as error:
                del self._follows[stream]
                yield StreamFailed(stream, error)

    def _images(
        self, follow: FollowedStream, data: bytes, starts: np.ndarray, oids: np.ndarray, times: np.ndarray
    ) -> RowImages:
        """Find the cells of the stream's messages. Each partition may have its columns in an order of its own."""
        kinds, count = numbers_at(data, starts, "u1"), len(starts)
        has_before, has_after = numbers_at(data, starts + 5, "u1") != _NEW, kinds != _DELETE
        before, after = ({column.name: Cells.absent(count) for column in follow.columns} for _ in range(2))
        places = starts + 6
        for oid in np.unique(oids).tolist():
            relation, is_own = self._relations[oid], oids == oid
            if not relation.identity.issuperset(follow.keys) and (kinds[is_own] != _INSERT).any():
                raise SourceError(
                    f"Stream `{follow.stream}`: the log has changes from a time when the replica identity of "
                    f"{follow.table.name} did not cover its keys. Sync with --full-refresh."
                )
            rows = np.flatnonzero(is_own & has_before)
            places[rows] = _find_cells(data, places[rows], relation.columns, before, rows) + 1
            rows = np.flatnonzero(is_own & has_after)
            _find_cells(data, places[rows], relation.columns, after, rows)
            for name in as_pg_table(follow.table).generated.intersection(after).difference(relation.columns):
                after[name].sizes[rows] = _UNLOGGED
        for name, cells in after.items():
            rows = np.flatnonzero((cells.sizes == _UNCHANGED) & (before[name].sizes >= 0))
            cells.put(rows, before[name].take(rows))
        return RowImages(data, before, after, has_before, has_after, times)

    def _batch(self, follow: FollowedStream, images: RowImages) -> ChangeBatch:
        lacking: dict[str, Mask] = {}
        has_new_key = images.key_changes(follow.keys)
        for name, (_, sizes) in images.after.items():
            is_unchanged = sizes == _UNCHANGED
            is_unknown = (sizes == _UNLOGGED) | (is_unchanged & has_new_key)
            sizes[is_unchanged] = ABSENT  # the stored value stays, unless it is looked up and found
            sizes[is_unknown] = NULL
            if (is_lacking := is_unknown | (is_unchanged & follow.whole_rows)).any():
                lacking[name] = is_lacking
        if lacking:
            self._fill_from_table(follow, images, lacking)
        to_arrow = {column.name: column.to_arrow for column in follow.columns}
        return images.to_batch(
            follow.stream,
            follow.keys,
            lambda name, data, cells: to_arrow[name](cells.cut_from(data).view(pa.string())),
        )

    def _fill_from_table(self, follow: FollowedStream, images: RowImages, lacking: Mapping[str, Mask]) -> None:
        """Look up the values that the log leaves out, and put them behind the messages."""
        rows = np.flatnonzero(np.any(list(lacking.values()), axis=0))
        keys = [images.after[key].take(rows).cut_from(images.data).view(pa.string()).to_pylist() for key in follow.keys]
        parts, end = [images.data], len(images.data)
        for row, *key in zip(rows.tolist(), *keys, strict=True):
            names = [name for name, is_lacking in lacking.items() if is_lacking[row]]
            for name, text in zip(names, self._look_up(follow, key, names) or (), strict=False):
                cells = images.after[name]
                cells.starts[row], cells.sizes[row] = end, NULL
                if text is not None:
                    parts.append(text.encode())
                    cells.sizes[row] = len(parts[-1])
                    end += len(parts[-1])
        images.data = b"".join(parts)


def _read_relation(message: bytes) -> _Relation:
    relation = _Relation([], set())
    at = message.index(0, message.index(0, 5) + 1) + 4  # past the two names, the identity and the count
    while at < len(message):
        end = message.index(0, at + 1)
        relation.columns.append(message[at + 1 : end].decode())
        if message[at] & 1:
            relation.identity.add(relation.columns[-1])
        at = end + 9
    return relation


def _find_cells(
    data: bytes, starts: np.ndarray, names: Sequence[str], found: Mapping[str, Cells], rows: np.ndarray
) -> np.ndarray:
    """Step through the tuples that start there, all at once, and fill in those `rows` of `found`. Return their ends."""
    places: np.ndarray = starts + 2  # past the number of columns
    for name in names:
        kinds, sizes = numbers_at(data, places, "u1"), numbers_at(data, places + 1, ">u4").astype(np.int64)
        is_text = kinds == _TEXT
        if name in found:
            sizes = np.where(is_text, sizes, np.where(kinds == _NULL, NULL, _UNCHANGED))
            found[name].put(rows, Cells(places + 5, sizes))
        places += np.where(is_text, sizes + 5, 1)
    return places
