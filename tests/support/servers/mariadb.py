"""A MariaDB or MySQL server of the caller's own, on loopback."""

import getpass
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pymysql

from support.harness import free_port, lacking, wait_until
from support.servers.builds import program_of

PASSWORD = "not-for-logs"
_LOG = ["--server-id=1", "--log-bin=binlog", "--binlog-format=ROW", "--binlog-row-metadata=FULL", "--sync-binlog=0"]
_LIGHT = ["--innodb-flush-log-at-trx-commit=0", "--innodb-buffer-pool-size=32M", "--performance-schema=OFF"]


class Server:
    def __init__(self, build, program, folder, options, folds_names):
        self.build, self.is_mysql = build, build != "mariadb"
        self.port = free_port()
        self._folder = folder
        own = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        own.append(f"--tmpdir={folder}")  # as it starts, a server deletes the temporary tables of others in its folder
        own.append(f"--lower-case-table-names={int(folds_names)}")
        self._command = [program, *own, *_LOG, *_LIGHT, "--bind-address=127.0.0.1", f"--port={self.port}", *options]
        self._command += [f"--socket={folder}/socket", f"--log-error={folder}/log", "--max-allowed-packet=64M"]
        if self.is_mysql:
            self._command.append("--mysqlx=OFF")
            install = [program, *own, "--initialize-insecure"]
        else:
            own.append("--innodb-log-file-size=8M")
            self._command.append(own[-1])
            install = ["mariadb-install-db", *own, "--auth-root-authentication-method=normal", "--skip-test-db"]
        subprocess.run(install, check=True, capture_output=True)

    def url(self, database="", user="root", password=""):
        return f"mysql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database=None):
        """As root."""
        return pymysql.connect(
            host="127.0.0.1", port=self.port, user="root", database=database, autocommit=True, ssl_disabled=True
        )

    def start(self, *options):
        self._process = subprocess.Popen(
            [*self._command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(self._answers, "the server answers")

    def stop(self, kill=False):
        self._process.kill() if kill else self._process.terminate()
        self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    def _answers(self):
        assert self._process.poll() is None, Path(self._folder, "log").read_text()
        with suppress(pymysql.OperationalError), self.connect():
            return True
        return False


@contextmanager
def mariadb_server(*options, folds_names=False, build="mariadb"):
    """With a binlog that log-based streams can use, and no fsync."""
    if build == "mariadb":
        program = (
            shutil.which("mariadbd") or shutil.which("/usr/sbin/mariadbd") or lacking("MariaDB's server (mariadbd)")
        )
    else:
        program = program_of(build, "mysqld") or lacking(f"{build} (make servers)")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(build, program, folder, options, folds_names)
        try:
            server.start()
            yield server
        finally:
            server.stop(kill=True)
