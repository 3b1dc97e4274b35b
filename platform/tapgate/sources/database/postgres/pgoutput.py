"""pgoutput's messages (protocol version 1) as changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from struct import Struct, unpack_from
from typing import Any

from tapgate.core.errors import SourceError
from tapgate.sources.database.engine import Boundary, Change, Follow, Truncation
from tapgate.sources.database.postgres.tables import own

Row = dict[str, Any]
LookUp = Callable[[Follow, Row, list[str]], Row | None]  # the named values of the row with that row's key, if any

_UNCHANGED: Any = object()  # a value that is stored out of line (TOAST), and that the update left alone
MICROSECONDS_TO_2000 = 946_684_800 * 10**6
_int32 = Struct("!I").unpack_from
_TEXT, _NULL, _NEW = b"tnN"


@dataclass
class _Relation:
    """A published table, as one stream reads it."""

    follow: Follow
    start: int
    names: list[str | None] = field(default_factory=list)  # of its logged columns; None where one is not selected
    identity: set[str] = field(default_factory=set)
    unlogged: list[str] = field(default_factory=list)  # the selected generated columns that the log leaves out

    def describe(self, message: bytes) -> None:
        selected = {column.name for column in self.follow.columns}
        at = message.index(0, message.index(0, 5) + 1) + 4  # past the two names, the identity and the count
        self.names, self.identity = [], set()
        while at < len(message):
            end = message.index(0, at + 1)
            name = message[at + 1 : end].decode()
            self.names.append(name if name in selected else None)
            if message[at] & 1:
                self.identity.add(name)
            at = end + 9
        self.unlogged = sorted(selected.intersection(own(self.follow.table).generated).difference(self.names))


class Decoder:
    def __init__(self, follows: Sequence[Follow], leaves: Mapping[str, Sequence[int]], look_up: LookUp) -> None:
        """`leaves` has, by stream, the oids of its table or of its partitions."""
        self._relations: dict[int, list[_Relation]] = {}  # a partition may be a stream of its own too
        for follow in follows:
            assert follow.position
            for oid in leaves[follow.stream]:
                self._relations.setdefault(oid, []).append(_Relation(follow, follow.position["lsn"]))
        self._look_up = look_up
        self._commit = self._time = 0

    def events(self, messages: Iterable[bytes]) -> Iterator[Change | Truncation | Boundary]:
        for message in messages:
            match message[:1]:
                case b"I" | b"U" | b"D":
                    for relation in self._relations.get(_int32(message, 1)[0], ()):
                        if self._is_new(relation):
                            yield from self._changes(relation, message)
                case b"B":
                    self._commit, since_2000 = unpack_from("!Qq", message, 1)
                    self._time = since_2000 + MICROSECONDS_TO_2000
                case b"C":
                    yield Boundary({"lsn": unpack_from("!Q", message, 10)[0]})
                case b"R":
                    for relation in self._relations.get(_int32(message, 1)[0], ()):
                        relation.describe(message)
                case b"T":
                    yield from self._truncations(message)

    def _is_new(self, relation: _Relation) -> bool:
        """The slot serves the stream that is furthest behind, so the others see again what they have."""
        return self._commit >= relation.start

    def _truncations(self, message: bytes) -> Iterator[Truncation]:
        """Pass over partitions: truncating one changes its table's stamp, which has the table read anew."""
        for oid in unpack_from(f"!{_int32(message, 1)[0]}I", message, 6):
            for relation in self._relations.get(oid, ()):
                if self._is_new(relation) and own(relation.follow.table).oid == oid:
                    yield Truncation(relation.follow.stream)

    def _changes(self, relation: _Relation, message: bytes) -> Iterator[Change]:
        follow, names = relation.follow, relation.names
        if message[:1] != b"I" and not relation.identity.issuperset(follow.keys):
            raise SourceError(
                f"Stream `{follow.stream}`: the log has changes from a time when the replica identity of "
                f"{follow.table.name} did not cover its keys. Sync with --full-refresh."
            )
        row, at = _row(message, 6, names)
        old: Row = {}
        if message[5] != _NEW:
            old = row
            key = {name: old[name] for name in follow.keys}
            if at == len(message):
                yield Change(follow.stream, key, self._time)
                return
            row, _ = _row(message, at + 1, names)
        lacking = [name for name, value in row.items() if value is _UNCHANGED]
        for name in lacking:
            row[name] = old.get(name)  # an unchanged value is never null
        lacking = [name for name in lacking if row[name] is None]
        has_moved = bool(old) and any(row[name] != value for name, value in key.items())
        if has_moved:
            yield Change(follow.stream, key, self._time)
        else:
            for name in lacking:  # the stored ones stay, unless they are looked up and found
                del row[name]
            lacking = lacking if follow.whole_rows else []
        if relation.unlogged:
            row |= dict.fromkeys(relation.unlogged)
            lacking += relation.unlogged
        if lacking:
            row |= self._look_up(follow, row, lacking) or {}
        yield Change(follow.stream, row)


def _row(message: bytes, at: int, names: list[str | None]) -> tuple[Row, int]:
    row: Row = {}
    at += 2
    for name in names:
        kind = message[at]
        at += 1
        if kind == _TEXT:
            start = at + 4
            at = start + _int32(message, at)[0]
            if name:
                row[name] = message[start:at].decode()
        elif name:
            row[name] = None if kind == _NULL else _UNCHANGED
    return row, at
