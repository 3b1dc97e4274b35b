import pytest

from support.databases.replica import differences
from support.files_project import FilesProject
from support.warehouse import Warnings


@pytest.mark.parametrize("keys", [["id"], []])
def test_only_the_files_that_were_synced_as_they_are_now_count(tmp_path, keys):
    project = FilesProject(tmp_path)
    project.stream["keys"] = keys
    for number, name in enumerate(("same", "changed", "gone")):
        project.write(f"{name}.csv", f"id,n\n{number}1,1\n{number}2,2\n".replace("\n0", "\n"))
    assert project.sync() is None
    project.write("changed.csv", "id,n\n11,1\n12,5\n")
    project.write("new.csv", "id,n\n31,1\n")
    (tmp_path / "in" / "gone.csv").unlink()
    project.execute("delete from raw.t where id = 2")

    verification = project.source().verify(project.destination, Warnings(), repair=True)
    assert differences(verification) == {"t": (1, 0, 0)}
    assert verification.streams["t"].changed == (4 if keys else 5)
    assert project.rows("select id, n from t where n = 2 and _sdc_deleted_at is null order by 1") == [
        [2, 2],
        [12, 2],
        [22, 2],
    ]
