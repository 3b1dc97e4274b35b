"""Runs a command with little memory and time. As a script, it is one of our commands under those caps."""

import atexit
import os
import re
import resource
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

# These only end a run that has gone wrong. Libraries reserve far more than they touch, so the peak is what is judged.
_DATA_BYTES = 4 * 2**30
_CPU_SECONDS = 15


def run_capped(project, *words, exit, stdin=(), megabytes=400, program="tapgate"):
    """Gives what the command said. `stdin` is blocks of bytes."""
    with (project.path / "said").open("w+") as output:
        command = [sys.executable, __file__, program, *words]
        streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=project.path, **streams)
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.writelines(stdin)
        process.wait()
        output.seek(0)
        said = output.read()
    assert process.returncode == exit and "Traceback" not in said, said[-2000:]
    assert int((project.path / "peak").read_text()) < megabytes * 1024
    return " ".join(said.split())


def _note_peak():
    # Not getrusage, whose figure starts from the parent's.
    Path("peak").write_text(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def _read_yaml():
    """Without the second that a command takes to start."""
    from tapgate.core.errors import ConfigError
    from tapgate.project.config.document import read_document

    try:
        read_document(Path(sys.argv[1]))
    except ConfigError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES + os.cpu_count() * 2**26,) * 2)  # threads have stacks
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS,) * 2)
    atexit.register(_note_peak)
    del sys.argv[0]
    main = _read_yaml if sys.argv[0] == "read_yaml" else entry_points(group="console_scripts")[sys.argv[0]].load()
    main()
