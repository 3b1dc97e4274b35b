from contextlib import contextmanager
from pathlib import Path

from support.destinations.files import Parquet
from tapgate.core.report import Observer

CAPABILITIES = Parquet().open(Path(), "any", Observer()).capabilities


@contextmanager
def start(folder):
    yield Parquet()
