"""A child's stderr, passed to the observer in redacted batches that stay few and small however much it writes."""

import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from tapgate.core.report import Observer

LINES_PER_BATCH = 200  # of each level
SHOWN_CHARACTERS = 2_000
_KEPT_BYTES = 64 * 1024  # far more than is shown, so that a secret is masked before the line is cut
_TAIL_LINES = 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30
_DRAIN_SECONDS = 2

_WARNING_WORDS = (b"WARN", b"ERROR", b"CRITICAL", b"FATAL", b"Traceback", b"Error", b"Warning", b"error", b"warning")
_LEVEL = re.compile(
    rb"\b(?:(?P<calm>INFO|DEBUG)|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\b|^Traceback |^(?:error|warning):"
    rb'|(?:Error|Warning): |"level": ?"(?:warning|error|critical)"'
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class StderrLog:
    """One thread drains the pipe and another calls the observer, so a slow observer never holds up the child."""

    def __init__(self, observer: Observer, redact: Callable[[str], str], role: str) -> None:
        self._role = role
        self._observer = observer
        self._redact = redact
        self._lock = threading.Lock()
        self._infos: list[bytes] = []
        self._warnings: list[bytes] = []
        self._left_out = 0
        self._in_warning = False
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._finished = threading.Event()

    def follow(self, pipe: IO[bytes]) -> None:
        self._drainer = threading.Thread(target=self._drain, args=(pipe,), name="child-stderr", daemon=True)
        self._reporter = threading.Thread(target=self._report_until_finished, name="child-log", daemon=True)
        self._drainer.start()
        self._reporter.start()

    def finish(self) -> None:
        self._drainer.join(_DRAIN_SECONDS)
        self._finished.set()
        self._reporter.join()
        self._report()

    def tail(self) -> list[str]:
        with self._lock:
            lines = list(self._tail)
        return [self._shown(line) for line in lines]

    def last_words(self) -> str:
        """Quote the end of the log, to follow a sentence about the child's failure."""
        tail = self.tail()
        return " Its last log lines:" + "".join(f"\n  {line}" for line in tail) if tail else ""

    def _drain(self, pipe: IO[bytes]) -> None:
        unfinished = b""
        with pipe:
            while block := os.read(pipe.fileno(), _KEPT_BYTES):
                data = unfinished + block
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                unfinished = data[end : end + _KEPT_BYTES]
                self._take(data[:end])
        self._take(unfinished)

    def _take(self, data: bytes) -> None:
        lines = list(filter(bytes.strip, data.splitlines()))
        with self._lock:
            self._tail.extend(lines[-_TAIL_LINES:])
            if len(self._infos) == LINES_PER_BATCH and (
                len(self._warnings) == LINES_PER_BATCH or not any(word in data for word in _WARNING_WORDS)
            ):
                self._left_out += len(lines)  # a flood is only counted
                return
            for line in lines:
                if level := _LEVEL.search(line, 0, 160):
                    self._in_warning = not level["calm"]
                elif not line[:1].isspace():  # indented lines, as in a traceback, go with the line above
                    self._in_warning = False
                batch = self._warnings if self._in_warning else self._infos
                if len(batch) < LINES_PER_BATCH:
                    batch.append(line)
                else:
                    self._left_out += 1

    def _report_until_finished(self) -> None:
        started = time.monotonic()
        # Batches grow rarer as the run goes on, so a run of hours writes a few thousand events at most.
        while not self._finished.wait(min(max((time.monotonic() - started) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
            self._report()

    def _report(self) -> None:
        with self._lock:
            infos, warnings, left_out = self._infos, self._warnings, self._left_out
            self._infos, self._warnings, self._left_out = [], [], 0
        notes = [f"({left_out:,} more lines of the {self._role}'s log are left out)"] if left_out else []
        if infos or notes:
            self._observer.info("\n".join([*map(self._shown, infos), *notes]))
        if warnings:
            self._observer.warning("\n".join(map(self._shown, warnings)))

    def _shown(self, line: bytes) -> str:
        text = _COLOUR.sub("", line.decode(errors="replace"))
        text = _CONTROL.sub(" ", self._redact(_metric_in_words(text) or text)).rstrip()
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}… (cut)"


def _metric_in_words(line: str) -> str | None:
    _, marker, payload = line.partition("METRIC: ")
    point: Any = None
    try:
        if line.startswith("{") and '"metric_info"' in line:  # the SDK's structured log
            point = json.loads(line)["metric_info"]
        elif marker:
            point = json.loads(payload)
        unit = " s" if "timer" in (point.get("type"), point.get("metric_type")) else ""
        value = round(point["value"], 3)
        tags = ", ".join(f"{key}={tag}" for key, tag in (point.get("tags") or {}).items() if tag not in (None, {}))
        words = f"Metric {point['metric']}: {value:,}{unit}" + (f" ({tags})" if tags else "")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return words.encode(errors="replace").decode()
