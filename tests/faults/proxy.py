"""A loopback proxy in front of one of the campaign's own servers, which cuts, silences or delays a connection."""

import re
import select
import socket
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

ROW_MARK = b"<row>"  # each of a database's rows holds it, so rows can be counted without knowing the protocol
# Requests for Postgres's log and for a binlog. A binlog is read from its start only for the first event.
_ASKS_FOR_LOG = re.compile(rb"Q.{4}START_REPLICATION|.\0\0\0\x12(?P<from_start>\x04\0\0\0)?", re.DOTALL)
_GOODBYES = (b"X\0\0\0\4", b"\1\0\0\0\1")  # no requests: nobody waits for their answers


@dataclass
class Trap:
    """Springs at that request among those that hold `text`, or within that row, whichever comes first.

    The connection then waits until `released`, and goes on or is cut.
    """

    request: int
    row: int = 2**62
    text: bytes = b""
    delivered: bool = False  # the server gets the whole request, and only its answer is at stake
    cuts: bool = False
    stops_all: bool = False  # the other connections of that moment wait too
    has_sprung: bool = False
    released: threading.Event = field(default_factory=threading.Event)
    _seen: Counter = field(default_factory=Counter)

    def place_in(self, data, is_request):
        """Give how much of the data passes before it springs, or None."""
        if is_request:
            self._seen["requests"] += self.text in data and data not in _GOODBYES
            if self._seen["requests"] == self.request:
                return len(data) if self.delivered else len(data) // 2
        else:
            *pieces, _ = data.split(ROW_MARK)
            wanted = self.row - self._seen["rows"]
            self._seen["rows"] += len(pieces)
            if wanted <= len(pieces):
                return len(ROW_MARK.join(pieces[:wanted]))
        return None


class Proxy:
    def __init__(self, server_port):
        self.trap = None
        self.queried_rows = 0  # that the server has sent, other than from its log
        self._log_requests = WeakKeyDictionary()  # by connection
        self._server_port = server_port
        self._connections = {}  # each open one, with the trap that has caught it
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.release()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def release(self):
        trap, self.trap = self.trap, None
        if trap:
            trap.released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._connections[client] = None
            try:
                self._relay(client, server)
            finally:
                with self._lock:
                    del self._connections[client]

    def _relay(self, client, server):
        while True:
            sender = select.select([client, server], [], [])[0][0]
            receiver, data = server if sender is client else client, sender.recv(2**16)
            place = self._inspect(client, data, is_request=sender is client)
            if trap := self._connections[client]:
                receiver.sendall(data[:place])
                trap.released.wait()
                if trap.cuts:
                    return
                self._connections[client] = None
            if not data:
                return
            receiver.sendall(data[place:])

    def _inspect(self, client, data, is_request):
        """Count the rows, and spring the trap if it is time. Give how much of the data comes before that."""
        with self._lock:
            if is_request and (request := _ASKS_FOR_LOG.match(data)):
                self._log_requests[client] = request
            elif client not in self._log_requests:
                self.queried_rows += data.count(ROW_MARK)
            elif self._log_requests[client]["from_start"]:
                return 0  # nobody waits for these rows, so a trap in them would be no fault
            trap = self.trap
            if not (data and trap) or trap.has_sprung or (place := trap.place_in(data, is_request)) is None:
                return 0
            self._connections.update(dict.fromkeys(self._connections if trap.stops_all else [client], trap))
            trap.has_sprung = True
            return place
