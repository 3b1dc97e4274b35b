"""`_tapgate_loads` keeps a followed source's latest commits, all others, and all that tells of a stream's last run."""

from dataclasses import replace

import pytest

from tapgate.core.errors import ConfigError
from tapgate.core.load import Load, Tally, new_load_id
from tapgate.core.stored import SourceFacts
from tapgate.project.project import read_project


def test_old_loads_go_but_for_each_streams_last_run(dataset):
    destination = dataset.backend.open(dataset.folder, dataset.destination.dataset, dataset.told, kept_loads=2)
    dataset.load('SCHEMA t ["id"] {"id":{"type":"integer"}}\nRECORD t {"id":1}', source="other")
    runs = [
        ("plain", "rare"),
        ("plain", "busy"),
        ("a", "rare"),
        ("b", "rare"),
        ("b", "busy"),
        ("b", "rare"),
        *((run, "busy") for run in "cdef"),
    ]
    for revision, (run, stream) in enumerate(runs):
        load = Load("raw", revision, None, SourceFacts(), 1, run, tallies={stream: Tally(read=revision + 1)})
        load = replace(load, is_live=run != "plain", id=new_load_id(run != "plain"))
        destination.commit(load)
    destination.commit(load)  # as after a lost answer

    loads = destination.scan("_tapgate_loads").to_table().to_pylist()
    assert sorted((row["source"], row["revision"]) for row in loads) == [
        ("other", 1),
        *(("raw", n) for n in (1, 2, 4, 6, 8, 9, 10)),
    ]
    assert [tally.read for tally in destination.last_run("raw", "rare")] == [4, 6]
    assert [tally.read for tally in destination.last_run("raw", "busy")] == [10]
    assert dataset.told.heard == []


def test_a_project_keeps_a_thousand_unless_it_says_otherwise(project):
    for setting, kept in [("", 1000), ("retention: {loads: 5}", 5), ("retention: {loads: unlimited}", None)]:
        project.write("tapgate.yaml", f"destinations: {{w: {{url: 'duckdb:///w.duckdb'}}}}\nsources:\n{setting}")
        assert read_project(project.file).stores["w"].open("raw").address.kept_loads == kept
    project.write("tapgate.yaml", project.file.read_text().replace("unlimited", "all"))
    with pytest.raises(ConfigError, match=r"retention\.loads: must be a whole number from 1, or unlimited"):
        read_project(project.file)
