"""COPY, out or both ways, through libpq itself: `cursor.copy` is slow for each row, and refuses replication."""

from functools import partial
from selectors import EVENT_READ, BaseSelector

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn


class Wire:
    def __init__(self, connection: PGconn, selector: BaseSelector) -> None:
        self._connection = connection
        self._selector = selector
        selector.register(connection.socket, EVENT_READ)
        # Gives a length and a message. The length is 0 where none has arrived yet, and -1 at the end.
        self.next_message = partial(connection.get_copy_data, 1)

    def start(self, command: str) -> None:
        self._connection.send_query(command.encode())
        self._flush()
        self.check_result()

    def send(self, message: bytes) -> None:
        self._connection.put_copy_data(message)
        self._flush()

    def receive(self) -> bool:
        """Wait up to a second for more, and tell whether any came."""
        is_ready = bool(self._selector.select(1))
        self._connection.consume_input()
        return is_ready

    def check_result(self) -> None:
        """Wait for the command's next result, and raise it if it is an error."""
        while self._connection.is_busy():
            self.receive()
        result = self._connection.get_result()
        if result and result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)

    def _flush(self) -> None:
        while self._connection.flush():
            self.receive()
