"""Several processes of one tap, each with its own streams, that feed one run."""

import queue
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.events import Record, StreamSchema, Unreadable
from tapgate.core.report import Observer
from tapgate.schema.values import dump_json, excerpt, parse_json
from tapgate.singer import messages
from tapgate.singer.catalog import Catalog
from tapgate.singer.messages import LongLine, OpenEnd, bookmarks_of, split_lines, without_bookmarks
from tapgate.singer.selection import Selection
from tapgate.sources.base import Reading, Request
from tapgate.sources.singer.reader import MessageReader
from tapgate.sources.singer.tap import Tap, TapReading, TapRun

_WAIT_SECONDS = 0.2


# Past this a process's lines go out early, and checkpoints wait for it. Not to disk: masks have yet to see them.
HELD_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**17

Part = list[bytes] | LongLine | OpenEnd


_NOT_A_POSITION = ("bookmarks", "currently_syncing")


# Which tap process has which streams, and so which part of the state.


def deal(selection: Selection, streams: Collection[str], processes: int) -> list[list[str]]:
    """The streams of each process, as even in number as those that belong together allow."""
    families = {id: frozenset([id]) for id in selection.catalog.streams}
    for bound in _bound_together(selection):
        family = frozenset[str]().union(*(families[id] for id in bound))
        families.update(dict.fromkeys(family, family))
    wanted = [[id for id in streams if id in family] for family in dict.fromkeys(families[id] for id in streams)]
    shares: list[list[str]] = [[] for _ in range(min(processes, len(wanted)))]
    for ids in sorted(wanted, key=len, reverse=True):
        min(shares, key=len).extend(ids)
    return shares


def _bound_together(selection: Selection) -> Iterator[Collection[str]]:
    catalog = selection.catalog
    yield [id for id, stream in selection.streams.items() if stream.replication == "log_based"]
    yield from catalog.aliases().values()  # a bookmark under such a name may be any one's
    yield from catalog.parents.items()


class Shares:
    """Processes go by their number. Whatever shows that the tap's streams are not independent is refused."""

    def __init__(self, selection: Selection, shares: list[list[str]], start: Any, where: str) -> None:
        self._where = where
        self._start = start or {}
        if (bookmarks := bookmarks_of(start)) is None:
            self._refuse("the stored state is not kept by stream (under `bookmarks`)")
        self._owners = {id: number for number, ids in enumerate(shares) for id in ids}
        aliases = selection.catalog.aliases()
        for name, ids in aliases.items():
            for id in self._owners.keys() & ids:
                self._owners.setdefault(name, self._owners[id])
        self._known = {*selection.catalog.streams, *aliases}
        self._rules_out = selection.rules_out
        self._first = bookmarks
        self._merged = dict(bookmarks)

    def state_for(self, process: int, state: Any) -> Any:
        """Without the others' bookmarks: a child stream that went by its parent's would skip what it has not read."""
        bookmarks = bookmarks_of(state)
        if not bookmarks:
            return state
        names = [*bookmarks, *self._owners]  # `currently_syncing` may name a stream that has no bookmark
        return without_bookmarks(state, {name for name in names if self._bookmark_owner(name) not in (None, process)})

    def is_anothers(self, process: int, stream: str) -> bool:
        return self._owners.get(stream, process) != process

    def check_sender(self, process: int, stream: str) -> None:
        """A stream that the catalog lacks belongs to the first process that sends its records."""
        if stream not in self._known and not self._rules_out(stream):
            self._owners.setdefault(stream, process)
        if self.is_anothers(process, stream):
            self._refuse(f"the tap sends records of {excerpt(stream)} in a process that did not select them")

    def merge(self, process: int, state: Any) -> dict[str, Any]:
        """The whole state, with that process's part replaced by what it has sent."""
        if (sent := bookmarks_of(state)) is None:
            self._refuse("the tap's state is not kept by stream (under `bookmarks`)")
        for key, value in (state or {}).items():
            if key not in _NOT_A_POSITION and value != self._start.get(key):
                self._refuse(f"the tap keeps {excerpt(key)} in its state outside `bookmarks`")
        owners = {name: self._bookmark_owner(name) for name in (*self._merged, *sent)}
        for name, mark in sent.items():
            is_nobodys = owners[name] is None and name not in self._known and not self._rules_out(name)
            if is_nobodys and mark != self._first.get(name) and mark not in (None, {}):
                self._refuse(f"the tap's bookmark {excerpt(name)} names no stream")
        self._merged = {name: mark for name, mark in self._merged.items() if owners[name] != process}
        self._merged |= {name: mark for name, mark in sent.items() if owners[name] == process}
        rest = {key: value for key, value in self._start.items() if key not in _NOT_A_POSITION}
        return {**rest, "bookmarks": self._merged}

    def _bookmark_owner(self, name: str) -> int | None:
        if name in self._owners or name in self._known:
            return self._owners.get(name)
        # Taps bookmark `shop-public-orders` for a stream that they call `public-orders`.
        endings = (name[place + 1 :] for place, character in enumerate(name) if character in "-.")
        return next((self._owners.get(ending) for ending in endings if ending in self._known), None)

    def _refuse(self, cause: str) -> NoReturn:
        raise ConfigError(f"{self._where}: {cause}, so its streams cannot be read apart. Remove `processes`.")


# Several processes of one tap, each with its own streams, that feed one run.


@dataclass(frozen=True)
class SplitTap:
    tap: Tap
    processes: int
    where: str  # of the setting

    @property
    def folder(self) -> Path:
        return self.tap.folder

    @property
    def work_folder(self) -> Path:
        return self.tap.work_folder

    @property
    def identity(self) -> object:
        return self.tap.identity

    def redact(self, text: str) -> str:
        return self.tap.redact(text)

    def discover(self, observer: Observer) -> Catalog:
        return self.tap.discover(observer)

    @contextmanager
    def read(self, request: Request, observer: Observer) -> Iterator[Reading]:
        dealt = deal(request.selection, request.streams, self.processes)
        if len(dealt) < 2:
            with self.tap.read(request, observer) as run:
                yield run
            return
        start = None if request.state is None else parse_json(request.state)
        shares = Shares(request.selection, dealt, start, self.where)
        with ExitStack() as stack:
            runs = []
            for number, streams in enumerate(dealt):
                observer.info(f"Tap process {number + 1} of {len(dealt)} reads {', '.join(streams)}.")
                state = None if start is None else dump_json(shares.state_for(number, start))
                runs.append(
                    stack.enter_context(self.tap.start(replace(request, streams=streams, state=state), observer))
                )
            reading = _SplitRun(runs, shares, request.settings.limits.message_bytes)
            stack.callback(reading.stop)
            yield TapReading(reading, MessageReader(request.settings, self.folder, observer, request.wants))


class _SplitRun:
    """A thread for each process cuts its output into lines, and times its silence as if it ran alone."""

    def __init__(self, runs: Sequence[TapRun], shares: Shares, message_bytes: int) -> None:
        self._runs = runs
        self._shares = shares
        self._message_bytes = message_bytes
        self._arrived: queue.Queue[tuple[int, Part | Exception | None]] = queue.Queue(2 * len(runs))
        self._is_stopped = False
        self._threads = [
            threading.Thread(target=self._follow, args=[number], name="tapgate-tap", daemon=True)
            for number in range(len(runs))
        ]
        for thread in self._threads:
            thread.start()

    def blocks(self) -> Iterator[bytes]:
        merger, running = Merger(self._shares, len(self._runs)), len(self._runs)
        while running:
            try:
                process, part = self._arrived.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                process, part = 0, []
            if isinstance(part, Exception):
                raise part
            if part is None:
                running -= 1
            else:
                yield from merger.take(process, part)
            yield b""  # lines may be held for long, and the run must be able to stop meanwhile
        yield from merger.finish()

    def acknowledge(self, state: str) -> None:
        whole = parse_json(state)
        for process, run in enumerate(self._runs):
            run.acknowledge(dump_json(self._shares.state_for(process, whole)))

    def stop(self) -> None:
        """Before the processes' pipes are closed."""
        self._is_stopped = True
        for thread in self._threads:
            thread.join()

    def _follow(self, process: int) -> None:
        blocks = takewhile(lambda _: not self._is_stopped, self._runs[process].blocks())
        try:
            for part in split_lines(blocks, self._message_bytes):
                self._hand_over(process, part)
        except Exception as error:  # raised by `blocks`, after what came before it
            self._hand_over(process, error)
        else:
            self._hand_over(process, None)

    def _hand_over(self, process: int, part: Part | Exception | None) -> None:
        while not self._is_stopped:
            with suppress(queue.Full):
                self._arrived.put((process, part), timeout=_WAIT_SECONDS)
                return


# The output of several tap processes as that of one.
#
# A run commits all that came before a STATE. So each process's lines are held until its own next STATE, and a STATE
# goes out only while every line before it has its bookmark in it. Otherwise a failed run would store records that the
# next one reads again.


class _Envelope(msgspec.Struct, gc=False):
    type: str
    stream: str = ""


_decode = msgspec.json.Decoder(_Envelope).decode


class Merger:
    def __init__(self, shares: Shares, processes: int) -> None:
        self._shares = shares
        self._held: list[list[bytes | LongLine]] = [[] for _ in range(processes)]
        self._held_bytes = [0] * processes
        self._own_streams: list[set[str]] = [set() for _ in range(processes)]
        self._ahead: set[int] = set()  # the processes with lines that went out before their STATE
        self._state: dict[str, Any] | None = None  # merged, and not sent yet

    def take(self, process: int, part: Part) -> Iterator[bytes]:
        lines = _ended(part) if isinstance(part, OpenEnd) else part
        if isinstance(lines, LongLine):
            self._held[process].append(lines)
            self._held_bytes[process] += len(lines.head)
        else:
            yield from self._take_lines(process, lines)
        if process in self._ahead or self._held_bytes[process] > HELD_BYTES:
            if self._held[process]:
                self._ahead.add(process)
            yield from self._release(process)

    def finish(self) -> Iterator[bytes]:
        """Once every process has ended well."""
        for process in range(len(self._held)):
            yield from self._release(process)
        yield from self._state_line()

    def _take_lines(self, process: int, lines: list[bytes]) -> Iterator[bytes]:
        held, own = self._held[process], self._own_streams[process]
        for line in lines:
            try:
                envelope = _decode(line)
                is_plain_record = envelope.type == "RECORD" and envelope.stream in own
            except (ValueError, RecursionError):
                is_plain_record = False
            match None if is_plain_record else messages.parse_message(line):
                case None:
                    pass
                case messages.State(value):
                    self._state = self._shares.merge(process, value)
                    yield from self._release(process)
                    self._ahead.discard(process)
                    if not self._ahead:
                        yield from self._state_line()
                    continue
                case StreamSchema(stream) | messages.ActivateVersion(stream):
                    if self._shares.is_anothers(process, stream):  # some taps declare what is not selected too
                        continue
                case Record(stream) | messages.Batch(stream):
                    self._shares.check_sender(process, stream)
                    own.add(stream)
            held.append(line)
            self._held_bytes[process] += len(line)

    def _release(self, process: int) -> Iterator[bytes]:
        block: list[bytes] = []
        size = 0
        for line in self._held[process]:
            if isinstance(line, LongLine):
                yield b"".join(block)
                block, size = [], 0
                yield from _as_long(line)
                continue
            block.append(line)
            if (size := size + len(line)) >= _BLOCK_BYTES:
                yield b"".join(block)
                block, size = [], 0
        yield b"".join(block)
        self._held[process].clear()
        self._held_bytes[process] = 0

    def _state_line(self) -> Iterator[bytes]:
        if self._state is not None:
            state, self._state = self._state, None
            yield messages.message_line("STATE", value=state)


def _ended(end: OpenEnd) -> list[bytes] | LongLine:
    """With its newline, or the next process's first line would be joined to it."""
    message = messages.parse_message(end.line.head if isinstance(end.line, LongLine) else end.line)
    if isinstance(message, Unreadable) and not message.is_whole:
        raise SourceError(
            "The output of a tap process is cut: its last line is not a whole message. "
            "What came before the last STATE is loaded. Find out why the tap stopped, and run it again."
        )
    return end.line if isinstance(end.line, LongLine) else [end.line + b"\n"]


def _as_long(line: LongLine) -> Iterator[bytes]:
    """Its start and its length, which is all that the run keeps of a line past the limit."""
    head = line.head.removesuffix(b"\n")
    yield head
    for sent in range(len(head), line.length, _BLOCK_BYTES):
        yield b" " * min(_BLOCK_BYTES, line.length - sent)
    yield b"\n"
