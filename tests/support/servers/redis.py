"""A Redis server of the caller's own, on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

from support.harness import free_port, lacking, wait_until

PASSWORD = "broker-not-for-logs"


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def redis_server():
    """Gives its URL."""
    program, port = shutil.which("redis-server") or lacking("Redis's server (redis-server)"), free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            wait_until(lambda: _listens(port), "Redis is up")
            yield f"redis://:{PASSWORD}@127.0.0.1:{port}/0"
        finally:
            server.kill()
