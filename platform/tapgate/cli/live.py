"""Live counts on a terminal."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tapgate.cli.terminal import counted, lines, one_line, table
from tapgate.core.progress import Forecast
from tapgate.core.report import Observer

_STREAMS_SHOWN = 8


class LiveProgress(Observer):
    def __init__(self, title: str) -> None:
        self._title = one_line(title)
        self._started = time.monotonic()
        self._forecast = Forecast()
        self._latest = ""
        self._spinner = Spinner("dots")
        # stdout may carry state lines, which must reach their reader untouched.
        self._live = Live(
            console=Console(stderr=True), get_renderable=self._render, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def info(self, message: str) -> None:
        self._latest = one_line(message[:300])

    def warning(self, message: str) -> None:
        self._live.console.print(Text(f"Warning: {lines(message)}", style="yellow"), soft_wrap=True)

    def expect(self, rows: Mapping[str, int]) -> None:
        self._forecast.expect(rows)

    def progress(self, read: Mapping[str, int]) -> None:
        self._forecast.note(read)

    def _render(self) -> Group:
        read = {stream: count for stream, count in self._forecast.read.items() if count}
        total = f": {counted(sum(read.values()), 'record')} read" if read else ""
        if forecast := self._forecast.text():
            total = f": {forecast}"
        self._spinner.update(text=Text(f"{self._title}{total} ({time.monotonic() - self._started:.0f} s)"))
        rows = [[stream, f"{count:,}"] for stream, count in list(read.items())[-_STREAMS_SHOWN:]]
        details = [Text(f"  {line}", no_wrap=True) for line in table(rows)]
        return Group(self._spinner, *details, Text(f"  {self._latest}", "dim", no_wrap=True, overflow="ellipsis"))
