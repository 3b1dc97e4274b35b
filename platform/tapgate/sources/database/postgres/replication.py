"""A slot's messages, streamed over the replication protocol. Reading them confirms nothing.

A slow commit in the destination leaves the stream unread, until the server hangs up (`wal_sender_timeout`). We let it
and connect again, since a server cannot shut down while it waits for a reader.
"""

import time
from collections.abc import Generator
from contextlib import closing
from struct import Struct, pack

import psycopg

from tapgate.core.errors import SourceError
from tapgate.sources.database.postgres.link import Link, quoted
from tapgate.sources.database.postgres.pgoutput import MICROSECONDS_TO_2000
from tapgate.sources.database.postgres.slot import Slot, spelt

_DATA, _KEEPALIVE, _BEGIN = b"wkB"
_DESCRIPTIONS = b"RY"  # of tables and types, which each connection is sent anew
_DATA_HEADER = 25  # bytes
_lsn = Struct("!Q").unpack_from


class _DisconnectedError(SourceError):
    """The stream broke off, and the server gave no reason."""


def stream_messages(link: Link, name: str, end: int) -> Generator[bytes]:
    """Give pgoutput's messages for the commits before `end`, from the slot and the publication of that name."""
    given = (0, 0)  # the last message's commit, and its number in that transaction
    while True:
        resumed_at = given
        commit = number = 0
        try:
            with closing(_stream_once(link, name, given[0], end)) as messages:
                for message in messages:
                    if message[0] in _DESCRIPTIONS:
                        yield message
                        continue
                    if message[0] == _BEGIN:
                        commit, number = _lsn(message, 1)[0], 0
                    number += 1
                    if (commit, number) > given:
                        given = (commit, number)
                        yield message
            return
        except _DisconnectedError:
            if given == resumed_at:
                raise
        Slot(link, name).when_idle()


def _stream_once(link: Link, name: str, start: int, end: int) -> Generator[bytes]:
    """Give the whole transactions that commit from `start`, or from the slot's position if that is later."""
    options = f"proto_version '1', publication_names {link.literal(quoted(name))}"
    with closing(link.another(replication="database")) as sender, sender.wire("the log") as wire:
        wire.start(f"START_REPLICATION SLOT {quoted(name)} LOGICAL {spelt(start)} ({options})")
        try:
            while True:
                length, frame = wire.next_message()
                if length < 0:
                    wire.check_result()
                    raise psycopg.OperationalError
                if length == 0:
                    if not wire.receive():  # a server that is busy with other tables says nothing unasked
                        wire.send(_status_update())
                elif frame[0] == _DATA:
                    message = bytes(frame[_DATA_HEADER:])
                    if message[0] == _BEGIN and _lsn(message, 1)[0] >= end:
                        return
                    yield message
                elif frame[0] == _KEEPALIVE:
                    if _lsn(frame, 1)[0] >= end:  # all before that has been sent
                        return
                    if frame[-1]:  # it asks for a reply
                        wire.send(_status_update())
        except psycopg.Error as error:
            if error.sqlstate:
                raise
            raise _DisconnectedError(
                f"Could not read the log of {link.label}: the connection was lost. Check the server and the network, "
                "and run again; the run resumes from its last commit."
            ) from None


def _status_update() -> bytes:
    """Say that we are alive, and ask for a keepalive. The three positions are 0, which leaves the slot where it is."""
    return pack("!cQQQq?", b"r", 0, 0, 0, time.time_ns() // 1000 - MICROSECONDS_TO_2000, True)
