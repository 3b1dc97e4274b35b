import os

import pytest


def seeds(count):
    """Runs a test once for each seed. TAPGATE_TEST_SEEDS=20 runs twenty times as many."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("TAPGATE_TEST_SEEDS", 1))))
