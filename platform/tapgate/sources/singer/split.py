"""Several processes of one tap, each with its own streams, that feed one run."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from tapgate.core.report import Observer
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.catalog import Catalog
from tapgate.singer.messages import split_lines
from tapgate.sources.base import Reading, Request
from tapgate.sources.singer.merging import Merger, Part
from tapgate.sources.singer.reader import MessageReader
from tapgate.sources.singer.shares import Shares, deal
from tapgate.sources.singer.tap import Tap, TapReading, TapRun

_WAIT_SECONDS = 0.2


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
