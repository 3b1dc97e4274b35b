"""The stream of a replication slot's messages."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from struct import Struct, pack

import psycopg

from tapgate.core.errors import SourceError, SourceUnavailableError
from tapgate.sources.database.changes import RUN_BYTES
from tapgate.sources.database.postgres.connection import CopyChannel, PgConnection, quoted
from tapgate.sources.database.postgres.slot import WAY_OUT, Slot, spelt

HEADER = 25  # bytes of the replication protocol, ahead of each of pgoutput's messages
MICROSECONDS_TO_2000 = 946_684_800 * 10**6

_DATA, _KEEPALIVE, _BEGIN = b"wkB"
_ROWS = frozenset(b"IUD")
_DESCRIPTIONS = b"RY"  # of tables and types, which each connection is sent anew
_GATHER_SECONDS = 0.002  # the server sends each message alone, and waking for each would cost more than decoding it
_lsn = Struct("!Q").unpack_from


# A slot's messages, streamed over the replication protocol. Only `Goal.committed` is confirmed.
#
# A slow commit in the destination leaves the stream unread, until the server hangs up (`wal_sender_timeout`). We let it
# and connect again, since a server cannot shut down while it waits for a reader.


class _DisconnectedError(SourceUnavailableError):
    """The stream broke off, and the server gave no reason."""


@dataclass
class Goal:
    """How far to read."""

    end: int
    next_end: Callable[[], int | None] | None = None  # of a log that is followed
    committed: int = 0  # set by another thread: where the slot may move to meanwhile


def stream_messages(
    connection: PgConnection, name: str, publication: str, start: int, goal: Goal
) -> Generator[list[bytes] | int]:
    """Give the messages of the commits from `start` and before the goal, from the slot of that name.

    Consecutive inserts, updates and deletes come as one list, and any other message as a list of its own. A followed
    log also gives each end that it has reached.
    """
    given = (start, 0)  # the last message's commit, and its number in that transaction
    while True:
        resumed_at = given
        commit = number = 0
        try:
            with closing(_stream_once(connection, name, publication, given[0], goal)) as runs:
                for run in runs:
                    if isinstance(run, int) or run[0][HEADER] in _DESCRIPTIONS:
                        yield run
                        continue
                    if run[0][HEADER] == _BEGIN:
                        commit, number = _lsn(run[0], HEADER + 1)[0], 0
                    number += len(run)
                    if (commit, number) > given:
                        unseen = number - given[1] if commit == given[0] else len(run)
                        given = (commit, number)
                        yield run[-unseen:]
            return
        except _DisconnectedError:
            if given == resumed_at:
                raise
        Slot(connection, name).when_idle()


def _stream_once(
    connection: PgConnection, name: str, publication: str, start: int, goal: Goal
) -> Generator[list[bytes] | int]:
    """Give the whole transactions that commit from `start`, or from the slot's position if that is 0."""
    names = quoted(publication).replace("'", "''")  # this command knows no other escape
    options = f"proto_version '1', publication_names '{names}'"
    sender = connection.another(replication="database", client_encoding=connection.encoding)
    with closing(sender), sender.wire("the log") as wire:
        wire.start(f"START_REPLICATION SLOT {quoted(name)} LOGICAL {spelt(start)} ({options})")
        # Now that we hold the slot. The server would skip to its position without a word.
        if start and (status := Slot(connection, name).status()) and status.confirmed > max(start, goal.committed):
            raise SourceError(f"Something else has just read the slot {name} of {connection.label}. {WAY_OUT}")
        try:
            yield from _read_runs(wire, goal)
        except psycopg.Error as error:
            if error.sqlstate or wire.is_given_up:
                raise
            raise _DisconnectedError(
                f"Could not read the log of {connection.label}: the connection was lost. "
                "Check the server and the network, and run again; the run resumes from its last commit."
            ) from None


def _read_runs(wire: CopyChannel, goal: Goal) -> Generator[list[bytes] | int]:
    next_message = wire.next_message
    rows: list[bytes] = []
    room, is_drained = RUN_BYTES, False
    while True:
        length, frame = next_message()
        if length > HEADER and frame[HEADER] in _ROWS and frame[0] == _DATA:
            rows.append(frame.tobytes())
            is_drained = False
            if (room := room - length) > 0:
                continue
            yield rows
            rows, room = [], RUN_BYTES
        elif length == 0:
            if not is_drained:
                wire.take_arrived()
            elif not wire.receive(_GATHER_SECONDS):  # a server that is busy with other tables says nothing unasked
                wire.send(_status_update(goal))
            is_drained = True
        elif length < 0:
            wire.check_result()
            raise psycopg.OperationalError
        else:
            is_drained = False
            if rows:
                yield rows
                rows, room = [], RUN_BYTES
            if frame[0] == _DATA:
                if frame[HEADER] == _BEGIN and not (yield from _pass(wire, goal, _lsn(frame, HEADER + 1)[0])):
                    return
                yield [frame.tobytes()]
            elif frame[0] == _KEEPALIVE:
                if not (yield from _pass(wire, goal, _lsn(frame, 1)[0])):
                    return
                if frame[-1]:  # it asks for a reply
                    wire.send(_status_update(goal))


def _pass(wire: CopyChannel, goal: Goal, sent: int) -> Generator[int, None, bool]:
    """Take note that all commits before `sent` have come. Wait until the goal lies beyond that, or return false."""
    while sent >= goal.end:
        if goal.next_end is None:
            return False
        yield goal.end
        if (end := goal.next_end()) is None:
            return False
        goal.end = end
        wire.send(_status_update(goal))
    return True


def _status_update(goal: Goal) -> bytes:
    """Say that we are alive and what is committed, and ask for a keepalive. A 0 leaves the slot where it is."""
    return pack("!cQQQq?", b"r", *[goal.committed] * 3, time.time_ns() // 1000 - MICROSECONDS_TO_2000, True)
