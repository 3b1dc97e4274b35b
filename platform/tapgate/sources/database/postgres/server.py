"""Which server's log this is, and whether it can be followed.

An LSN means nothing in another cluster. After a failover or a restore the log goes on in a new timeline, which has the
old one's commits only up to the point where it forked.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from tapgate.core.findings import Finding
from tapgate.sources.database.postgres.connection import PgConnection

_DECODES_ON_STANDBY_FROM = 160000
_SETTINGS = "SELECT current_setting('wal_level'), pg_is_in_recovery(), current_setting('hot_standby_feedback')::bool"


class Lineage(NamedTuple):
    system: str
    timeline: int
    forks: dict[int, int]  # by earlier timeline, the LSN up to which this one has its commits


def lineage_of(connection: PgConnection) -> Lineage:
    with closing(connection.another(replication="database")) as sender:
        system, timeline, *_ = sender.rows("IDENTIFY_SYSTEM")[0]
        history = sender.rows(f"TIMELINE_HISTORY {timeline}")[0][1] if timeline > 1 else ""
    forks = {}
    for line in (history if isinstance(history, str) else history.decode(errors="replace")).splitlines():
        if line[:1].isdigit():
            parent, lsn, *_ = line.split()
            high, low = lsn.split("/")
            forks[int(parent)] = int(high, 16) << 32 | int(low, 16)
    return Lineage(system, timeline, forks)


def server_findings(connection: PgConnection) -> Iterator[Finding]:
    [(level, is_standby, has_feedback)] = connection.rows(_SETTINGS)
    label, version = connection.label, connection.server_version
    if is_standby and version < _DECODES_ON_STANDBY_FROM:
        message = (
            f"{label} is a standby of Postgres {version // 10000}, and only from 16 on can a standby decode its log. "
            "Point log-based streams at the primary server"
        )
        yield Finding("a standby", "failed", message)
        return
    if level == "logical":
        yield Finding("wal_level = logical")
    else:
        servers = "this server and its primary" if is_standby else "the server"
        message = f"{label} has wal_level = {level}, and log-based streams need logical. Set that and restart {servers}"
        yield Finding("wal_level", "failed", message, ("ALTER SYSTEM SET wal_level = logical",))
    if is_standby and not has_feedback:
        message = (
            f"The standby {label} has hot_standby_feedback off, so a vacuum on its primary can cancel a snapshot or "
            "destroy the slot"
        )
        sql = ("ALTER SYSTEM SET hot_standby_feedback = on", "SELECT pg_reload_conf()")
        yield Finding("hot_standby_feedback", "warning", message, sql)
