"""A project that suffers one fault, its runs, and the checks that follow."""

import json
import os
import shlex
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from faults.history import CHECKPOINT_ROWS, COMMITS, STREAMS, History
from faults.warehouses import contents
from support.harness import BIN, PATIENCE_SECONDS

SECRET = "hunter2-of-the-tap"
_TAP = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("resumable_tap.py"))])
_PHASES = ["start", *["reading", "checkpoint", "commit"] * 2]
_LASTING = {
    ".tapgate/catalogs/shop.cache",
    ".tapgate/catalogs/shop.assets",
    ".tapgate/locks/shop.lock",
    ".tapgate/locks/shop.running",
    ".tapgate/dagster_home/dagster.yaml",
}
_OWN = {"tapgate.yaml", "streams.json", "history.jsonl", "tap-pid", "tap-may-go-on", "dagster_home"}


class Missed(Exception):
    """The fault did not strike a live run, so it does not count."""


def until(condition, what):
    """Looks more often than `wait_until`, as a trial waits a dozen times."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what() if callable(what) else what}"
        time.sleep(0.01)


class Run:
    def __init__(self, launcher, pid, log, journal):
        self._launcher, self._pid, self._log, self._journal = launcher, pid, log, journal

    @property
    def status(self):
        return self._launcher.status(self._pid)

    @property
    def has_ended(self):
        return isinstance(self.status, int)

    @property
    def said(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def phase(self):
        """Only the driver tells."""
        return [None, *(self._journal.read_text().split() if self._journal.exists() else ())][-1]

    def signal(self, number):
        os.kill(self._pid, number)

    def wait_for(self, condition, what):
        """Raises `Missed` if the run ends first."""
        until(lambda: condition() or self.has_ended, what)
        if not condition():
            self.end(0)
            raise Missed

    def end(self, *exit_codes):
        """Waits for one of those, which it gives."""
        until(lambda: self.signal(signal.SIGCONT) or self.has_ended, lambda: f"the run ends. It said: {self.said}")
        said = self.said
        assert self.status in exit_codes, f"exit {self.status}: {said[-3000:]}"
        assert "Traceback" not in said and "unexpectedly:" not in said, said[-3000:]
        assert SECRET not in said
        return self.status


class Trial(ExitStack):
    def __init__(self, launcher, warehouse, folder, rng, through_cli):
        super().__init__()
        self.warehouse, self.rng, self.through_cli = warehouse, rng, through_cli
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.phase = None  # in which the fault struck, where that is known
        self._launcher, self._folder = launcher, folder
        self._history = History(rng)
        self._runs, self._projects = [], []
        self.project = self.add_project()
        self.callback(warehouse.clear)

    def __exit__(self, *error):
        for run in self._runs:
            run.signal(signal.SIGKILL)
        return super().__exit__(*error)

    def add_project(self):
        """Another copy of the project, as on another machine."""
        project = self._folder / f"project-{len(self._projects)}"
        project.mkdir()
        self._projects.append(project)
        streams = [
            {"stream": name, "schema": {"type": "object", "properties": fields}, "key_properties": keys}
            for name, (fields, keys) in STREAMS.items()
        ]
        (project / "streams.json").write_text(json.dumps(streams))
        (project / "history.jsonl").write_text("".join(self._history.lines))
        return project

    def start(self, project=None, trouble=None, url=None, stall_seconds=3600, **driver_options):
        project = project or self.project
        self._configure(project, stall_seconds)
        log, journal = (self._folder / f"run-{len(self._runs)}.{ending}" for ending in ("log", "phases"))
        env = {"TMPDIR": str(self.temporary), "URL": url or self.warehouse.url, "SECRET": SECRET}
        env["TAP_TROUBLE"] = json.dumps(trouble or {})
        command = [str(BIN / "tapgate"), "sync"] if self.through_cli else None
        pid = self._launcher.start(project, env, log, command, journal=str(journal), **driver_options)
        self._runs.append(Run(self._launcher, pid, log, journal))
        return self._runs[-1]

    def stopped_run(self, by_tap=False, phases=_PHASES, commits=COMMITS, **options):
        """A run that is alive and held by SIGSTOP at a random moment. `by_tap`: and whose tap is alive too."""
        rng = self.rng
        if by_tap or self.through_cli:
            run = self.start(trouble={"kind": "wait", "after": rng.random()}, **options)
            if by_tap or rng.random() < 0.75:
                run.wait_for(self.tap_pid, "the tap waits")
                time.sleep(rng.uniform(0, 0.3))  # the run is working through what the tap has sent
            else:
                time.sleep(rng.uniform(0, 4))  # in Dagster's start, or in discovery
            run.signal(signal.SIGSTOP)
        else:
            phase = rng.choice(phases)
            moment = [phase, 1 if phase == "start" else rng.randint(1, commits), max(0, rng.uniform(-0.1, 1))]
            run = self.start(**{"stop_at": moment, **options})
        run.wait_for(lambda: run.status == "stopped", "the run is stopped")
        self.phase = run.phase
        return run

    def resume(self, run):
        (self.project / "tap-may-go-on").touch()
        run.signal(signal.SIGCONT)

    def tap_pid(self):
        """Of a tap that has come to its trouble."""
        file = self.project / "tap-pid"
        return int(file.read_text()) if file.exists() else None

    def check_contents(self, connection):
        """Exactly the records that the stored bookmark has passed. Gives whether that is all of them."""
        sent, found = contents(connection)
        for name, expected in vars(self._history.holdings_after(sent)).items():
            stored = getattr(found, name)
            lost, extra = list((expected - stored).elements()), list((stored - expected).elements())
            assert not lost and not extra, (
                f"{name} at line {sent}: {len(lost)} lost, as {lost[:2]}; {len(extra)} too many, as {extra[:2]}"
            )
        return sent == len(self._history.lines)

    def check_recovery(self):
        until(lambda: not self.processes(), lambda: f"these processes are gone: {self.processes()}")
        assert not self.files_with_secret(), f"these hold the secret: {self.files_with_secret()}"
        with self.warehouse.connect() as connection:
            is_complete = self.check_contents(connection)
        assert is_complete or all(run.status for run in self._runs), "a run succeeded without loading everything"
        self.start().end(0)
        with self.warehouse.connect() as connection:
            assert self.check_contents(connection), "the next run did not load everything"
        self.check_leftovers()

    def check_leftovers(self):
        assert not self.processes(), f"still running: {self.processes()}"
        assert not self._temporary_files(), f"left behind: {self._temporary_files()}"
        until(lambda: not self.warehouse.leftovers(), lambda: f"these are gone: {self.warehouse.leftovers()}")

    def _configure(self, project, stall_seconds):
        source = {
            "tap": {"command": _TAP, "stall_seconds": stall_seconds},
            "config": {"password": "${SECRET}"},
            "contract": {"types": "freeze-and-discard"},
            "deletes": "hard" if self._history.hard_deletes else "soft",
            "checkpoint": {"rows": CHECKPOINT_ROWS},
        }
        draft = self._folder / "tapgate.yaml"  # another run may be reading the project's
        draft.write_text(json.dumps({"destinations": {"warehouse": {"url": "${URL}"}}, "sources": {"shop": source}}))
        draft.replace(project / "tapgate.yaml")

    def processes(self):
        """Runs, wardens, taps and their helpers all work in the project's folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "cwd").readlink() in self._projects:
                    found.append((process / "cmdline").read_text().replace("\0", " "))
        return found

    def files_with_secret(self):
        files = (path for folder in (self.temporary, *self._projects) for path in folder.rglob("*") if path.is_file())
        return [path for path in files if SECRET.encode() in path.read_bytes()]

    def _temporary_files(self):
        found = list(self.temporary.iterdir())
        for project in self._projects:
            files = (path.relative_to(project) for path in project.rglob("*") if path.is_file())
            found += (file for file in files if file.parts[0] not in _OWN and str(file) not in _LASTING)
        return found
