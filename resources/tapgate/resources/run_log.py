"""Carry what a run says, and why it failed, into Dagster's log."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn, Self

import dagster as dg

from tapgate.core.errors import ConfigError, ContractError, TapgateError
from tapgate.core.progress import Forecast
from tapgate.core.report import Observer

_FLUSH_SECONDS = 0.5
_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 1, 15
_EVENT_CHARACTERS = 40_000  # Dagster's UI cuts longer ones


# Carry what a run says into Dagster's log.


class RunLog(Observer):
    """Lines are gathered into few events, since each costs milliseconds and some taps print a line for every record."""

    def __init__(self, log: logging.Logger, also: Observer | None = None) -> None:
        self._log = log
        self._also = also or Observer()
        self._lines: list[str] = []
        self._characters = 0
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._flusher = threading.Thread(target=self._flush_often, name="tapgate-run-log", daemon=True)
        self._forecast = Forecast()
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def __enter__(self) -> Self:
        self._flusher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._flusher.join()
        self._flush()

    def info(self, message: str) -> None:
        self._also.info(message)
        self._add(message)

    def warning(self, message: str) -> None:
        self._also.warning(message)
        with self._lock:
            self._flush()
            self._log.warning(message)

    def expect(self, rows: Mapping[str, int]) -> None:
        self._also.expect(rows)
        if not self._forecast.expected:
            self._next_progress = time.monotonic() + _FIRST_PROGRESS_SECONDS
        self._forecast.expect(rows)

    def progress(self, read: Mapping[str, int]) -> None:
        self._also.progress(read)
        self._forecast.note(read)
        if time.monotonic() < self._next_progress:
            return
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        if forecast := self._forecast.text():
            self._add(f"Snapshot: {forecast}")
        if counts := [f"{stream} {count:,}" for stream, count in read.items() if count]:
            self._add(f"Records read: {', '.join(counts)}")

    def _add(self, line: str) -> None:
        with self._lock:
            if self._characters + len(line) > _EVENT_CHARACTERS:
                self._flush()
            self._lines.append(line)
            self._characters += len(line) + 1

    def _flush(self) -> None:
        with self._lock:
            lines, self._lines, self._characters = self._lines, [], 0
            if lines:
                self._log.info("\n".join(lines))

    def _flush_often(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self._flush()


# Expected failures, as Dagster should show them.


def fail(error: TapgateError) -> NoReturn:
    """Fail the step with the message, and without the trace of where the engine raised it."""
    failure = dg.Failure(str(error), allow_retries=not isinstance(error, ConfigError | ContractError))
    try:
        raise failure from None
    finally:
        failure.__context__ = None  # Dagster would print it even when suppressed


@contextmanager
def expected_failures() -> Iterator[None]:
    try:
        yield
    except TapgateError as error:
        fail(error)
