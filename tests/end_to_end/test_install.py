import shutil
import subprocess
import sys
from decimal import Decimal

import pytest

from support.harness import BIN, REPOSITORY, Folder, lacking

PACKAGED = ("pyproject.toml", "README.md", ".gitignore", "platform", "resources", "assets", "examples")


def call(*words, cwd):
    subprocess.run(words, cwd=cwd, check=True)


def as_wheel(checkout):
    call(BIN / "uv", "build", "--quiet", cwd=checkout)  # by way of the source archive
    return f"{next((checkout / 'dist').glob('*.whl'))}[all]"


def as_git_url(checkout):
    git = shutil.which("git") or lacking("git")
    call(git, "init", "--quiet", cwd=checkout)
    call(git, "add", ".", cwd=checkout)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    call(git, *author, "commit", "--quiet", "-m", "Test", cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("requirement", [as_wheel, as_git_url])
def test_an_install_runs_the_demo_outside_the_checkout(tmp_path, requirement):
    checkout, venv = tmp_path / "checkout", tmp_path / "venv"
    checkout.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, checkout / name)
    call(BIN / "uv", "venv", "--quiet", "--python", sys.executable, venv, cwd=tmp_path)
    pins = ("--constraints", REPOSITORY / "requirements-dev.txt")
    call(BIN / "uv", "pip", "install", "--quiet", "--python", venv, *pins, requirement(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)

    Folder(tmp_path, venv / "bin").run("init", "d", "--demo", PATH="/usr/bin:/bin")
    demo = Folder(tmp_path / "d", venv / "bin")
    demo.run("sync", PATH="/usr/bin:/bin")
    assert demo.rows("select count(*), count(*) filter (status = 'cancelled') from shop.orders") == [(37, 1)]
    assert demo.rows("select postcode, email from shop.customers where id = 5") == [("04109", None)]
    assert demo.rows("select price from shop.products where sku = 'POT-01'") == [(Decimal("29.95"),)]
    assert demo.rows("select field, action from shop._tapgate_bad_records order by field") == [
        ("email", "trimmed"),
        ("placedAt", "discarded"),
        ("status", "discarded"),
        ("total", "discarded"),
    ]
    shutil.rmtree(venv)
