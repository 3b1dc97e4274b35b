import re
import runpy

import pytest

from project.harness import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.glob("**/*.md"))]


def name_of(page):
    return str(page.relative_to(REPOSITORY))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """Spell each heading as GitHub does, which numbers the repeated ones."""
    found = []
    for heading in re.findall(r"(?m)^#+ (.+)", prose(page)):
        found.append(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return {*found, *(f"{anchor}-{number}" for anchor in found for number in range(1, found.count(anchor)))}


def test_generated_files_are_up_to_date():
    files = runpy.run_path(str(DOCS / "generate.py"))["generated_files"]()
    assert not [name_of(path) for path, text in files.items() if path.read_text() != text], "Run `make reference`"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
