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
