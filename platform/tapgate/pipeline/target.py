"""Being a Singer target."""

import os
import select
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

from tapgate.core.errors import SourceError
from tapgate.core.report import Observer, RunReport
from tapgate.core.settings import LoadSettings, glob_matches
from tapgate.destinations.base import Destination
from tapgate.pipeline.bookmarks import parse_state
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.run import Run
from tapgate.pipeline.tap_start import TapStart
from tapgate.sources.singer.ending import Ending
from tapgate.sources.singer.reader import MessageReader

_BLOCK_BYTES = 2**17
_PIPE_BYTES = 2**20
_LONGEST_WAIT = 0.5


def load_messages(
    input: BinaryIO,
    destination: Destination,
    source: str,
    settings: LoadSettings,
    observer: Observer,
    acknowledge: Callable[[str], None],
    is_complete: bool = False,
) -> RunReport:
    """`is_complete` says that the tap is known to have ended well."""
    plan = RunPlan(source, destination, settings, observer)
    reader = MessageReader(replace(settings, limits=plan.limits), plan.folder, observer)
    stored = destination.read_source(source)
    ending = Ending(stored.state)
    start = TapStart(plan.selected_streams, stored, parse_state(stored.state), None if is_complete else ending)
    report = Run(plan, stored, start).execute(ending.watching(reader.events(_blocks(input))), acknowledge)
    known = {*report.streams, *(settings.agreed or ())}
    unmet = [stream for stream in settings.streams if stream not in known]
    unmet += [glob for glob in settings.globs if not any(glob_matches(glob, stream) for stream in known)]
    if unmet and not report.error:
        observer.warning(f"No message named {', '.join(map(repr, unmet))}, for which there are settings.")
    return report


def _blocks(input: BinaryIO) -> Iterator[bytes]:
    with suppress(ImportError, AttributeError, OSError):  # only Linux, and only for a pipe
        import fcntl

        fcntl.fcntl(input.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    # Not through stdin's buffer, which select() cannot see into.
    raw = getattr(input, "raw", input)
    try:
        while True:
            # No wait is long, so that the run can stop this thread.
            if raw is not input and not select.select([raw], [], [], _LONGEST_WAIT)[0]:
                yield b""
            elif block := raw.read(_BLOCK_BYTES):
                yield block
            else:
                return
    except OSError as error:
        raise SourceError(f"The input cannot be read: {os.strerror(error.errno or 0)}. Pipe a tap into it.") from None
