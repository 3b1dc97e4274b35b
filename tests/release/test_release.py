"""A few seeds of `make compare-release`, and proof that the comparison notices a change."""

import sys
from contextlib import closing

import pytest

from release import compare
from release.inputs import seeded

pytestmark = pytest.mark.usefixtures("released_wheel")


def test_seeded_streams_are_stored_as_the_release_stores_them():
    assert compare.compare_all([seeded(seed) for seed in range(8)]) == []


class OneSecondLate(compare.Loader):
    def load(self, folder, run, settings):
        return super().load(folder, run.replace(b"2024-06-01T00:00:00Z", b"2024-06-01T00:00:01Z"), settings)


def test_a_changed_value_is_reported():
    with closing(compare.Loader(compare.PYTHON)) as release, closing(OneSecondLate(sys.executable)) as wrong:
        found = compare.compare(release, wrong, seeded(0))
    report = "\n".join(description for _, description in found)
    assert "run 2 after the release's first" in report
    assert "_sdc_extracted_at: '2024-06-01 00:00:00+00' -> '2024-06-01 00:00:01+00'" in report
