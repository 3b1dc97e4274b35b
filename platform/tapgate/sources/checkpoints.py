"""When a source that gathers records should send them with a checkpoint."""

import time

from tapgate.core.settings import CheckpointSettings


class CheckpointClock:
    """Counts as the run does, so that a checkpoint comes where the run would commit."""

    def __init__(self, every: CheckpointSettings) -> None:
        self._every = every
        self._records, self._time = 0, time.monotonic()

    def is_due(self, records: int) -> bool:
        """Take the number of records so far. A yes starts the count again."""
        now = time.monotonic()
        if records - self._records < self._every.rows and now - self._time < self._every.seconds:
            return False
        self._records, self._time = records, now
        return True
