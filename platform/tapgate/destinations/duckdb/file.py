"""Opening a DuckDB file. A writer locks every other process out, so it is held only for one read or commit."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import duckdb
from filelock import FileLock, Timeout

from tapgate.core.errors import DestinationBusyError, DestinationError
from tapgate.core.report import Observer
from tapgate.destinations.scratch import SETUP, attached, memory_limit

WAIT_SECONDS = 600
_STARTED = time.time()
# The file is closed after each commit, so its changes go straight in. The log would hold a copy of them in memory.
_WITHOUT_LOG: dict[str, Any] = {"checkpoint_threshold": "1b", "auto_checkpoint_skip_wal_threshold": 0}


class LimitedWriteError(DestinationError):
    """DuckDB failed under a memory limit of ours, and may succeed without it."""


@contextmanager
def connected(
    path: Path, observer: Observer, write: bool, wait_seconds: float | None = None, megabytes: int | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open the file, under a memory limit if `megabytes` is given.

    Without `wait_seconds`, wait for our own runs however long they take, and `WAIT_SECONDS` for other programs.
    """
    try:
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
        # Our own runs queue on the lock file. Where there is none, none of them has written, and a reader leaves none.
        has_turns = write or (os.access(path.parent, os.W_OK) and os.path.lexists(f"{path}.lock"))
        with _turn(path, wait_seconds) if has_turns else nullcontext():
            if write and not has_content(path):
                _create(path)
            with closing(_wait_for(path, observer, write, wait_seconds, megabytes)) as connection:
                connection.execute(SETUP)
                if write:
                    _remove_old_spills(path)
                yield connection
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's word for a signal that came during a query
            raise KeyboardInterrupt from None
        raise
    except (duckdb.Error, OSError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        failure = LimitedWriteError if megabytes and isinstance(error, duckdb.Error) else DestinationError
        raise failure(
            f"DuckDB could not {'write' if write else 'read'} {path}: {cause}. "
            "Mend that and run again; the run resumes from its last commit."
        ) from error


def has_content(path: Path) -> bool:
    return os.path.exists(path) and path.stat().st_size > 0  # noqa: PTH110 (false, not an error, without rights)


@contextmanager
def _turn(path: Path, wait_seconds: float | None) -> Iterator[None]:
    try:
        held = FileLock(f"{path}.lock").acquire(timeout=-1 if wait_seconds is None else wait_seconds)
    except Timeout:
        raise DestinationBusyError(f"Another run is using {path}. Try again when it has committed.") from None
    with held:
        yield


def _create(path: Path) -> None:
    """Make the file under another name first, so that a kill leaves no half-made one."""
    unfinished = path.with_name(f"{path.name}.new")
    unfinished.unlink(missing_ok=True)
    with attached(str(unfinished), "(TYPE duckdb)"):
        pass
    unfinished.replace(path.resolve())


def _remove_old_spills(path: Path) -> None:
    """Remove what a killed commit has spilled. No other process has the file open now, so none is using it."""
    folder = Path(f"{path}.tmp")
    with suppress(OSError):
        if old := [file for file in folder.glob("duckdb_temp_*") if file.stat().st_mtime < _STARTED]:
            for file in old:
                file.unlink()
            folder.rmdir()


def _wait_for(
    path: Path, observer: Observer, write: bool, wait_seconds: float | None, megabytes: int | None
) -> duckdb.DuckDBPyConnection:
    limit = WAIT_SECONDS if wait_seconds is None else wait_seconds
    started = time.monotonic()
    told = False
    while True:
        try:
            return _connect(path, write, megabytes)
        except (duckdb.IOException, duckdb.ConnectionException) as error:
            if isinstance(error, duckdb.IOException) and "lock" not in str(error).replace(str(path), "").split():
                raise
            waited = time.monotonic() - started
            if waited > limit:
                raise DestinationBusyError(
                    f"Another program has kept {path} open for {limit:g} s ({error}). Close it and run again."
                ) from None
            if waited > 1 and not told:
                told = True
                observer.warning(f"Waiting up to {limit:g} s for another program to close {path}: {error}")
            time.sleep(min(0.05 + waited / 10, 1))


def _connect(path: Path, write: bool, megabytes: int | None) -> duckdb.DuckDBPyConnection:
    settings = _WITHOUT_LOG | memory_limit(megabytes) if megabytes else {}
    try:
        return duckdb.connect(path, read_only=not write, config=settings)
    except duckdb.ConnectionException:
        return duckdb.connect(path)  # this process has it open already, and modes and settings cannot be mixed
