import pytest

from support.destinations.backend import backends_with
from support.destinations.target import ScriptedTarget, received
from support.files_project import FilesProject
from support.warehouse import Warnings

KEYS = pytest.mark.parametrize("keys", [[], ["id"]], ids=["no keys", "keys"])


@pytest.fixture
def files(tmp_path):
    return FilesProject(tmp_path)


@KEYS
@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
def test_a_corrected_file_replaces_its_rows(files, dataset, keys):
    files.destination, files.stream["keys"] = dataset.destination, keys
    line = '{{"id": {}, "price": {}, "box": {{"z": 1.50, "a": [1e3]}}, "at": "2024-01-31T10:00:00+02:00"}}\n'
    files.write("b.jsonl", line.format(9, 1.5))
    for rows in ([(1, 1.5), (2, 2.5), (3, 3.5)], [(1, 1.5), (3, 4.5)]):
        files.write("a.jsonl", "".join(line.format(*row) for row in rows))
        assert not files.sync()
    found = dataset.rows("select id, price from t where _sdc_deleted_at is null order by id")
    assert found == [[1, 1.5], [3, 4.5], [9, 1.5]]


@pytest.mark.parametrize("dataset", backends_with("holds_rows"), indirect=True)
def test_a_row_is_deleted_only_once_no_malformed_line_may_be_its_own(files, dataset):
    files.destination, files.stream["keys"] = dataset.destination, ["id"]
    for third, ids in (("3,c\n", [[1], [2], [3]]), ("3,c,c\n", [[1], [2], [3]]), ("", [[1], [2]])):
        files.write("a.csv", "id,v\n1,a\n2,b\n" + third)
        assert not files.sync()
        dataset.forget_copy()
        assert dataset.rows("select id from t where _sdc_deleted_at is null order by id") == ids


def test_a_singer_target_gets_new_files_and_no_rewritten_one_unasked(files):
    files.destination = ScriptedTarget().open(files.folder, "raw", Warnings())
    for name in ("b.csv", "a.csv"):
        files.write(name, "n\n1\n")
        assert not files.sync()
    files.write("a.csv", "n\n2\n1\n")
    assert "a Singer target cannot be asked" in files.sync()
    assert len(received(files.folder, "RECORD")) == 2
