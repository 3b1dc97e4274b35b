from contextlib import contextmanager
from pathlib import Path

from support.destinations.files import Avro
from tapgate.core.report import Observer

CAPABILITIES = Avro().open(Path(), "any", Observer()).capabilities


@contextmanager
def start(folder):
    yield Avro()
