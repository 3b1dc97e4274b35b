"""Runs docs/guides/walkthrough.md."""

import os
import re
import shlex
import subprocess
from decimal import Decimal

from support.harness import BIN, PATIENCE_SECONDS, REPOSITORY, Folder

PAGE = REPOSITORY / "docs/guides/walkthrough.md"


def edit(folder, block):
    heading, *lines = block.splitlines(keepends=True)
    file = folder / heading.removeprefix("+++ ").strip()
    old, new = ("".join(line[1:] for line in lines if line.startswith(sign)) for sign in "-+")
    assert not old or file.read_text().count(old) == 1, block
    file.write_text(file.read_text().replace(old, new) if old else new)


def matches(shown, printed):
    """Columns may be of any width, and `...` is any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split()))


def test_the_page_does_what_it_shows(tmp_path):
    folder = tmp_path
    for kind, block in re.findall(r"```(\w+)\n(.*?)```\n", PAGE.read_text(), re.S):
        if kind == "diff":
            edit(folder, block)
            continue
        for command, shown, code in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", block, re.M):
            program, *words = shlex.split(command)
            if program == "cd":
                folder /= words[0]
                continue
            done = subprocess.run(
                [BIN / program, *words],
                cwd=folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=PATIENCE_SECONDS,
            )
            assert done.returncode == int(code or 0) and matches(shown, done.stdout), f"$ {command}\n{done.stdout}"

    orders = "select id, status, total, coupon from shop.orders where id = 1026 or id > 1040 order by id"
    assert Folder(folder).rows(orders) == [
        (1041, "paid", Decimal("6.50"), None),
        (1042, "paid", Decimal("12.40"), "SPRING"),
        (1043, "refunded", Decimal("19.50"), None),
    ]
