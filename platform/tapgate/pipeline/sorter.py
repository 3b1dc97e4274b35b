"""Records that differ in table or in schema: sorted into groups, each of which then has a fast lane."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import msgspec

from tapgate.contracts.fast_lane import FastLane, basis_of, lane_for
from tapgate.core.bad_records import Violation
from tapgate.core.load import DELETED_AT
from tapgate.pipeline.lanes import PACK_RECORDS, PLAIN_RECORDS, Lanes
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.singer import messages
from tapgate.transforms.records import top_names

_MOST_REMEMBERED = 10_000
_ABSENT = msgspec.Raw(b"")
_NOT_DELETED = (b"", b"null", b'""')
_Item = bytes | tuple[messages.Record, Violation | None]


@dataclass
class _Group:
    sequence: list[int] = field(default_factory=list)
    items: list[_Item] = field(default_factory=list)


class Sorter:
    def __init__(self, registry: StreamRegistry, lanes: Lanes) -> None:
        self.is_used = any(rule.fields or rule.python for rule in registry.rules)
        self.unreadable: list[tuple[int, messages.Unreadable]] = []  # lines that only looked like records
        self._registry = registry
        self._lanes = lanes
        self._groups: dict[tuple[StreamLoader, int | None], _Group] = defaultdict(_Group)
        self._known: dict[tuple[Any, ...], _Group] = {}  # by all that picks the group
        self._built: dict[tuple[StreamLoader, int | None], tuple[Any, FastLane | None]] = {}
        routing = (name for rule in registry.rules for each in rule.fields for name in top_names(each))
        names = dict.fromkeys([DELETED_AT, *routing])
        self._is_routed_by_deletion = any(DELETED_AT in rule.fields for rule in registry.rules)
        renamed = {f"field{place}": name for place, name in enumerate(names)}
        fields = msgspec.defstruct(
            "Fields", [(each, msgspec.Raw, _ABSENT) for each in renamed], rename=renamed, gc=False
        )
        head: list[Any] = [
            ("type", Literal["RECORD"]),
            ("stream", str),
            ("record", fields),
            ("number", int | None, None),
        ]
        self._decode: Callable[[bytes], Any] = msgspec.json.Decoder(
            msgspec.defstruct("Head", head, rename={"number": messages.NUMBER}, gc=False)
        ).decode

    def add_line(self, line: bytes, sequence: int) -> bool:
        """False for all but a plain RECORD of a sorted stream."""
        try:
            head = self._decode(line)
        except (ValueError, RecursionError):
            return False
        deleted_at, *values = map(bytes, msgspec.structs.astuple(head.record))
        deletion = deleted_at if self._is_routed_by_deletion else deleted_at in _NOT_DELETED
        picked_by = head.stream, head.number, deletion, *values
        group = self._known.get(picked_by)
        if group is None:
            loader = self._registry.loader(head.stream) if head.stream else None
            message = messages.parse_message(line) if loader and loader.is_sorted else None
            if not (loader and isinstance(message, messages.Record)):
                return False
            group, refusal = self._group(loader, message)
            if refusal:
                group.sequence.append(sequence)
                group.items.append((message, refusal))
                return True
            if not loader.route.calls_python and len(self._known) < _MOST_REMEMBERED:
                self._known[picked_by] = group
        group.sequence.append(sequence)
        group.items.append(line)
        return True

    def add_record(self, loader: StreamLoader, message: messages.Record, sequence: int) -> None:
        group, refusal = self._group(loader, message)
        group.sequence.append(sequence)
        group.items.append((message, refusal))

    def _group(self, loader: StreamLoader, message: messages.Record) -> tuple[_Group, Violation | None]:
        self._lanes.names.setdefault(loader, message.stream)
        schema = loader.schemas.get(message.number)
        found = self._registry.destination_of(loader, message, schema) if loader.route.is_by_record else loader
        if isinstance(found, Violation):
            return self._groups[loader, None], found
        return self._groups[found, message.number], None

    def hand_over(self, before: int) -> dict[StreamLoader, int]:
        """Stages the records with a lower sequence number, and gives how many each loader took."""
        due = {key: end for key, group in self._groups.items() if (end := bisect_left(group.sequence, before))}
        schemas = {(loader, n): loader.head.schemas.get(n) for loader, n in due if not loader.route.is_by_record}
        # All are declared before any is read, in an order of their own, so the order of arrival makes no difference.
        declared = [(loader, schema) for (loader, _), schema in schemas.items() if schema]
        for loader, schema in sorted(declared, key=lambda each: _precedence(each[1])):
            loader.read_under(schema, min(self._groups[key].sequence[0] for key in due if key[0] is loader))
        read: dict[StreamLoader, int] = defaultdict(int)
        for (loader, number), end in due.items():
            group = self._groups[loader, number]
            if own := schemas.get((loader, number)):
                loader.read_under(own, group.sequence[0])
            waiting = islice(zip(group.sequence, group.items, strict=True), end)
            while self._stage_some(loader, number, waiting, group):
                pass
            del group.sequence[:end], group.items[:end]
            read[loader] += end
        return read

    def _stage_some(
        self, loader: StreamLoader, number: int | None, waiting: Iterator[tuple[int, _Item]], group: _Group
    ) -> bool:
        """Stops once many have needed the plain path, as they may widen the table. Returns whether it stopped."""
        lane, plain, count = self._lane(loader, number), [], 0
        decode, is_safe = lane and msgspec.json.Decoder(lane.message_type).decode, self._lanes.is_safe
        for sequence, item in waiting:
            count += 1
            try:
                if not (lane and decode and type(item) is bytes and is_safe(item)):
                    raise ValueError
                lane.messages.append(decode(item))
            except (ValueError, RecursionError):
                plain.append((sequence, item))
                if len(plain) >= PLAIN_RECORDS:
                    break
                continue
            lane.sequence.append(sequence)
            if len(lane.messages) >= PACK_RECORDS:
                lane.pack()
        has_stopped, proved = len(plain) >= PLAIN_RECORDS, None
        if lane and lane.count:
            lane.flush()
            proved, doubtful = lane.take()
            plain += [(each, group.items[bisect_left(group.sequence, each)]) for each in doubtful]
        for sequence, item in sorted(plain, key=lambda each: each[0]):
            message, refusal = (messages.parse_message(item), None) if isinstance(item, bytes) else item
            if isinstance(message, messages.Record):
                loader.add_record(message, sequence, refusal)
            else:
                assert isinstance(message, messages.Unreadable)
                self.unreadable.append((sequence, message))
                count -= 1
        loader.stage(proved, count)
        return has_stopped

    def _lane(self, loader: StreamLoader, number: int | None) -> FastLane | None:
        basis, built = basis_of(loader.gate), self._built.get((loader, number))
        if built is None or built[0] != basis:
            lane = lane_for(self._lanes.names[loader.head], loader.gate, self._lanes.threads)
            built = self._built[loader, number] = basis, None if loader.gate.cast_keys else lane
        return built[1]


def _precedence(schema: messages.Schema) -> tuple[int, str]:
    return -schema.rank, schema.text if schema.number is not None else ""
