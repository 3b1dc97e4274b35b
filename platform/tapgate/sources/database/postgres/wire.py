"""COPY, out or both ways, through libpq itself: `cursor.copy` is slow for each row, and refuses replication."""

import time
from contextlib import suppress
from functools import partial
from selectors import EVENT_READ, BaseSelector

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult


class Wire:
    def __init__(self, connection: PGconn, selector: BaseSelector) -> None:
        self._connection = connection
        self._selector = selector
        selector.register(connection.socket, EVENT_READ)
        # Gives a length and a message. The length is 0 where none has arrived yet, and -1 at the end.
        self.next_message = partial(connection.get_copy_data, 1)
        self.take_arrived = connection.consume_input  # does not wait

    def start(self, command: str) -> None:
        self._connection.send_query(command.encode())
        self._flush()
        self.check_result()

    def send(self, message: bytes) -> None:
        self._connection.put_copy_data(message)
        self._flush()

    def receive(self, gather_seconds: float = 0) -> bool:
        """Wait up to a second for more, and tell whether any came. If none is there yet, let it gather that long."""
        is_ready = bool(self._selector.select(0))
        if not is_ready:
            time.sleep(gather_seconds)
            is_ready = bool(self._selector.select(1))
        self._connection.consume_input()
        return is_ready

    def check_result(self) -> None:
        """Wait for the command's next result, and raise it if it is an error."""
        result = self._next_result()
        if result and result.status == pq.ExecStatus.FATAL_ERROR:
            with suppress(psycopg.Error):
                self._next_result()  # the end of the command, after which the connection takes another
            raise psycopg.errors.error_from_result(result)

    def _next_result(self) -> PGresult | None:
        while self._connection.is_busy():
            self.receive()
        return self._connection.get_result()

    def _flush(self) -> None:
        while self._connection.flush():
            self.receive()
