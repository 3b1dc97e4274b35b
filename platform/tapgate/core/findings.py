"""What `tapgate check` finds of a connection, a right or a server's setting."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tapgate.core.errors import TapgateError


@dataclass(frozen=True)
class Finding:
    subject: str  # what was tried, such as "SELECT on 12 tables"
    status: Literal["ok", "warning", "failed"] = "ok"  # a sync works in spite of a warning
    message: str = ""  # the cause, and the next step where that is no SQL
    sql: tuple[str, ...] = ()  # whole statements that mend it, for an administrator to run as they are
    is_for_primary: bool = False  # they must run there, and the URL names a standby


def tried(subject: str, attempt: Callable[[], object]) -> list[Finding]:
    """Tell whether the attempt ends without an expected error."""
    try:
        attempt()
    except TapgateError as error:
        return [Finding(subject, "failed", str(error))]
    return [Finding(subject)]


def unless_broken_off(subject: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield the findings, and an expected error that ends them as one more."""
    try:
        yield from findings
    except TapgateError as error:
        yield Finding(subject, "failed", str(error), error.sql)


def may_write(path: Path) -> Finding:
    """Tell whether files can be made in a folder, or else in the nearest one above it that exists."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    subject = f"writing in {path}"
    if not os.path.isdir(nearest):  # noqa: PTH112 (false, not an error, without rights)
        return Finding(subject, "failed", f"{nearest} is no folder. Move it away, or name another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        return Finding(subject, "failed", f"This user may not write in {nearest}. Allow that, or name another place.")
    return Finding(subject)
