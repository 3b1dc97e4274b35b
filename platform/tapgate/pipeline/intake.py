"""Reading lines: each RECORD goes down its stream's fast lane if it can, and every other line the plain way.

Work is gathered and then drained, in order of arrival, into the streams' loaders.
"""

import gc
import operator
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol, cast

import msgspec
import pyarrow as pa

from tapgate.core.bad_records import BadRecord, Violation
from tapgate.core.bulk import Bulk
from tapgate.core.errors import SourceError
from tapgate.core.load import SEQUENCE
from tapgate.core.observer import Observer
from tapgate.core.settings import Limits
from tapgate.formats.batch_files import batch_blocks, local_path
from tapgate.pipeline.bulk import as_lines, sort_bulk
from tapgate.pipeline.clean_lines import CleanLines
from tapgate.pipeline.lanes import PLAIN_RECORDS, Lanes
from tapgate.pipeline.sorter import Sorter
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.schema.values import excerpt
from tapgate.singer import messages
from tapgate.singer.lines import LongLine, OpenEnd, split_lines
from tapgate.transforms.lines import transformed_line

DRAIN_BYTES = 48 * 2**20  # at the next STATE, and a third later without one
_PROGRESS_SECONDS = 0.25


class Sink(Protocol):
    def add_unreadable_line(self, record: BadRecord) -> None: ...

    def seal(self, state: messages.State, loaders: Iterable[StreamLoader]) -> None:
        """All that has been drained so far comes before this STATE."""

    def is_checkpoint_due(self, records: int) -> bool: ...

    def checkpoint(self) -> None: ...


class Intake:
    def __init__(
        self,
        registry: StreamRegistry,
        sink: Sink,
        first_sequence: int,
        limits: Limits,
        folder: Path,
        observer: Observer,
        redact: Callable[[str], str],
    ) -> None:
        self.records = 0  # lines that are records or are kept as bad ones
        self.left_out: Counter[str] = Counter()
        self._registry = registry
        self._sink = sink
        self._limits = limits
        self._folder = folder
        self._observer = observer
        self._redact = redact
        self.next_sequence = first_sequence
        self._lines = CleanLines()
        self._bytes = 0
        self._plain: list[tuple[int, messages.Record | messages.Unreadable]] = []
        self._state: tuple[int, bytes] | None = None
        self._lanes = Lanes(registry.capabilities.nul)
        self._sorter = Sorter(registry, self._lanes)
        self._unsealed: dict[StreamLoader, None] = {}
        self._unknown_types: set[str] = set()
        self._told_progress = 0.0

    def read(self, blocks: Iterable[bytes | Bulk]) -> None:
        with _rare_garbage_collection():
            for kind, some in groupby(filter(None, blocks), type):
                if kind is bytes:
                    self._read_lines(cast("Iterable[bytes]", some))
                for bulk in () if kind is bytes else cast("Iterable[Bulk]", some):
                    self._take_bulk(bulk)

    def _read_lines(self, blocks: Iterable[bytes]) -> None:
        for part in split_lines(blocks, self._limits.message_bytes):
            lines = _whole_last_line(part) if isinstance(part, OpenEnd) else part
            if isinstance(lines, LongLine):
                self._defer(self._too_long(lines, messages.stream_named_in(lines.head)))
            else:
                self._take(lines)

    def _take_bulk(self, bulk: Bulk) -> None:
        loader, count = self._registry.loader(bulk.stream), len(bulk.batch)
        if loader is None:
            self.left_out[bulk.stream] += count
        elif count > 1 and bulk.batch.nbytes > self._limits.message_bytes // 2:
            for half in (bulk.batch[: count // 2], bulk.batch[count // 2 :]):
                self._take_bulk(replace(bulk, batch=half))
        elif loader.is_sorted or bulk.batch.nbytes > self._limits.message_bytes // 2:
            # As a line, a record is routed and measured as any other.
            self._read_lines(as_lines(bulk))
        elif count:
            self.drain()
            rows, plain = sort_bulk(loader, bulk, self.next_sequence)
            self._count(count)
            self._lanes.renew(self._hand_over({loader: rows}, list(plain), self.next_sequence))
            self._tell_progress()

    def _too_long(self, line: LongLine, stream: str | None) -> messages.Unreadable:
        cause = (
            f"a message of {line.length:,} bytes passes the {self._limits.message_bytes:,} of `limits.message_bytes`"
        )
        text = messages.as_text(line.head)
        return messages.Unreadable(cause, text, stream, "limit", truncated=len(line.head) < line.length)

    def _take(self, lines: list[bytes]) -> None:
        if self._registry.has_transforms:
            lines = [transformed_line(line, self._registry.transformer) for line in lines]
        joined = b"\n".join(lines)
        self._bytes += len(joined)
        is_safe, rest, done = self._lanes.is_safe(joined), iter(lines), 0
        while done < len(lines) and not self._sorter.is_used:
            # The hot loop, which runs in C up to the first line that is no clean record.
            decoded: list[Any] = []
            with suppress(ValueError, RecursionError):
                decoded.extend(map(self._lanes.decode if is_safe else self._lanes.decode_checked, rest))
            is_all = len(decoded) == len(lines)
            self._add_clean(decoded, joined if is_all else b"\n".join(lines[done : done + len(decoded)]))
            done += len(decoded) + 1
            if done <= len(lines):
                self._take_plain(lines[done - 1])
        self._sort(rest)
        self._lanes.pack()
        if self._bytes >= DRAIN_BYTES * 4 // 3 or self._lanes.has_many_doubts:
            self.drain()
        self._tell_progress()

    def _sort(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if self._sorter.add_line(line, self.next_sequence):
                self._count(1)
                continue
            try:
                message = self._lanes.decode_checked(line)
            except (ValueError, RecursionError):
                self._take_plain(line)
            else:
                self._add_clean([message], line)

    def _add_clean(self, decoded: list[Any], joined: bytes) -> None:
        if decoded:
            self._lanes.add(decoded, self.next_sequence)
            self._lines.add(self.next_sequence, joined)
            self._count(len(decoded))

    def _count(self, records: int) -> None:
        self.next_sequence += records
        self.records += records

    def _take_plain(self, line: bytes) -> None:
        if messages.is_plain_state(line):  # most are never read, as a later one comes before the next seal
            self._take_state(line)
            return
        message = messages.parse_message(line)
        match message:
            case None:
                pass
            case messages.Unreadable():
                self._defer(message)
            case messages.UnknownType() if message.type not in self._unknown_types and len(self._unknown_types) < 20:
                self._unknown_types.add(message.type)
                self._observer.warning(f"Messages of the unknown type {excerpt(message.type)} are skipped.")
            case messages.State():
                self._take_state(line)
            case messages.Record() | messages.Schema() | messages.ActivateVersion() | messages.Batch():
                if loader := self._registry.loader(message.stream):
                    self._lanes.names.setdefault(loader, message.stream)
                    self._take_for(loader, message)
                elif isinstance(message, messages.Record | messages.Batch):
                    self.left_out[message.stream] += 1

    def _take_for(self, loader: StreamLoader, message: messages.Message) -> None:
        if isinstance(message, messages.Record) and loader.is_sorted:
            self._sorter.add_record(loader, message, self.next_sequence)
            self._count(1)
        elif isinstance(message, messages.Record):
            self._defer(message)
        elif isinstance(message, messages.Batch):
            self._take_batch(message)
        elif isinstance(message, messages.ActivateVersion):
            self.drain()
            loader.activate(message.version)
            self._unsealed |= dict.fromkeys(loader.family)
        elif isinstance(message, messages.Schema) and loader.is_new(message):
            if message.number is None or message.number in loader.schemas or not loader.is_sorted:
                self.drain()
            loader.touch()
            loader.take_schema(message, self.next_sequence)
            self._sorter.is_used |= loader.is_sorted
            self._unsealed[loader] = None
            self._lanes.renew([loader])

    def _defer(self, message: messages.Record | messages.Unreadable) -> None:
        self._plain.append((self.next_sequence, message))
        self._count(1)
        is_large = isinstance(message, messages.Unreadable) and message.truncated
        if is_large or len(self._plain) >= PLAIN_RECORDS:
            self.drain()

    def _take_state(self, line: bytes) -> None:
        self._state = self.next_sequence, line
        due = self._sink.is_checkpoint_due(self.records)
        if due or self._bytes >= DRAIN_BYTES:
            self.drain()
        if due:
            self._sink.checkpoint()
            self._lanes.renew(self._lanes.names)

    def _take_batch(self, batch: messages.Batch) -> None:
        start = b'{"type":"RECORD","stream":' + msgspec.json.encode(batch.stream) + b',"record":'
        for url in batch.manifest:
            blocks = batch_blocks(local_path(url, self._folder), batch.format)
            for part in split_lines(blocks, self._limits.message_bytes):
                lines = part.line if isinstance(part, OpenEnd) else part
                if isinstance(lines, LongLine):
                    self._defer(self._too_long(lines, batch.stream))
                    continue
                wrapped = []
                for line in [lines] if isinstance(lines, bytes) else lines:
                    record = messages.bare_record(line, batch.stream)
                    if isinstance(record, bytes):
                        wrapped.append(start + record + b"}")
                    elif record:
                        self._take(wrapped)
                        wrapped = []
                        self._defer(record)
                self._take(wrapped)

    def drain(self, only_to_state: bool = False) -> None:
        """Hands all that is gathered to the loaders, and seals what came before the last STATE."""
        proved: dict[StreamLoader, pa.Table] = {}
        plain, state, doubtful = self._plain, self._state, []
        for _, lane in self._lanes.by_type.values():
            lane.flush()
        for loader, lane in self._lanes.by_type.values():
            if lane.count:
                proved[loader], numbers = lane.take()
                doubtful += numbers
        plain += ((number, _parsed_again(line)) for number, line in self._lines.numbered(doubtful))
        plain.sort(key=operator.itemgetter(0))
        self._lines, self._bytes, self._plain, self._state = CleanLines(), 0, [], None

        touched: dict[StreamLoader, int] = {}
        if state:
            ends = {loader: _position(rows[SEQUENCE], state[0]) for loader, rows in proved.items()}
            end = bisect_left(plain, state[0], key=operator.itemgetter(0))
            earlier = {loader: rows[: ends[loader]] for loader, rows in proved.items()}
            touched |= self._hand_over(earlier, plain[:end], state[0])
            self._sink.seal(cast("messages.State", messages.parse_message(state[1])), self.take_unsealed())
            proved, plain = {loader: rows[ends[loader] :] for loader, rows in proved.items()}, plain[end:]
        if not only_to_state:
            touched |= self._hand_over(proved, plain, self.next_sequence)
            self._lanes.renew(touched)

    def take_unsealed(self) -> list[StreamLoader]:
        loaders, self._unsealed = list(self._unsealed), {}
        return loaders

    def _hand_over(
        self,
        proved: dict[StreamLoader, pa.Table],
        plain: list[tuple[int, messages.Record | messages.Unreadable]],
        before: int,
    ) -> dict[StreamLoader, int]:
        of_sorter = self._sorter.hand_over(before)
        unreadable, self._sorter.unreadable = self._sorter.unreadable, []
        read = {loader: len(rows) for loader, rows in proved.items() if len(rows)}
        for sequence, message in (*plain, *unreadable):
            loader = self._registry.known_loader(message.stream)
            if loader:
                read[loader] = read.get(loader, 0) + 1
            if isinstance(message, messages.Record):
                assert loader
                loader.add_record(message, sequence)
                continue
            if self._registry.hides_values:
                message = message.without_values()
            violation = Violation(message.reason, (), self._redact(message.cause))
            stream, table = (loader.plan.id, loader.table_name) if loader else (message.stream, None)
            text = self._redact(message.text)
            bad = BadRecord(sequence, "discarded", [violation], text, stream, table, truncated=message.truncated)
            (loader.add_bad if loader else self._sink.add_unreadable_line)(bad)
        for loader, count in read.items():
            loader.stage(proved.get(loader), count)
        for loader, count in (*read.items(), *of_sorter.items()):
            loader.head.seen += count
            loader.head.touch()
            self._unsealed[loader] = None
        return read | of_sorter

    def _tell_progress(self) -> None:
        if (now := time.monotonic()) - self._told_progress >= _PROGRESS_SECONDS:
            self._told_progress = now
            read = Counter({stream: loader.seen for stream, loader in self._registry.loaders.items()})
            read.update({loader.plan.id: lane.count for loader, lane in self._lanes.by_type.values()})
            known = (self._registry.known_loader(message.stream) for _, message in self._plain)
            read.update(loader.plan.id for loader in known if loader)
            self._observer.progress(read)


def _parsed_again(line: bytes) -> messages.Record | messages.Unreadable:
    message = messages.parse_message(line)
    assert isinstance(message, messages.Record | messages.Unreadable)
    return message


def _whole_last_line(end: OpenEnd) -> list[bytes] | LongLine:
    # The head of a long line is a whole message only if nothing was cut off.
    message = messages.parse_message(end.line.head if isinstance(end.line, LongLine) else end.line)
    if isinstance(message, messages.Unreadable) and not message.is_whole:
        raise SourceError(
            "The input is cut: its last line is not a whole message. What came before the last STATE is loaded. "
            "Find out why the tap stopped, and run it again from that state."
        )
    return end.line if isinstance(end.line, LongLine) else [end.line]


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and looking for some slows the reading of nested ones."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _position(sequence: pa.ChunkedArray, number: int) -> int:
    return bisect_left(range(len(sequence)), number, key=lambda row: sequence[row].as_py())
