"""A connection that says why it waits, and gives up on a server that has gone silent.

A slow statement sends nothing either. So whoever waits asks through another connection what our server process is
doing. If that process waits for us, is gone or cannot be asked about, its answer is not going to come.
"""

import os
import re
import socket
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import psycopg

T = TypeVar("T")

# libpq gives no code for a failure to connect.
NOT_READY = "the database system is|too many (clients|connections)|connection slots"

_ASK_SECONDS = 10
_GRACE_SECONDS = 3  # for the answer to a statement that nobody wants any more
_MOST_QUIET_SECONDS = 600
# Times the timeout, for a statement that sends nothing. The server shows a stopped process or a dead disk as work too.
_WORK_FACTOR = 72
# Whatever the server, the database or the user has set. Each version has some of these.
_TIMEOUTS = "{lock_timeout,idle_in_transaction_session_timeout,idle_session_timeout,transaction_timeout}"
_STARTED = "extract(epoch FROM pg_postmaster_start_time())::bigint"
_LIFT = """
    SET {scope} statement_timeout = 0;
    SELECT pg_backend_pid(), {started}, count(set_config(name, '0', {is_local}))
    FROM unnest('{names}'::text[]) name WHERE current_setting(name, true) IS NOT NULL
"""
_OURS = f"FROM pg_stat_activity WHERE pid = $1 AND {_STARTED} = $2"
# Objects from the oid 16384 on are the users'. A statement without one of them only asks the catalog, which is quick.
_ACTIVITY = f"""
    SELECT wait_event_type, wait_event, state LIKE 'idle%' OR wait_event LIKE 'Client%',
        EXISTS (SELECT FROM pg_locks WHERE pid = $1 AND relation >= 16384),
        (SELECT min(relation::regclass::text) FROM pg_locks WHERE pid = $1 AND NOT granted)
    {_OURS}
"""
_IN_UTC = "AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS \"UTC\"'"
# Describes a row of pg_stat_activity. Only pg_read_all_stats shows since when another user's transaction is open.
PROCESS = f"""
    concat('the process ', pid, ' (', concat_ws(', ', 'user ' || usename, 'database ' || datname,
        'application ' || nullif(application_name, ''),
        'in a transaction since ' || to_char(xact_start {_IN_UTC})), ')')
"""
_BLOCKERS = f"""
    SELECT {PROCESS} FROM pg_stat_activity WHERE pid = ANY(pg_blocking_pids($1))
    UNION ALL SELECT concat(owner, ' (prepared as ', quote_literal(gid), ' at ', to_char(prepared {_IN_UTC}), ')')
    FROM pg_prepared_xacts WHERE 0 = ANY(pg_blocking_pids($1))
    LIMIT 3
"""


@dataclass(frozen=True)
class Watch:
    """How long the connections to one server wait, and whom they tell of it."""

    label: str
    timeout_seconds: float
    warn: Callable[[str], None]
    usual_seconds: float = 15  # that a statement may work before that is worth a word
    connections: "WeakSet[WatchedConnection]" = field(default_factory=WeakSet)


class _Activity(NamedTuple):
    cause: str
    will_answer: bool
    is_usual: bool = False


@dataclass
class _Silence:
    """Times are seconds from its start."""

    seconds: float = 0
    asked_at: float = 0
    explained_at: float = 0
    held_up_at: float = 0
    told_at: float = 0
    told: str = ""
    fatal_cause: str | None = None


class WatchedConnection(psycopg.Connection[Any]):
    given_up: str | None = None  # why we cut it, after which the driver raises that it is lost
    expected_wait: str | None = None  # what the statement may wait for, where the server would not tell
    is_streaming = False  # the server answers our keepalives, however busy it is

    _watch: Watch
    _parameters: Mapping[str, Any]
    _process: tuple[int, int] | None = None  # its id, and the server's start. Until it is known, nobody is asked
    _silence: _Silence | None = None
    _unwanted: str | None = None  # why its answer is no longer worth waiting for

    @classmethod
    def open(cls, parameters: Mapping[str, Any], watch: Watch) -> "WatchedConnection":
        # Nothing is prepared, as a pooler may not keep it.
        connection = cls.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **parameters
        )
        connection._watch, connection._parameters = watch, parameters
        watch.connections.add(connection)
        return connection

    def lift_timeouts(self, begin: str = "") -> None:
        """Switch the server's timeouts off: for good, or only in the transaction that the statement `begin` opens."""
        lifting = _LIFT.format(scope="LOCAL" if begin else "", is_local=bool(begin), started=_STARTED, names=_TIMEOUTS)
        cursor = self.execute(f"{begin}; {lifting}" if begin else lifting)
        while cursor.nextset():
            pass
        self._process = cursor.fetchall()[0][:2]  # a pooler gives the driver another id

    def interrupt(self) -> None:
        """End the running statement, from any thread, also where the server does not react."""
        with suppress(psycopg.Error):
            if self.pgconn.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
                self._unwanted = "the server did not react when its statement was cancelled"
                self.cancel_safe(timeout=_GRACE_SECONDS)

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """Pass the driver's steps on. It resumes them several times a second, with 0 if the socket is not ready."""
        try:
            wanted = next(steps)
            while True:
                began = time.monotonic()
                ready = yield wanted
                self.note_wait(began, bool(ready))
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result

    def note_wait(self, began: float, is_answered: bool) -> None:
        """Count a short wait for the socket, which `began` by the monotonic clock."""
        if is_answered:
            self._silence = self._unwanted = None
            return
        silence = self._silence = self._silence or _Silence()
        silence.seconds += time.monotonic() - began
        if self._unwanted and silence.seconds >= _GRACE_SECONDS:
            self._cut(self._unwanted)
        elif silence.fatal_cause:
            self._give_up(f"the server has been silent for {silence.seconds:.0f} s, and {silence.fatal_cause}")
        elif silence.seconds - silence.asked_at >= min(_ASK_SECONDS, self._watch.timeout_seconds / 3):
            self._explain(silence)

    def _explain(self, silence: _Silence) -> None:
        began, watch = time.monotonic(), self._watch
        activity = self._activity()
        silence.asked_at = silence.seconds = silence.seconds + time.monotonic() - began
        if activity.is_usual and silence.seconds - silence.held_up_at >= _WORK_FACTOR * watch.timeout_seconds:
            silence.fatal_cause = f"{activity.cause}, or has stopped. If it is only slow, raise `timeout_seconds`"
            return
        if not activity.is_usual:
            silence.held_up_at = silence.seconds
        if activity.will_answer:
            silence.explained_at = silence.seconds
        elif silence.seconds - silence.explained_at >= watch.timeout_seconds:
            silence.fatal_cause = activity.cause  # unless the answer has come meanwhile
            return
        is_due = silence.seconds >= silence.told_at + min(3 * silence.told_at, _MOST_QUIET_SECONDS)
        is_early = activity.is_usual and silence.seconds < watch.usual_seconds
        if (is_due or activity.cause != silence.told) and not is_early:
            silence.told_at, silence.told = silence.seconds, activity.cause
            limit = "" if activity.will_answer else f" The limit is {watch.timeout_seconds:g} s (`timeout_seconds`)."
            watch.warn(f"Waiting for {watch.label} for {silence.seconds:.0f} s: {activity.cause}.{limit}")

    def _activity(self) -> _Activity:
        if self._process is None:
            return _Activity("it has not answered since the login", False)
        process = f"its process {self._process[0]}"
        try:
            with closing(self._second_connection()) as second:
                found = second.execute(_ACTIVITY, self._process).fetchone()
                if found is None:
                    return _Activity(f"{process} is gone", False)
                kind, event, waits_for_us, has_tables, table = found
                if kind == "Lock":
                    holders = [name for (name,) in second.execute(_BLOCKERS, self._process[:1])]
                    return _Activity(_lock_wait(event, table, holders), bool(holders))
        except psycopg.Error as error:
            if error.sqlstate or re.search(f"{NOT_READY}|FATAL", str(error)):  # it lives, as it has refused us
                return _Activity("it refuses a second connection to ask why", not self.is_streaming, is_usual=True)
            return _Activity("it does not answer a second connection either", False)
        if self.expected_wait and not waits_for_us:
            return _Activity(self.expected_wait, True)
        if waits_for_us or not (kind == "IO" or (has_tables and not self.is_streaming)):
            return _Activity(f"nothing arrives from {process}", False)
        return _Activity(f"{process} is still at work on a statement", True, is_usual=True)

    def _second_connection(self) -> "WatchedConnection":
        """Connect to the same server, whichever of the URL's hosts and addresses that is."""
        seconds = max(2, min(_ASK_SECONDS, int(self._watch.timeout_seconds)))
        place = {"host": self.info.host, "hostaddr": self.info.hostaddr, "port": self.info.port}
        parameters = {**self._parameters, **place, "connect_timeout": seconds, "replication": None}
        second = WatchedConnection.open(parameters, Watch(self._watch.label, seconds, lambda _: None))
        try:
            second.execute("SET statement_timeout = 0; SET ROLE NONE")  # another role would not see what we wait for
        except psycopg.Error:
            second.close()
            raise
        return second

    def _give_up(self, cause: str) -> None:
        if self._process:  # it may hold a slot or locks, which the next try needs
            with suppress(psycopg.Error), closing(self._second_connection()) as second:
                second.execute(f"SELECT pg_terminate_backend(pid) {_OURS}", self._process)
        self._cut(cause)

    def _cut(self, cause: str) -> None:
        self.given_up = cause
        for connection in list(self._watch.connections):  # or each would take as long again
            connection._unwanted = cause
        with suppress(OSError), socket.socket(fileno=os.dup(self.pgconn.socket)) as line:
            line.shutdown(socket.SHUT_RDWR)


def _lock_wait(kind: str, table: str | None, holders: list[str]) -> str:
    held_by = " and ".join(holders) or "nobody that it can name"
    if kind in ("transactionid", "virtualxid"):
        return f"an open transaction must end first, that of {held_by}"
    return f"it needs a lock{f' on {table}' if table else ''}, which is held by {held_by}"
