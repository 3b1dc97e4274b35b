"""Shortens a command's start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _PandasIsAbsent:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This command runs without pandas", name=name)


def hide_pandas() -> None:
    """pyarrow imports pandas, where installed, to build even one array. That takes longer than a small load."""
    sys.meta_path.insert(0, _PandasIsAbsent())


@contextmanager
def importing() -> Iterator[None]:
    """Modules live as long as the process, so the garbage collector need never walk Dagster's thousand."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
