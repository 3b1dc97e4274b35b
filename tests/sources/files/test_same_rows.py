"""After a sync the live rows are the files', and no row goes on a guess."""

import gzip
import json
import os
import random

import pytest

from sources.files.test_source import TAP, parquet
from support.files_project import FilesProject
from support.seeds import seeds
from support.warehouse import Warnings
from tapgate.pipeline.stored import read_state, reset_state, set_state

KEYS = pytest.mark.parametrize("keys", [[], ["id"]], ids=["no keys", "keys"])
A_OR_B = {"properties": {"id": {"type": "integer"}, "v": {"type": "string", "enum": ["a", "b"]}}}
HASHED = {"transforms": [{"field": "id", "type": "HASH", "key": "k" * 32}]}


@pytest.fixture
def files(tmp_path):
    return FilesProject(tmp_path)


def csv(rows):
    """`1a 2b` is two rows."""
    return "id,v\n" + "".join(f"{row[:-1]},{row[-1]}\n" for row in rows.split())


def sync(files, settings=None, **contents):
    """Write those files, sync, and return the run's error."""
    for name, rows in contents.items():
        files.write(f"{name}.csv", csv(rows))
    return files.sync(**settings or {})


def live(files, table="t"):
    return " ".join(files.column(f"select id || v from {table} where _sdc_deleted_at is null order by 1"))


def move(files, old, new):
    (files.folder / "in" / new).parent.mkdir(exist_ok=True)
    (files.folder / "in" / old).rename(files.folder / "in" / new)


def sent(files):
    return files.report.streams["t"].read


def as_released(files):
    """Leave in the state only what the last release kept."""
    state = json.loads(read_state(files.destination, "raw"))
    marks = state["bookmarks"]["t"]["files"]
    for name, mark in marks.items():
        marks[name] = {"size": mark["size"], "sha256": mark["sha256"]}
    set_state(files.destination, "raw", json.dumps(state))


@KEYS
def test_a_correction_supersedes_the_files_bad_records_and_no_others(files, keys):
    files.stream |= {"keys": keys, "schema": A_OR_B}
    settings = {"contract": {"rules": "freeze-and-discard"}}
    files.write("a.csv", csv("1a 2x") + "3\n")
    assert not sync(files, settings, b="4x")
    assert not sync(files, settings, a="1a 3b")
    assert live(files) == "1a 3b"
    assert files.column("select status from bad order by _tapgate_sequence") == ["superseded", "superseded", "kept"]


@KEYS
@pytest.mark.parametrize("settings", [{}, {"nesting": "flatten"}, {"route": {"table": "t_{kind}"}}, HASHED], ids=str)
def test_a_correction_is_known_through_masks_routes_and_a_new_column(files, keys, settings):
    files.stream["keys"] = keys
    for ids, more in (("123", {}), ("13", {"new": 1})):
        rows = ({"id": id, "kind": "odd" if id != "2" else "even", "o": {"n": 1}} | more for id in ids)
        files.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        assert not files.sync(**settings)
    counts = (
        files.column(f"select count(*) from {name} where _sdc_deleted_at is null") for name in files.rows("TABLES")
    )
    assert sum(count for (count,) in counts) == 2


@pytest.mark.parametrize(
    ("keys", "rewritten", "write", "kept"),
    [
        ([], "4b 5b", "append", "1a 2a 3a 4b 5b"),
        ([], "", "append", "1a 2a 3a"),
        (["id"], "2b 3b 4b", "merge", "1a 2b 3b 4b"),
        (["id"], "3a 4b 5b", "merge", "1a 2a 3a 4b 5b"),
    ],
    ids=["other rows", "no rows", "some keys", "the row at the bookmark"],
)
@pytest.mark.parametrize("is_reset", [False, True])
def test_what_may_be_the_next_delta_stops_until_a_choice_is_made(files, keys, rewritten, write, kept, is_reset):
    files.stream["keys"] = keys
    assert not sync(files, a="1a 2a 3a")
    if is_reset:
        reset_state(files.destination, "raw")
    said = sync(files, a=rewritten)
    assert "in/a.csv" in said and f"`write: {write}`" in said and "`replication: full_table`" in said
    assert live(files) == "1a 2a 3a"
    assert not files.sync(write=write)
    assert live(files) == kept


def test_only_the_stream_in_doubt_stops(files):
    settings = {"files": {"t": {"path": "in/a*"}, "u": {"path": "in/b*"}}}
    assert not sync(files, settings, a="1a", b1="1a")
    assert sync(files, settings, a="2a", b2="2a")
    assert (live(files), live(files, "u")) == ("1a", "1a 2a")


def test_a_file_that_keeps_its_keys_may_change_every_value(files):
    files.stream["keys"] = ["id"]
    assert not sync(files, a="1a 2a")
    assert not sync(files, a="2b 3b 1b")
    assert live(files) == "1b 2b 3b"


@pytest.mark.parametrize(("keys", "write"), [([], "append"), (["id"], "merge")])
@pytest.mark.parametrize("by_last_release", [True, False])
def test_rows_of_a_files_earlier_versions_are_not_dropped(files, keys, write, by_last_release):
    files.stream["keys"] = keys
    for rows in ("1a", "2a 3a 4a"):
        assert not sync(files, {"write": write}, a=rows, b="7a 8a")
    if by_last_release:
        as_released(files)
        assert not sync(files, b="7a")  # which has had one version
    before = live(files)
    assert "earlier versions" in sync(files, a="2a 3a 4b")
    assert live(files) == before == ("1a 2a 3a 4a 7a" if by_last_release else "1a 2a 3a 4a 7a 8a")


@KEYS
def test_a_state_reset_doubles_nothing_and_keeps_the_rows_of_deleted_files(files, keys):
    files.stream["keys"] = keys
    assert not sync(files, a="1a", b="2a 3a", c="4a")
    (files.folder / "in/a.csv").unlink()
    reset_state(files.destination, "raw")
    files.write("c.csv", b"\xff")
    assert "in/c.csv was not read" in sync(files, b="2a")
    assert not sync(files, c="4a")
    assert live(files) == "1a 2a 4a"


@KEYS
@pytest.mark.parametrize(
    ("start", "rest", "rows"),
    [("id,v\n12,a", "b\n", "12ab"), ("id,v\n1,a\n2", "3,b\n", "1a 23b"), ('id,v\n1,a\n2,"b\n', 'c"\n', "1a 2b\nc")],
    ids=["a value", "too few cells", "an open quote"],
)
def test_a_half_written_row_does_not_stay(files, keys, start, rest, rows):
    files.stream["keys"] = keys
    for part in (start, rest):
        files.write("a.csv", part, "ab")
        assert not files.sync()
    assert live(files) == rows
    assert "kept" not in files.column("select status from bad")


@KEYS
def test_new_and_grown_files_cost_no_delete(files, keys):
    files.stream["keys"] = keys
    assert not sync(files, a="1a", b="2a")
    (files.folder / "in/a.csv").unlink()
    files.write("b.csv", "3,a\n", "ab")
    files.execute("update raw.t set _sdc_source_file = 'in/c.csv' where id = 1")  # a delete for c.csv would take it
    assert not sync(files, c="4a")
    assert (live(files), sent(files)) == ("1a 2a 3a 4a", 2)


def test_a_move_is_known_after_a_state_reset_too(files):
    assert not sync(files, a="1a 2a", b="3a", c="3a")
    reset_state(files.destination, "raw")
    move(files, "a.csv", "d.csv")
    (files.folder / "in/b.csv").unlink()
    assert not files.sync()
    assert live(files) == "1a 2a 3a 3a"


def test_a_move_takes_the_rows_along_and_a_copy_adds_them(files):
    files.stream["path"] = "in/**/*.csv"
    files.write("day=1/a.csv", csv("1a"))
    assert not files.sync()
    move(files, "day=1/a.csv", "day=2/b.csv")
    assert not files.sync()
    files.write("day=3/b.csv", csv("1a"))
    assert not files.sync()
    assert files.placed("day") == [["in/day=2/b.csv", 2, 2], ["in/day=3/b.csv", 2, 3]]


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_file_like_one_that_went_long_ago_is_a_move_only_by_its_time(files, is_moved):
    os.utime(files.write("a.csv", csv("1a")), (1, 1))
    assert not files.sync()
    move(files, "a.csv", "../away.csv")
    assert not files.sync()
    if is_moved:
        move(files, "../away.csv", "b.csv")
    assert not sync(files, **{} if is_moved else {"b": "1a"})
    assert live(files) == ("1a" if is_moved else "1a 1a")


def test_rotated_logs_load_each_line_once(files):
    files.stream["format"] = "jsonl"
    log, older = files.folder / "in/app.log", files.folder / "in/app.log.1"
    for day in range(1, 6):
        files.write("app.log", f'{{"id": {day}, "v": "a"}}\n', "ab")
        assert not files.sync()
        files.write("app.log", f'{{"id": {day}, "v": "b"}}\n', "ab")
        if older.exists():
            files.write("app.log.2.gz", gzip.compress(older.read_bytes()))
        log.rename(older)
    assert not files.sync()
    assert live(files) == "1a 1b 2a 2b 3a 3b 4a 4b 5a 5b"


def test_a_catalog_that_says_full_table_doubles_nothing_and_deletes_no_files_rows_unasked(files):
    files.write("a.csv", csv("1a"))
    catalog = files.source().discover(Warnings()).to_json().replace("INCREMENTAL", "FULL_TABLE")
    (files.folder / "c.json").write_text(catalog)
    for _ in range(2):
        assert not sync(files, {"catalog": "c.json"}, b="2a")
    (files.folder / "in/a.csv").unlink()
    assert "in/a.csv is gone" in files.sync(catalog="c.json")
    assert live(files) == "1a 2a"


def test_rows_that_a_rename_has_doubled_are_found_by_verify(files):
    os.utime(files.write("a.csv", csv("1a")), (1, 1))
    assert not sync(files, {"write": "append"}, c="1a")
    move(files, "a.csv", "b.csv")
    (files.folder / "in/c.csv").unlink()  # which was only alike
    assert not files.sync(write="append")  # as the last release did by default
    assert files.source(write="append").verify(files.destination, Warnings()).streams["t"].matches
    assert files.source().verify(files.destination, Warnings(), repair=True).streams["t"].extra == 1
    assert sorted(files.column("select _sdc_source_file from t")) == ["in/b.csv", "in/c.csv"]


def test_append_keeps_appending(files):
    for rows in ("1a 2a", "1a 2b"):
        assert not sync(files, {"write": "append"}, a=rows)
    assert live(files) == "1a 1a 2a 2b"


@pytest.mark.parametrize("how", ["excluded", "masked", "its own", "loaded without it"])
def test_rows_that_do_not_name_their_file_are_not_doubled(files, how):
    settings = {
        "excluded": {"exclude": ["_sdc_source_file"]},
        "masked": {"transforms": [{"field": "_sdc_source_file", "type": "MASK-HIDDEN"}]},
    }.get(how, {})
    first = {"tap": TAP, "config": {"streams": {"t": files.stream}}} if how == "loaded without it" else settings
    own = {"_sdc_source_file": "first.csv"} if how == "its own" else {}
    files.write("a.json", json.dumps([{"id": 1, "v": "a"} | own, {"id": 2, "v": "a"} | own]))
    assert not files.sync(**first)
    assert not sync(files, settings, b="3a")
    files.write("a.json", json.dumps([{"id": 1, "v": "a"} | own, {"id": 2, "v": "b"} | own]))
    assert "`_sdc_source_file` does not say" in files.sync(**settings)
    assert live(files) == "1a 2a 3a"


def test_with_keys_such_rows_are_updated_until_a_key_is_in_no_file(files):
    files.stream["keys"], settings = ["id"], {"exclude": ["_sdc_source_file"]}
    assert not sync(files, settings, a="1a 2a 3a", b="1b 2b")
    assert not sync(files, settings, a="1c 2c 3c", b="1b")
    assert live(files) == "1b 2c 3c"
    assert "`write: merge`" in sync(files, settings, a="1c 2c")


@pytest.mark.parametrize("settings", [{}, HASHED, {"write": "merge"}], ids=["plain", "hashed", "merge"])
def test_an_older_file_does_not_undo_a_newer_one_which_is_not_read_again(files, settings):
    files.stream["keys"] = ["id"]
    assert not sync(files, settings, p2="1b 2b", p4="1d 5d 6d")
    for name, rows in (("p2", "1x 2x"), ("p2", "1x 2x 5x 3x"), ("p1", "6y 2y 4y")):
        assert not sync(files, settings, **{name: rows})
        assert sent(files) == 1
    assert files.column("select v from t order by v") == ["d", "d", "d", "x", "x", "y"]


def test_outdated_rows_are_left_out_of_columns_too(files):
    files.stream["keys"] = ["id"]
    assert not sync(files, b="0b")
    files.write("2.parquet", parquet({"id": [2], "v": ["b"]}))
    assert not files.sync()
    files.write("1.parquet", parquet({"id": [1, 2, 3], "v": ["a"] * 3}))
    assert not files.sync()
    assert live(files) == "0b 1a 2b 3a"


def test_a_deleted_file_outranks_an_old_file_but_not_a_new_one(files):
    files.stream["keys"] = ["id"]
    assert not sync(files, b="1b 2b 3b", z="1z 4z")
    (files.folder / "in/z.csv").unlink()
    assert not sync(files, b="1b 2b 3x", c="4c")
    assert live(files) == "1z 2b 3x 4c"


def test_a_key_that_leaves_a_file_regains_an_earlier_files_row(files):
    files.stream["keys"] = ["id"]
    assert not sync(files, a="1a 2a 7a", b="1b 8b", c="1c 3c 4c 5c")
    assert not sync(files, c="4c 5c")
    assert (live(files), sent(files)) == ("1b 2a 4c 5c 7a 8b", 4)


def test_an_older_file_does_not_bring_back_a_deleted_key(files):
    files.stream["keys"] = ["id"]
    files.write("b.jsonl", '{"id": 1, "_sdc_deleted_at": "2025-01-01T00:00:00Z"}\n')
    for rows in ("1a 2a", "1a 2b"):
        assert not sync(files, {"deletes": "hard"}, a=rows)
    assert live(files) == "2b"


def test_an_older_file_does_not_supersede_a_newer_ones_bad_record(files):
    files.stream |= {"keys": ["id"], "schema": A_OR_B}
    settings = {"contract": {"rules": "freeze-and-discard"}}
    assert not sync(files, settings, a="1a 2a", b="1x")
    assert not sync(files, settings, a="1a 2b")
    assert files.column("select record ->> 'v' from bad where status = 'kept'") == ["x"]


def test_the_tap_sends_the_newer_files_again_after_an_older_one(files):
    settings = {"tap": TAP, "config": {"streams": {"t": files.stream | {"keys": ["id"]}}}}
    assert not sync(files, settings, p2="1b")
    assert not sync(files, settings, p1="1a 2a")
    assert live(files) == "1b 2a"


def test_unsynced_names_the_new_changed_and_deleted_files(files):
    assert not sync(files, a="1a", b="2a", c="3a")
    reader, state = files.source().reader(), read_state(files.destination, "raw")
    assert reader.unsynced("t", state) is None
    for name, rows in (("a", "1a"), ("b", "2b"), ("d", "4a")):
        files.write(f"{name}.csv", csv(rows))
    (files.folder / "in/c.csv").unlink()
    assert reader.unsynced("t", state).values == ("in/b.csv", "in/c.csv", "in/d.csv")


@KEYS
@seeds(2)
def test_random_changes_end_as_the_files_give_them_in_order_of_arrival(files, seed, keys):
    chance, held = random.Random(seed), {}
    files.stream["keys"] = keys

    def some_rows(count):
        return [f"{chance.randrange(30)}{chance.choice('abcdefgh')}" for _ in range(count)]

    for _ in range(12):
        order = list(held)
        for _ in range(chance.randint(1, 3)):
            free = chance.choice([name for name in "abcdefghijklmnopqrstuvwxyz" if name not in held])
            name = chance.choice(list(held) or [None])
            match name and chance.choice(["new", "grow", "correct", "correct", "move", "reset"]):
                case None | "new":
                    held[name := free] = some_rows(8)
                case "grow":
                    held[name] += some_rows(2)
                case "correct":
                    held[name][chance.randrange(len(held[name]))] = some_rows(1)[0]
                case "move":  # alone, as a file that is also changed is a new one
                    if list(held) == order and not files.sync():
                        move(files, f"{name}.csv", f"{free}.csv")
                        held = {free if old == name else old: rows for old, rows in held.items()}
                        order = list(held)
                    break
                case "reset":
                    reset_state(files.destination, "raw")
            files.write(f"{name}.csv", csv(" ".join(held[name])))
        if said := files.sync(checkpoint={"rows": 1}):
            assert keys and "--full-refresh" in said and not files.sync(full_refresh=True)
        held = {name: held[name] for name in (*order, *sorted(held.keys() - set(order)))}
        rows = [row for rows in held.values() for row in rows]
        assert live(files) == " ".join(sorted({row[:-1]: row for row in rows}.values() if keys else rows))
