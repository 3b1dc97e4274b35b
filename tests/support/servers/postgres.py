"""A Postgres server of the caller's own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from support.harness import free_port, is_running, lacking, wait_until
from support.servers.builds import program_of

PASSWORD = "not-for-logs"
# Only the superuser is trusted, so that other users' passwords are really checked.
_ACCESS = """
host all,replication postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
"""


class Server:
    def __init__(self, initdb, folder, durable, settings, primary=None):
        self.port = free_port()
        self._initdb, self._folder, self._durable = initdb, folder, durable
        self._settings = settings
        self.user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self.user:
            shutil.chown(folder, self.user)
        if primary:
            place = ["-h", "127.0.0.1", "-p", str(primary.port), "-U", "postgres"]
            self._run("pg_basebackup", *place, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
            return
        self._run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        Path(folder, "data", "pg_hba.conf").write_text(_ACCESS)

    def url(self, database="postgres", user="postgres", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def start(self):
        options = f"-c listen_addresses=127.0.0.1 -c port={self.port} -c unix_socket_directories="
        options += " -c password_encryption=scram-sha-256"  # the default only from version 14
        options += "" if self._durable else " -c fsync=off -c wal_level=logical"
        options += "".join(f" -c {setting}" for setting in self._settings)
        self._run("pg_ctl", "-w", "-l", f"{self._folder}/log", "-o", options, "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-m", mode, "stop")

    @property
    def pid(self):
        return int(Path(self._folder, "data", "postmaster.pid").read_text().split()[0])

    def promote(self):
        self._run("pg_ctl", "-w", "promote")

    def kill(self):
        """kill -9 of all its processes. Linux only."""
        first = self.pid
        os.kill(first, signal.SIGSTOP)  # or it would start others, and have those that are left end in good order
        pids = [*map(int, Path(f"/proc/{first}/task/{first}/children").read_text().split()), first]
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)), "the server is gone")
        Path(self._folder, "data", "postmaster.pid").unlink()

    def program(self, name):
        return Path(self._initdb).resolve().with_name(name)

    def _run(self, program, *words):
        command = [self.program(program), "-D", f"{self._folder}/data", *words]
        subprocess.run(command, user=self.user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def frozen(*pids):
    """Stop those processes of a test's server for a while. Their sockets stay open, and say nothing."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def postgres_server(*settings, durable=False, build="postgres", primary=None):
    """With logical decoding and no fsync. A `durable` one has Postgres's own defaults, for benchmarks.

    With a `primary`, it is a standby of that server.
    """
    if build == "postgres":
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        initdb = initdb or lacking("PostgreSQL's server (initdb)")
    else:
        initdb = program_of(build, "initdb") or lacking(f"{build} (make servers)")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(initdb, folder, durable, settings, primary)
        server.start()
        try:
            yield server
        finally:
            server.stop("immediate")
