"""What a command shows on stderr while it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tapgate.cli.text import say
from tapgate.core.report import Observer


class Warnings(Observer):
    def warning(self, message: str) -> None:
        say(f"Warning: {message}", sys.stderr)


@contextmanager
def watching(title: str) -> Iterator[Observer]:
    """Yield an observer that prints warnings and, on a terminal, live counts."""
    if not sys.stderr.isatty():
        yield Warnings()
        return
    from tapgate.cli.live import LiveProgress

    with LiveProgress(title) as progress:
        yield progress
