"""Shortens a command's start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Absent:
    def find_spec(self, name: str, *_: object) -> None:
        if name in ("numpy", "pandas"):
            raise ModuleNotFoundError(f"This command runs without {name}", name=name)


def hide_dataframe_libraries() -> None:
    """pyarrow imports NumPy and pandas where they are installed. That takes longer than a small load."""
    sys.meta_path.insert(0, _Absent())


@contextmanager
def importing() -> Iterator[None]:
    """Modules live as long as the process, so the garbage collector need never walk Dagster's thousand."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
