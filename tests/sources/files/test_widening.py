"""An inferred integer column is a guess, which a later fraction corrects."""

import json

import pytest

from support.files_project import FilesProject
from tapgate.sources.files.inference import SAMPLED_ROWS


@pytest.mark.parametrize("whole_rows", [0, SAMPLED_ROWS], ids=["sampled", "past the sample"])
@pytest.mark.parametrize("format_", ["csv", "jsonl"])
def test_a_fraction_in_a_later_file_counts_in_the_sum(tmp_path, format_, whole_rows):
    files = FilesProject(tmp_path)
    for name, amounts in [("1", [900]), ("2", [0] * whole_rows + [20.5])]:
        lines = ["item,amount", *(f"rent,{amount}" for amount in amounts)]
        if format_ == "jsonl":
            lines = [json.dumps({"amount": amount}) for amount in amounts]
        files.write(f"{name}.{format_}", "\n".join([*lines, ""]))
        assert not files.sync()
    assert files.report.streams["t"].changes == ["changed amount from integer to double"]
    assert files.column("select sum(amount) from t") == [920.5]


@pytest.mark.parametrize(("suffix", "row"), [("csv", "id,v\n1,%s\n"), ("jsonl", '{"v": %s}\n')])
def test_the_advice_for_a_rounded_number_gives_a_decimal_column(tmp_path, suffix, row):
    files = FilesProject(tmp_path)
    for name, number in (("a", "1.5"), ("b", "99999999999999.99")):
        files.write(f"{name}.{suffix}", row % number)
        assert not files.sync()
    assert "`numbers: decimal`" in files.heard[-1]
    assert not files.sync(full_refresh=True, numbers="decimal")
    assert files.column("select sum(v) - 100000000000001.49 = 0 from t") == [True]
    assert files.types()["v"].startswith("DECIMAL")
