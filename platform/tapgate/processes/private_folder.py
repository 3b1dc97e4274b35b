"""A temporary folder that only this user can read, for the files that hold a program's secrets, or rows."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tapgate.core.errors import TapgateError

_PREFIX = "tapgate-private-"


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Make a folder that is locked while in use.

    A lock ends with its process, which is how a later run knows a folder to be abandoned.
    """
    with contextlib.ExitStack() as held:
        try:
            _remove_abandoned()
            while not (folder := _new_locked_folder(held)):
                pass
        except OSError as error:
            raise cannot_write(error) from None
        yield folder


def write_private(path: Path, text: str) -> None:
    """Write a file of mode 0600. A reader sees the old text or the new, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def cannot_write(error: OSError) -> TapgateError:
    return TapgateError(
        f"A temporary file could not be written in {tempfile.tempdir or 'TMPDIR'}: {error.strerror}. "
        "Free some space there or point TMPDIR at another disk, and run again."
    )


def _new_locked_folder(held: contextlib.ExitStack) -> Path | None:
    """Make and lock a folder. Return None if another run took it for abandoned before it was locked."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with contextlib.suppress(FileNotFoundError):
        descriptor = held.enter_context(_opened(folder))
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return folder if folder.exists() else None


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
