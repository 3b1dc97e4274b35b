"""Shorten a command's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# At Python's 700, the later imports and the events of many streams would be walked again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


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
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
