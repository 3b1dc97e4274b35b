"""What `tapgate check` finds of a connection, a right or a server's setting."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str  # what was tried, such as "SELECT on 12 tables"
    status: Literal["ok", "warning", "failed"] = "ok"  # a sync works in spite of a warning
    message: str = ""  # the cause, and the next step where that is no SQL
    sql: tuple[str, ...] = ()  # whole statements that mend it, for an administrator to run as they are
