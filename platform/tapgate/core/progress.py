"""How far a snapshot has come, from the rows that its source expects to send."""

import time
from collections.abc import Callable, Mapping


class Forecast:
    """`expect` may be called on the source's thread, while the run's calls `note`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.expected: dict[str, int] = {}
        self.read: Mapping[str, int] = {}
        self._clock = clock
        self._first: tuple[float, int] | None = None  # the time and the count at which rows began to come

    def expect(self, rows: Mapping[str, int]) -> None:
        self.expected = {**self.expected, **rows}

    def note(self, read: Mapping[str, int]) -> None:
        self.read = dict(read)
        done, total = self._counts()
        if done == total or (self._first and done < self._first[1]):  # as after a retry
            self._first = None
        elif done and self._first is None:
            self._first = (self._clock(), done)

    def text(self) -> str | None:
        """Give None where no more rows are expected."""
        done, total = self._counts()
        if done == total:
            return None
        text = f"{done:,} of about {total:,} rows ({100 * done // total}%)"
        if (first := self._first) and done > first[1]:
            text += f", about {_duration((total - done) * (self._clock() - first[0]) / (done - first[1]))} left"
        return text

    def _counts(self) -> tuple[int, int]:
        expected, read = self.expected, self.read
        done = sum(read.get(stream, 0) for stream in expected)
        return done, sum(max(rows, read.get(stream, 0)) for stream, rows in expected.items())


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
