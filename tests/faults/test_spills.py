"""What DuckDB has spilled to disk holds rows, and must not outlast a killed run's successor."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from support.warehouse import messages

SPILL_AND_WAIT = """
import pathlib, sys
from tapgate.destinations.duckdb.file import connected
from tapgate.destinations.scratch import scratch_database
from tapgate.core.report import Observer
with {opened} as db:
    db.execute("set memory_limit = '16MB'; set threads = 1")
    db.execute("create temp table t as select hash(range) from range(4000000)")
    print("spilled", flush=True)
    sys.stdin.read()
"""


@contextmanager
def spilling(project, opened):
    command = [sys.executable, "-c", SPILL_AND_WAIT.format(opened=opened)]
    env = os.environ | {"TMPDIR": str(project.path)}
    with subprocess.Popen(command, cwd=project.path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"spilled\n"
        yield process


def test_the_next_load_removes_a_killed_runs_spills_and_not_a_live_ones(project):
    def spills():
        return {path.parent for path in project.path.rglob("duckdb_temp_*")}

    with spilling(project, "scratch_database()"):
        in_use = spills()
        for opened in ("scratch_database()", "connected(pathlib.Path('w.duckdb'), Observer(), write=True)"):
            before = spills()
            with spilling(project, opened) as process:
                process.send_signal(signal.SIGKILL)
            assert spills() - before
        words = ["load", "--to", "duckdb:///w.duckdb", "--dataset", "raw"]
        project.run(*words, stdin=messages('RECORD t {"id":1}').decode(), TMPDIR=str(project.path))
        assert in_use and spills() == in_use
