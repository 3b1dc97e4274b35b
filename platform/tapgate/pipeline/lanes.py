"""The fast lanes of a run's streams, behind one decoder that tells them apart by the `stream` field."""

import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any

import msgspec

from tapgate.contracts.fast_lane import FastLane, basis_of, lane_for
from tapgate.contracts.gate import ESCAPED_NUL
from tapgate.pipeline.stream import StreamLoader

PACK_RECORDS = 128  # few enough that they are still in the processor's cache
PLAIN_RECORDS = 1000  # gathered at most, as they may widen the table and so let the next ones take the lane


class _NeverSent(msgspec.Struct, tag_field="stream", tag=""):
    """Joins the lanes' types, as with only one msgspec would not insist on the `stream` field."""

    def __post_init__(self) -> None:
        raise ValueError


class Lanes:
    def __init__(self, takes_nul: bool) -> None:
        self.by_type: dict[type, tuple[StreamLoader, FastLane]] = {}
        self.names: dict[StreamLoader, str] = {}  # what the messages call each stream
        # Gives a message of a type in `by_type`, or raises ValueError.
        self.decode: Callable[[bytes], Any] = msgspec.json.Decoder(_NeverSent).decode
        self._takes_nul = takes_nul
        self._bases: dict[StreamLoader, tuple[Any, ...]] = {}
        self.threads = ThreadPoolExecutor(2)  # Arrow lets go of the interpreter while it converts

    @property
    def has_many_doubts(self) -> bool:
        return sum(lane.doubts for _, lane in self.by_type.values()) >= 4 * PLAIN_RECORDS

    def is_safe(self, lines: bytes) -> bool:
        """Else they need `decode_checked`. msgspec does not check that what it skips is UTF-8."""
        try:
            if not lines.isascii():
                lines.decode()
        except UnicodeDecodeError:
            return False
        return self._takes_nul or lines.rfind(ESCAPED_NUL) < 0  # quicker than `in`, which stops at every 0

    def decode_checked(self, line: bytes) -> Any:
        if not self.is_safe(line):
            raise ValueError
        return self.decode(line)

    def add(self, decoded: list[Any], first: int) -> None:
        """Messages that `decode` gave, numbered from `first`."""
        lanes = self.by_type
        if len(lanes) == 1 or len(set(map(type, decoded))) == 1:
            lane = lanes[type(decoded[0])][1]
            lane.messages += decoded
            lane.sequence += range(first, first + len(decoded))
            return
        for number, message in enumerate(decoded, first):
            lane = lanes[type(message)][1]
            lane.messages.append(message)
            lane.sequence.append(number)

    def pack(self) -> None:
        for _, lane in self.by_type.values():
            if len(lane.messages) >= PACK_RECORDS:
                lane.pack()

    def renew(self, loaders: Iterable[StreamLoader]) -> None:
        """Rebuilds those that are out of date. Their lanes must be empty."""
        given = set(loaders)
        tables = {loader.routed for loader in given if loader.routed}
        given.update(loader for loader in self._bases if tables and loader.routed in tables)  # they grow together
        stale = [each for each in given if each in self.names and self._bases.get(each) != _basis(each)]
        if not stale:
            return
        for message_type in [key for key, (loader, _) in self.by_type.items() if loader in stale]:
            del self.by_type[message_type]
        for loader in stale:
            self._bases[loader] = _basis(loader)
            is_plain = loader.is_sorted or loader.gate.cast_keys
            if not is_plain and (lane := lane_for(self.names[loader], loader.gate, self.threads)):
                self.by_type[lane.message_type] = loader, lane
        self.decode = msgspec.json.Decoder(reduce(operator.or_, self.by_type, _NeverSent)).decode


def _basis(loader: StreamLoader) -> tuple[Any, ...]:
    return () if loader.is_sorted else basis_of(loader.gate)
