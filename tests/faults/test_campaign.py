"""The short campaign: each kind of fault once. `make faults` is the long one."""

import sys

import pytest

from faults import strikes
from faults.campaign import CASES, strike
from faults.disk import CannotMount
from support.seeds import seeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign finds processes through /proc")


# These strike outside the destination, so one of the two will do here.
_LEFT_TO_THE_LONG_ONE = {
    (strikes.kill_the_tap, "DuckDB"),
    (strikes.fill_the_temporary_disk, "DuckDB"),
    (strikes.hang_the_tap, "DuckDB"),
    (strikes.flood_stderr, "Postgres"),
    (strikes.run_twice_in_one_project, "Postgres"),
}


@seeds(1)
@pytest.mark.parametrize(("kind", "destination"), [case for case in CASES if case not in _LEFT_TO_THE_LONG_ONE])
def test_the_next_run_needs_no_repair(request, runs, kind, destination, seed):
    server = request.getfixturevalue("postgres") if destination == "Postgres" else None
    try:
        strike(kind, runs, server, seed)
    except CannotMount as error:
        pytest.skip(str(error))
