"""No row goes while its file is not known to be read whole."""

import pytest

from sources.files.test_same_rows import A_OR_B, KEYS, as_released, csv, live, move, sync
from support.files_project import FilesProject
from support.warehouse import Warnings
from tapgate.core.bad_records import BadRecordFilter
from tapgate.pipeline.stored import dismiss


@pytest.fixture
def files(tmp_path):
    return FilesProject(tmp_path)


def kept(files):
    return files.column("select count(*) from bad where status = 'kept'")[0]


@pytest.mark.parametrize("then", ["nothing", "a move", "an upgrade"])
def test_a_row_stays_until_a_malformed_line_that_may_be_its_own_is_gone(files, then):
    files.stream["keys"], settings = ["id"], {"deletes": "hard"}
    assert not sync(files, settings, a="1a 2a 3a 4a 5a")
    if then == "an upgrade":
        as_released(files)
    for rows in ("1a 2a 4a 5b", "1a 2a 4a 5c"):
        files.write("a.csv", csv(rows) + "3,a,a\n")
        assert not files.sync(**settings)
        assert "such as line 6" in files.heard[0]
    if then == "a move":
        move(files, "a.csv", "b.csv")
        assert not files.sync(**settings)
    files.source(**settings).verify(files.destination, Warnings(), repair=True)
    assert (live(files), kept(files)) == ("1a 2a 3a 4a 5c", 1)
    assert not sync(files, settings, **{"b" if then == "a move" else "a": "1a 2a 4a 5c"})
    assert (live(files), kept(files)) == ("1a 2a 4a 5c", 0)


def test_a_repair_spares_a_row_that_the_last_release_kept_beside_a_malformed_line(files):
    files.stream["keys"] = ["id"]
    assert not sync(files, a="1a 2a")
    files.write("a.csv", csv("1a") + "2,a,a\n")
    assert not files.sync(write="merge")
    as_released(files)
    found = files.source().verify(files.destination, Warnings(), repair=True).streams["t"]
    assert "could not be read" in str(found.error)
    assert live(files) == "1a 2a"


def test_without_keys_such_a_file_waits_to_be_mended(files):
    assert not sync(files, a="1a 2a 3a")
    files.write("a.csv", csv("1a 2a") + "3,a,a\n")
    assert "such as line 4" in sync(files, b="4a")
    assert live(files) == "1a 2a 3a 4a"
    assert not sync(files, a="1a 2a")
    assert live(files) == "1a 2a 4a"


@KEYS
def test_a_line_that_was_malformed_all_along_keeps_no_row(files, keys):
    files.stream["keys"] = keys
    for rows in ("1a 2a 3a", "1a 2a"):
        files.write("a.csv", csv(rows) + "9,a,a\n")
        assert not files.sync()
    assert live(files) == "1a 2a"


@KEYS
@pytest.mark.parametrize(
    ("end", "settings"), [("\n", {}), ("", {}), ("\n", {"streams": {"t": {"replication": "full_table"}}})], ids=repr
)
def test_a_file_that_is_being_written_again_is_left_for_the_next_run(files, keys, end, settings):
    files.stream["keys"], whole = keys, "id,v\n1,aa\n2,aa\n3,aa\n4,aa" + end
    for content, is_cut in ((whole, False), (whole[:18], True), (whole, False)):
        files.write("a.csv", content)
        assert ("may still be being written" in (files.sync(**settings) or "")) == is_cut
        assert live(files) == "1aa 2aa 3aa 4aa"


def test_a_correction_needs_no_last_line_end(files):
    for rows in ("1,a\n2,a\n3,aa\n4,a\n", "1,a\n2,a\n3,aa", "1,a\n2,a\n3,a"):
        files.write("a.csv", "id,v\n" + rows)
        assert not files.sync()
    assert live(files) == "1a 2a 3a"


@pytest.mark.parametrize("bad", ["2,x\n", "2,a,a\n"], ids=["refused", "malformed"])
def test_a_dismissed_record_stays_dismissed_when_its_line_or_file_moves(files, bad):
    files.stream["schema"], settings = A_OR_B, {"contract": {"rules": "freeze-and-discard", "max_bad": 0}}
    files.write("a.csv", csv("1a") + bad)
    assert files.sync(**settings)
    dismiss(files.destination, "raw", BadRecordFilter(), False)
    files.write("a.csv", csv("0a 1a") + bad)
    assert not files.sync(**settings)
    move(files, "a.csv", "b.csv")
    assert not files.sync(**settings)
    files.write("b.csv", bad.replace("2", "3"), "ab")
    assert "max_bad" in files.sync(**settings)
