"""The replication slot, which makes the server keep its log."""

import time
from typing import NamedTuple

from tapgate.core.errors import SourceError
from tapgate.sources.database.postgres.connection import PgConnection

_BUSY_SECONDS = 60
_STATUS = """
    SELECT confirmed_flush_lsn - '0/0', wal_status = 'lost' OR restart_lsn IS NULL, active_pid,
        greatest(pg_current_wal_lsn() - restart_lsn, 0)
    FROM pg_replication_slots WHERE slot_name = $1 AND database = current_database()
"""
_IDLE = """
    SELECT slot_name, database, coalesce(confirmed_flush_lsn, '0/0')::text, pg_size_pretty(greatest(
        CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn, 0))
    FROM pg_replication_slots
    WHERE starts_with(slot_name, 'tapgate_') AND slot_name <> $1 AND slot_type = 'logical' AND NOT (active OR temporary)
    ORDER BY slot_name
"""


def idle_slot_warnings(connection: PgConnection, own_name: str) -> list[str]:
    """Describe our other slots on the server. Between its syncs, a live source's slot is as idle as a forgotten one."""
    return [
        f"The idle replication slot {name} of the database {database} is not this source's, and makes the server keep "
        f"{size} of WAL. If another Tapgate source still syncs with it, leave it: that source would lose its place. "
        f"Such a slot moves on from {position} at that source's next sync. Only if its source was renamed, removed or "
        f"given another destination, run this in {database}, or the WAL will fill the disk: "
        f"SELECT pg_drop_replication_slot('{name}'); DROP PUBLICATION IF EXISTS {name};"
        for name, database, position, size in connection.rows(_IDLE, own_name)
    ]


def spelt(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


class SlotStatus(NamedTuple):
    confirmed: int
    is_lost: bool
    user: int | None  # a server process
    kept_bytes: int


class Slot:
    def __init__(self, connection: PgConnection, name: str) -> None:
        self._connection = connection
        self.name = name

    def status(self) -> SlotStatus | None:
        rows = self._connection.rows(_STATUS, self.name)
        return next((SlotStatus(int(at or 0), is_lost, user, int(kept)) for at, is_lost, user, kept in rows), None)

    def when_idle(self) -> SlotStatus | None:
        """Give the status once nothing reads the slot. The server may be slow to notice that a run was killed."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while (status := self.status()) and status.user:
            if time.monotonic() > deadline:
                raise SourceError(
                    f"The slot {self.name} of {self._connection.label} is in use by the server process {status.user}. "
                    "Run again when that has ended."
                )
            time.sleep(0.1)
        return status

    def create(self) -> None:
        self._connection.rows("SELECT pg_create_logical_replication_slot($1, 'pgoutput')", self.name)

    def advance(self, lsn: int) -> None:
        if (status := self.when_idle()) and status.confirmed < lsn:
            self._connection.rows("SELECT pg_replication_slot_advance($1, $2)", self.name, spelt(lsn))

    def drop(self) -> bool:
        return bool(self.when_idle() and self._connection.rows("SELECT pg_drop_replication_slot($1)", self.name))
