"""A child process under a warden, whose output is read in blocks and whose silence is timed."""

import contextlib
import fcntl
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from tapgate.processes.log import StderrLog
from tapgate.processes.private_folder import cannot_write, write_private

BLOCK_BYTES = 128 * 1024
_PIPE_BYTES = 1024 * 1024
_LINGER_SECONDS = 2  # how long to wait for output that the process's children still write after its exit
_WARDEN_SECONDS = 10
_LONGEST_WAIT = 0.5  # then an empty block lets the reader stop
_START, _STOP = b"+", b"."
_WARDEN = Path(__file__).with_name("warden.py")


class Process:
    """A context manager. On leaving it, the process, all that it started and its private folder are gone.

    `files` are written only once the warden is there to remove them, whatever becomes of this process.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        private_folder: Path,
        files: Mapping[Path, str],
        log: StderrLog,
        fed: bool = False,
    ) -> None:
        self.log = log
        self._files = files
        self.stalled = False
        self._exit_code: int | None = None
        self._start_error: str | None = None
        self._lifeline, wardens_end = socket.socketpair()
        with wardens_end:
            self._warden = subprocess.Popen(
                [sys.executable, "-I", "-S", _WARDEN, str(wardens_end.fileno()), private_folder, *command],
                cwd=cwd,
                env=env,
                stdin=subprocess.PIPE if fed else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[wardens_end.fileno()],
                start_new_session=True,
            )
        assert self._warden.stdout and self._warden.stderr
        self._stdout = self._warden.stdout
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # the system may allow less
                fcntl.fcntl(self._stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        log.follow(self._warden.stderr)

    def __enter__(self) -> Self:
        try:
            for path, text in self._files.items():
                write_private(path, text)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise cannot_write(error) from None
            raise
        with contextlib.suppress(OSError):  # a dead warden shows in `failure`
            self._lifeline.send(_START)
        return self

    def __exit__(self, *_: object) -> None:
        self._stdout.close()  # frees a process that is blocked on a write
        self._stop()
        self._lifeline.close()
        if self._warden.stdin:  # only now: the end of input would tell a target that it has the whole load
            self._warden.stdin.close()

    def blocks(self, stall_seconds: float, feed: Iterable[bytes] = ()) -> Iterator[bytes]:
        """Yield all of stdout, while `feed` goes to stdin.

        Taking input is no silence, and only time spent waiting here counts as such, so a slow consumer causes no stall.
        """
        stdout, stdin = self._stdout.fileno(), self._warden.stdin
        feeding = self._feeding(stdin.fileno(), feed) if stdin else iter(())
        running = True
        patience = stall_seconds
        with selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            selector.register(self._lifeline, selectors.EVENT_READ)
            if stdin:
                selector.register(stdin, selectors.EVENT_WRITE)
            while selector.get_map():
                started = time.monotonic()
                ready = [key.fd for key, _ in selector.select(min(patience, _LONGEST_WAIT))]
                patience -= time.monotonic() - started
                if running and self._lifeline.fileno() in ready:
                    self._read_outcome()
                    selector.unregister(self._lifeline)
                    running, patience = False, _LINGER_SECONDS
                if stdin and stdin.fileno() in ready:
                    patience = stall_seconds if running else patience
                    if not (running and next(feeding, False)):
                        selector.unregister(stdin)
                        stdin.close()
                        stdin = None
                if stdout in ready:
                    if block := os.read(stdout, BLOCK_BYTES):
                        patience = stall_seconds if running else patience
                        yield block
                    else:
                        selector.unregister(stdout)
                elif patience <= 0:
                    self.stalled = running
                    break
                else:
                    yield b""
        self._stop()

    @property
    def failure(self) -> str | None:
        """Say how the process ended, if not well. This is known once `blocks` is exhausted."""
        if self.stalled:
            return "stalled"
        if self._start_error is not None:
            return f"could not be started ({self._start_error})"
        if self._exit_code is None:
            return "was killed"
        if self._exit_code < 0:
            return f"was killed by signal {-self._exit_code} ({signal.strsignal(-self._exit_code)})"
        return f"failed with exit code {self._exit_code}" if self._exit_code else None

    @property
    def started(self) -> bool:
        return self._start_error is None

    @property
    def killed(self) -> bool:
        return self.started and not self.stalled and (self._exit_code is None or self._exit_code < 0)

    def _feeding(self, stdin: int, feed: Iterable[bytes]) -> Iterator[bool]:
        """Write to stdin, at each step as much as the pipe has room for."""
        os.set_blocking(stdin, False)
        with contextlib.suppress(BrokenPipeError):
            for block in feed:
                rest = memoryview(block)
                while rest:
                    with contextlib.suppress(BlockingIOError):
                        rest = rest[os.write(stdin, rest) :]
                    yield True

    def _read_outcome(self) -> None:
        with contextlib.suppress(ConnectionError):
            match self._lifeline.recv(64).split():
                case [b"exit", code]:
                    self._exit_code = int(code)
                case [b"errno", number]:
                    self._start_error = os.strerror(int(number))

    def _stop(self) -> None:
        if self._warden.returncode is not None:
            return
        try:
            with contextlib.suppress(OSError):
                self._lifeline.settimeout(_WARDEN_SECONDS)
                self._lifeline.send(_STOP)
                while self._lifeline.recv(64):  # it ends with the warden
                    pass
        finally:
            # In case the warden itself was killed. Until it is waited for, no other group can have its id.
            with contextlib.suppress(OSError):
                os.killpg(self._warden.pid, signal.SIGKILL)
            self._warden.wait()
            self.log.finish()
