"""Shortens a command's start."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tapgate.core.decoding import text_reader

_USERS_CODE = re.compile(r"""validators|retriever|python["']?\s*:\s*["']?[\w.]+:""")


def may_run_users_code() -> bool:
    """Whether a setting may name a Python function, judged without the cost of parsing any."""
    here = Path.cwd()
    files = [Path(argument.removeprefix("--config=")) for argument in sys.argv[1:]]
    for folder in (here, *here.parents):
        with suppress(OSError):
            files += [folder / "tapgate.yaml", *folder.glob("contracts/*.yaml")]
    return any(_USERS_CODE.search(text) for text in (*sys.argv, *map(_head, files)))


def _head(file: Path) -> str:
    with suppress(OSError, ValueError):
        if file.is_file():
            with file.open("rb") as data, text_reader(data) as reader:
                return reader.read(2**22)
    return ""


@contextmanager
def importing() -> Iterator[None]:
    """Modules live as long as the process, so the garbage collector need never walk Dagster's thousand."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
