"""Runs `tapgate` in a fork of a process that has imported Dagster, which takes longer than most commands do.

Nothing of Tapgate is imported before the fork, so each command starts as it does for a user.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_IMPORTED = ("dagster", "dagster._core.storage.sqlite_storage", "alembic.script", "sqlalchemy.dialects.sqlite")
_STREAMS = ("stdin", "stdout", "stderr")


def run_warm(command, cwd, env, input, timeout):
    """As `subprocess.run`, with text and captured output."""
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in _STREAMS)
        stdin.write_text(input)
        request = [[str(word) for word in command], str(cwd), env, folder, timeout]
        print(json.dumps(request), file=_server().stdin, flush=True)
        code = int(_server().stdout.readline())
        return subprocess.CompletedProcess(command, code, stdout.read_text(), stderr.read_text())


@cache
def _server():
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def _serve():
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    while line := sys.stdin.readline():
        if not (child := os.fork()):
            _become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _become(command, cwd, env, folder, timeout):
    signal.alarm(timeout)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for number, name in enumerate(_STREAMS):
        os.dup2(os.open(Path(folder, name), os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    sys.path[0] = str(Path(sys.executable).parent)
    _serve()
