"""A failed export never empties a table."""

import pytest

from support.files_project import FilesProject

REPLACING = {
    "full_table": {"streams": {"t": {"replication": "full_table"}}},
    "full_refresh": {"full_refresh": True},
}


@pytest.fixture
def files(tmp_path):
    return FilesProject(tmp_path)


@pytest.mark.parametrize("how", REPLACING.values(), ids=REPLACING)
def test_the_table_stays_until_an_export_has_rows(files, how):
    path = files.write("a.csv", "id,name\n1,Ann\n2,Bob\n")
    assert not files.sync(**how)
    for export in ("", "\r\n", "id,name\n", "id,name\n1;Ann\n", "id,name\n1;Ann\n2;Bob\n"):
        files.write("a.csv", export)
        assert files.sync(**how)
        assert files.column("select name from t") == ["Ann", "Bob"]
    path.unlink()
    assert "no file matches in/*" in files.sync(**how)
    assert files.column("select name from t") == ["Ann", "Bob"]
    files.write("b.json", '[{"id": 3, "name": "Cy"}]')
    assert not files.sync(**how)
    assert files.column("select name from t") == ["Cy"]


@pytest.mark.parametrize(
    "export", [b"", b"n,t\n", b"n,t\n2\n", b"n,t\n2,\xe9\n"], ids=["empty", "header", "all bad", "unread"]
)
def test_one_failed_file_of_several_keeps_the_whole_table(files, export):
    how = REPLACING["full_table"]
    files.write("a.csv", "n,t\n1,a\n")
    files.write("b.csv", "n,t\n2,b\n")
    files.write("always empty.csv", "")
    assert not files.sync(**how)
    assert not files.sync(**how)
    files.write("b.csv", export)
    assert "in/b.csv was not read" in files.sync(**how)
    assert files.column("select n from t") == [1, 2]


def test_nothing_to_read_is_no_failure_where_no_row_is_at_stake(files):
    assert not files.sync(**REPLACING["full_table"])
    assert "no file matches" in files.heard[0]
    files.write("a.csv", "n\n1\n")
    assert not files.sync()
    files.write("a.csv", "")
    assert not files.sync(write="append")
    assert files.column("select n from t") == [1]
