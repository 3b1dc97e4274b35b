from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="session")
def running():
    """Give the server of a build, started at its first use and kept for the session."""
    with ExitStack() as servers:
        yield cache(lambda start, build, *options: servers.enter_context(start(*options, build=build)))
