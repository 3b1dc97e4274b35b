"""Stand between Tapgate and a tap or target, so that nothing it started outlives the run, even after a `kill -9`.

Run as a script in a session of its own: `warden.py SOCKET_FD PRIVATE_FOLDER COMMAND...`. It starts the command at a `+`
from the socket, and writes back `exit CODE` or `errno NUMBER`. Any other byte means stop, and so does Tapgate's death.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

_GRACE_SECONDS = 3
_PR_SET_CHILD_SUBREAPER = 36


def main(lifeline: int, private_folder: str, command: list[str]) -> None:
    parent = os.getppid()
    os.set_inheritable(lifeline, False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the child would inherit
    if sys.platform == "linux":  # adopt orphans, to reach those that left the process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    reaper = _start(command, lifeline) if _next_word(lifeline, parent) == b"+" else None
    if reaper:
        _next_word(lifeline, parent)
    # Also when asked to stop: Tapgate may yet be killed in its last commit, with nobody left to remove the secrets.
    shutil.rmtree(private_folder, ignore_errors=True)
    if reaper:
        _end_descendants(reaper)


def _start(command: list[str], lifeline: int) -> threading.Thread | None:
    try:
        child = os.posix_spawn(command[0], command, os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        _report(lifeline, f"errno {error.errno}")
        return None
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):  # the pipes must end when the child closes them
        os.dup2(nowhere, descriptor)
    reaper = threading.Thread(target=_reap, args=(child, lifeline), daemon=True)
    reaper.start()
    return reaper


def _report(lifeline: int, message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(lifeline, message.encode())


def _reap(child: int, lifeline: int) -> None:
    """Collect ended children until none is left."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == child:
                _report(lifeline, f"exit {os.waitstatus_to_exitcode(status)}")


def _next_word(lifeline: int, parent: int) -> bytes:
    """Wait for Tapgate's next word, which is empty at its death."""
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    while os.getppid() == parent:  # a fork of Tapgate may hold the socket open
        if poller.poll(1000):
            with contextlib.suppress(OSError):
                return os.read(lifeline, 1)
            break
    return b""


def _end_descendants(reaper: threading.Thread) -> None:
    """End every process below this one.

    Each death hands us that process's children, so they are looked for again and again.
    """
    os.killpg(0, signal.SIGTERM)
    for number in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[int] = set()
        deadline = time.monotonic() + _GRACE_SECONDS
        while reaper.is_alive() and time.monotonic() < deadline:
            for pid in _children() - signalled:
                signalled.add(pid)
                with contextlib.suppress(OSError):
                    if number == signal.SIGKILL or os.getpgid(pid) != os.getpgrp():  # the group has had its SIGTERM
                        os.kill(pid, number)
            reaper.join(0.02)
    os.killpg(0, signal.SIGKILL)


def _children() -> set[int]:
    """List this process's children, which only Linux can."""
    children: set[int] = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children.update(map(int, listing.read_text().split()))
    return children


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
