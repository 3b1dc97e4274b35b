"""Taking turns between a snapshot and a followed log, so that a long snapshot holds up no other stream's changes."""

import time
from collections.abc import Callable
from contextlib import closing

from tapgate.core.events import ChangeBatch, Checkpoint, SnapshotEnd, SnapshotStart
from tapgate.sources.database.context import Events

_TURN_SECONDS = 0.5


def in_turns(snapshot: Events, log: Events, is_taken: Callable[[], bool]) -> Events:
    """Give all of the snapshot, and now and then the log up to its end. The snapshot gets at least half of the time."""
    due, copied = time.monotonic() + _TURN_SECONDS, None
    with closing(snapshot), closing(log):
        for event in snapshot:
            yield event
            if isinstance(event, SnapshotStart | SnapshotEnd):
                copied = event.stream if isinstance(event, SnapshotStart) else None
            # The log's checkpoints would commit any other rows without their bookmark.
            if not (isinstance(event, ChangeBatch) and event.stream == copied):
                continue
            while not is_taken():  # or the changes would queue behind all that was read ahead
                time.sleep(0.01)
            if (began := time.monotonic()) >= due:
                yield from _until_caught_up(log)
                due = time.monotonic() + max(_TURN_SECONDS, time.monotonic() - began)


def _until_caught_up(log: Events) -> Events:
    for event in log:
        yield event
        if isinstance(event, Checkpoint) and event.is_caught_up:
            return
