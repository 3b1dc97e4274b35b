"""Which file gives a key's row, and that a sync, a verification and a full refresh agree on it."""

import pytest

from sources.files.test_same_rows import KEYS, as_released, csv, live, move, sync
from support.files_project import FilesProject
from support.warehouse import Warnings
from tapgate.pipeline.stored import reset_state


@pytest.fixture
def files(tmp_path):
    project = FilesProject(tmp_path)
    project.stream["keys"] = ["id"]
    return project


def assert_all_agree(files, rows, **settings):
    assert live(files) == rows
    found = files.source(**settings).verify(files.destination, Warnings()).streams["t"]
    assert found.matches and not found.changed
    assert not files.sync(full_refresh=True, **settings)
    assert live(files) == rows


@pytest.mark.parametrize(
    ("first", "second", "is_late"),
    [
        ("o_31-01-2025", "o_01-02-2025", False),
        ("o_31012025", "o_01022025", False),
        ("o_05-12", "o_05-01", False),
        ("march", "april", False),
        ("f47ac10b", "c9bf9e57", False),
        ("o_2025-02-01_a", "o_2025-01-31_b", True),
        ("20250201T0900", "20250201T0800", True),
        ("part-10", "part-9", True),
    ],
)
def test_a_new_file_wins_unless_the_names_show_that_it_is_late(files, first, second, is_late):
    assert not sync(files, **{first: "1a"})
    assert not sync(files, **{second: "1b 2b"})
    assert files.heard == [f"Rows of in/{second}.csv left out, as later files have their keys: 1"] * is_late
    assert_all_agree(files, "1a 2b" if is_late else "1b 2b")


@pytest.mark.parametrize("then", ["nothing", "an upgrade", "a reset"])
def test_a_file_keeps_its_place_when_it_is_saved_again_or_moved(files, then):
    assert not sync(files, march="1a 2a")
    assert not sync(files, april="1b 2b")
    if then == "an upgrade":
        as_released(files)
    for change in (lambda: files.write("march.csv", csv("2x 1x 3x")), lambda: move(files, "march.csv", "z.csv")):
        if then == "a reset":
            reset_state(files.destination, "raw")
        change()
        assert not files.sync()
    assert_all_agree(files, "1b 2b 3x")


@pytest.mark.parametrize("settings", [{}, {"streams": {"t": {"replication": "full_table"}}}], ids=str)
def test_rotated_logs_keep_their_order(files, settings):
    for turn, rows in enumerate(("1a 2a", "1b", "3c")):
        for age in range(turn, 0, -1):
            move(files, f"app.{age - 1}.csv" if age > 1 else "app.csv", f"app.{age}.csv")
        assert not sync(files, settings, app=rows)
    assert_all_agree(files, "1b 2a 3c", **settings)


@KEYS
def test_a_file_that_moves_and_grows_after_a_reset_can_be_corrected(files, keys):
    files.stream["keys"] = keys
    assert not sync(files, orders="1a 2a")
    for _ in range(2):
        reset_state(files.destination, "raw")
    move(files, "orders.csv", "2024.csv")
    for rows in ("1a 2a 3a", "1b 2a 3a"):
        assert not sync(files, **{"2024": rows})
        assert live(files) == rows
    assert not files.destination.read_source("raw").facts.files_before_reset


def test_a_switch_from_append_to_merge_goes_by_the_files_order(files):
    for name, rows in (("p2", "1b"), ("p1", "1a 2a")):
        assert not sync(files, {"write": "append"}, **{name: rows})
    assert not files.sync(write="merge")
    assert_all_agree(files, "1b 2a", write="merge")
