"""The result of each case is the same wherever the checkpoints fall. tests/destinations runs them without any."""

import pytest

from support.cases import CASES, check_case, unmet
from tapgate.core.capabilities import Capabilities

NAMES = [
    name for name, case in CASES.items() if not (case.get("whole") or unmet(case.get("needs", []), Capabilities()))
]


@pytest.mark.parametrize("name", NAMES)
def test_with_a_checkpoint_after_each_record(warehouse, name):
    check_case(warehouse, CASES[name], checkpoints=True)
