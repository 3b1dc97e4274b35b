"""Each destination runs every case of writes and types. A case that tells nothing of one runs once, in DuckDB."""

import pytest

from support.cases import CASES, check_case
from support.destinations.backend import backends_with


def only_tests_the_contract(name):
    """Whether it is about which records of a single run pass, and not about what becomes of stored ones."""
    case = CASES[name]
    meets_stored = len(case["runs"]) > 1 or "ACTIVATE" in case["runs"][0] or "superseded" in str(case)
    return name.startswith(("contracts:", "rules:")) and not (meets_stored or "exit" in case or "needs" in case)


def backends_for(name):
    return ["duckdb"] if only_tests_the_contract(name) else backends_with(*CASES[name].get("needs", []))


@pytest.mark.parametrize(
    ("dataset", "name"), [(backend, name) for name in CASES for backend in backends_for(name)], indirect=["dataset"]
)
def test_case(dataset, name):
    check_case(dataset, CASES[name], checkpoints=False)
