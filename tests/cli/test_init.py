import re

import pytest

from support.harness import REPOSITORY, Folder
from tapgate.cli.dagster_home import CONFIG
from tapgate.project.editor_schema import FILE as SCHEMA
from tapgate.project.project import read_project


def test_a_new_project_says_what_it_lacks_and_its_example_is_valid(project):
    project.run("init", "new")
    new = Folder(project.path / "new")
    assert "has no sources yet" in new.run("sync", exit=2).stderr
    new.write("tapgate.yaml", re.sub(r"(?m)^  # ", "  ", new.file.read_text()))
    assert list(read_project(new.file).sources) == ["shop"]


@pytest.mark.parametrize("options", [[], ["--demo"]])
def test_editors_are_pointed_to_the_schema(project, options):
    project.run("init", ".", *options)
    named = re.match(r"# yaml-language-server: \$schema=(.+)\n", project.file.read_text())[1]
    assert (project.path / named).read_text() == SCHEMA.read_text()


def test_the_schema_alone_is_written_again(project):
    assert "has no tapgate.yaml" in project.run("init", ".", "--schema-only", exit=2).stderr
    project.write("tapgate.yaml", "mine")
    old = project.write("tapgate.schema.json", "{}")
    done = project.run("init", ".", "--schema-only")
    assert "yaml-language-server" in done.stdout + done.stderr
    assert (old.read_text(), project.file.read_text()) == (SCHEMA.read_text(), "mine")


def test_init_never_overwrites(project):
    project.write("definitions.py", "mine")
    assert "definitions.py already exists" in project.run("init", ".", "--demo", exit=2).stderr
    assert [path.name for path in project.path.iterdir()] == ["definitions.py"]
    project.write(".gitignore", "mine")
    project.run("init", ".")
    assert (project.path / ".gitignore").read_text() == "mine"


def test_outside_a_project_the_error_says_how_to_make_one(project):
    assert "tapgate init" in project.run("state", "show", "shop", exit=2).stderr


def test_version(project):
    assert re.fullmatch(r"tapgate \d+\.\d+\.\d+\n", project.run("--version").stdout)


def test_the_checkout_has_the_dagster_home_that_projects_get():
    assert (REPOSITORY / "dagster_home" / "dagster.yaml").read_text() == CONFIG
