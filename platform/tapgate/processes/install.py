"""Install a tap's or a target's package into a virtual environment of its own."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import uv
from filelock import FileLock

from tapgate.core.errors import TapgateError
from tapgate.core.report import Observer
from tapgate.processes.log import StderrLog
from tapgate.processes.private_folder import private_folder
from tapgate.processes.process import Process

_INSTALL_SECONDS = 3600
_OUR_PYTHON_SETTINGS = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")


@dataclass(frozen=True)
class Venv:
    package: str = field(repr=False)  # lines of a requirements file
    python: str | None
    project_folder: Path
    work_folder: Path
    redact: Callable[[str], str]
    role: str
    error: type[TapgateError]

    @property
    def folder(self) -> Path:
        """Name the folder after what is in it, so that a change never disturbs a run that still uses the old one."""
        python = self.python or f"our {sys.version_info.major}.{sys.version_info.minor}"
        digest = hashlib.sha256(f"{self.package}\n{python}".encode()).hexdigest()[:16]
        return self.work_folder.absolute() / f"{self.role}s" / digest

    @property
    def bin(self) -> Path:
        return self.folder / "bin"

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([str(self.bin), *os.get_exec_path()])
        return _without_our_python() | {"VIRTUAL_ENV": str(self.folder), "PATH": path}

    def commands(self) -> list[str]:
        ours = ("python", "activate", "deactivate", "pydoc", "__")
        return sorted(path.name for path in self.bin.iterdir() if not path.name.startswith(ours))

    def ensure(self, observer: Observer) -> None:
        if self._is_ready():
            return
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder.with_suffix(".lock")):
                if not self._is_ready():
                    observer.info(f"Installing {self.redact(self.package)} into its own environment")
                    self._install()
        except OSError as error:
            raise self.error(
                f"Cannot install the {self.role} into {self.folder}: {error.strerror or error}. "
                "Check that the folder can be written and that the disk has room."
            ) from None

    @property
    def _marker(self) -> Path:
        return self.folder / "tapgate-installed"

    def _is_ready(self) -> bool:
        # The interpreter is a link, which breaks when that Python is removed.
        return self._marker.exists() and (self.bin / "python").exists()

    def _install(self) -> None:
        self._marker.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._uv(
            ["venv", "--no-project", "--relocatable", "--python", self.python or sys.executable, str(self.folder)],
            f"Set `{self.role}.python` to a version that uv can find or download (`uv python list` shows them).",
        )
        self._uv(
            ["pip", "install", "--compile-bytecode", "--python", str(self.bin / "python")],
            f"Check `{self.role}.package`, and set `{self.role}.python` if the {self.role} needs another version "
            "of Python.",
            requirements=self.package,
        )
        self._marker.write_text(f"{self.redact(self.package)}\n")  # last, so a killed install is done again

    def _uv(self, arguments: list[str], next_step: str, requirements: str | None = None) -> None:
        log = StderrLog(Observer(), self.redact, "installer")
        command = [uv.find_uv_bin(), "--quiet", *arguments]
        env = _without_our_python()
        with private_folder() as private:
            # In a file, since arguments are public and a package's URL may hold a token.
            files = {} if requirements is None else {private / "requirements.txt": requirements}
            command += (word for path in files for word in ("-r", str(path)))
            process = Process(command, cwd=self.project_folder, env=env, private_folder=private, files=files, log=log)
            with process:
                for _ in process.blocks(_INSTALL_SECONDS):
                    pass
        if process.failure:
            said = "".join(f"\n  {line}" for line in log.tail())
            raise self.error(f"Cannot install {self.redact(self.package)}: uv {process.failure}.{said}\n{next_step}")


def _without_our_python() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OUR_PYTHON_SETTINGS}
