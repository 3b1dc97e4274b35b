"""Waiting for the server: a query may take any time, but a server that is silent may not."""

import io
import select
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tapgate.core.report import Observer
from tapgate.sources.database.base import DatabaseSettings

_ASK_SECONDS = 5  # before the first question about a wait, and for the answer to one
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 10, 60
_CLOSING_SECONDS = 2
_HURRY_SECONDS = 30


@dataclass
class Patience:
    """How long the connections of one session wait, and whom they tell of it."""

    seconds: float = DatabaseSettings.timeout_seconds
    observer: Observer = field(default_factory=Observer)
    _hurried_until: float = 0

    @property
    def limit(self) -> float:
        """Give the seconds for which the server may be silent now."""
        return min(self.seconds, _CLOSING_SECONDS) if self.is_hurried else self.seconds

    @property
    def is_hurried(self) -> bool:
        return time.monotonic() < self._hurried_until

    def hurry(self) -> None:
        """Cut the next waits short, as the run is ending."""
        self._hurried_until = time.monotonic() + _HURRY_SECONDS


class Activity(NamedTuple):
    """What the server says, through another connection, of the one that is waited for."""

    is_working: bool
    text: str
    is_held_up: bool = True


class WatchedSocket(io.RawIOBase):
    """Reads a socket that does not block. `ask` is given the seconds that it may take."""

    def __init__(self, sock: socket.socket, label: str, patience: Patience, ask: Callable[[float], Activity]) -> None:
        self._sock, self._label, self._patience, self._ask = sock, label, patience, ask
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            try:
                return self._sock.recv_into(buffer)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                self._wait()

    def _wait(self) -> None:
        began = asked = heard = time.monotonic()
        patience = self._patience
        notice_at = began + min(_FIRST_NOTICE_SECONDS, patience.seconds)
        while not self._poll.poll(250):
            # Ask ever more seldom, as a server blocks a host that leaves many connections unfinished.
            pause = min(max(_ASK_SECONDS, asked - began), _NOTICE_SECONDS, patience.limit / 2)
            if time.monotonic() < min(asked + pause, heard + patience.limit):
                continue
            activity = self._ask(min(_ASK_SECONDS, patience.limit))
            asked = time.monotonic()
            if self._poll.poll(0):
                return
            if activity.is_working:
                heard = asked
            elif asked - heard >= patience.limit:
                patience.hurry()  # or each of the other connections would wait as long again
                raise TimeoutError(
                    f"it has sent nothing for {asked - began:.0f} s, past `timeout_seconds`, and {activity.text}"
                )
            if asked >= notice_at:
                notice_at = asked + _NOTICE_SECONDS
                tell = patience.observer.warning if activity.is_held_up else patience.observer.info
                end = "" if activity.is_working else f" Giving up after {patience.seconds:g} s (`timeout_seconds`)."
                tell(f"{self._label}: waiting for {asked - began:.0f} s: {activity.text}.{end}")
