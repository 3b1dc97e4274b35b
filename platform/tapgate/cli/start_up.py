"""Shorten a command's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from imports.

    Modules live as long as the process, so the garbage collector need never walk Dagster's thousand.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
