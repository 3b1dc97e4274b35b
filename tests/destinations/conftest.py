from contextlib import ExitStack
from importlib import import_module

import pytest

from support.destinations.backend import BACKENDS, Dataset
from tapgate.destinations import retry


@pytest.fixture(scope="session")
def backends(tmp_path_factory):
    """Starts each on first use."""
    started = {}
    with ExitStack() as running:

        def backend(name):
            if name not in started:
                start = import_module(f"support.destinations.backend_{name}").start
                started[name] = running.enter_context(start(tmp_path_factory.mktemp(name)))
            return started[name]

        yield backend


@pytest.fixture(params=BACKENDS)
def dataset(request, backends, tmp_path, monkeypatch):
    """A module for one destination narrows it with `pytest.mark.parametrize("dataset", [NAME], indirect=True)`."""
    monkeypatch.setattr(retry, "PAUSES", (0.01, 0.01))
    dataset = Dataset(tmp_path, backends(request.param))
    yield dataset
    dataset.backend.clean_up(dataset.destination)
