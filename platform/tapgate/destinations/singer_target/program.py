"""One run of a Singer target: a load's messages in, their STATE out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from tapgate.core.errors import DestinationError
from tapgate.core.report import Observer
from tapgate.processes.process import Process
from tapgate.processes.program import Program
from tapgate.schema.values import encode_json

_MARK = "tapgate_load"
_OVERLAP_BYTES = 256  # the echo may be cut between two blocks


@dataclass(frozen=True)
class Target(Program):
    role = "target"
    error = DestinationError

    def send(self, messages: Iterable[bytes], load_id: str, observer: Observer) -> None:
        """Send the messages, and fail unless the target echoes the state that follows them and ends well.

        Many targets store nothing until their input ends, so each load has a process of its own. The state is a mark of
        the load, not the tap's: that may be the same as last time, or none, and may hold secrets.
        """
        state = encode_json({"type": "STATE", "value": {"bookmarks": {}, _MARK: load_id}}) + b"\n"
        echo = re.compile(rf'"{_MARK}"\s*:\s*"{re.escape(load_id)}"'.encode())
        echoed, seen = False, b""
        with self.started(observer, {}, fed=True) as (process, _):
            for block in process.blocks(self.stall_seconds, chain(messages, [state])):
                seen = seen[-_OVERLAP_BYTES:] + block
                echoed = echoed or bool(echo.search(seen))
        if process.failure or not echoed:
            cause, next_step = self._failure(process)
            raise DestinationError(
                f"The target `{self.name}` {cause}.{process.log.last_words()}\n{next_step} Nothing is lost: "
                "this load's state was not committed, so the next run sends its records again."
            )

    def _failure(self, process: Process) -> tuple[str, str]:
        if process.stalled:
            return (
                f"stalled: it took no input and wrote nothing to stdout for {self.stall_seconds:g} seconds, "
                "so it was stopped",
                "Check that its destination answers, or raise `target.stall_seconds` if it needs longer.",
            )
        if process.failure:
            mend = "Correct what the target reports, which is often in the destination's `config`, and run again."
            return process.failure, self.usual_next_step(process) or mend
        return (
            "ended without echoing the STATE that it was sent, so it is not known to have stored the records",
            "Use a target that reads all its input and prints each state's value on stdout once it has stored them.",
        )
