"""The columns that folder names such as `region=east` give their files."""

import re
from pathlib import PurePath
from urllib.parse import unquote

from tapgate.schema.values import printable

_PARTITION = re.compile(r"([^\W\d][^=]*)=(.*)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def folder_cells(path: str) -> dict[str, str | None]:
    """Give the values by column, unescaped as Hive and Spark escape them."""
    cells: dict[str, str | None] = {}
    for folder in PurePath(printable(path)).parent.parts:
        if found := _PARTITION.fullmatch(folder):
            name, value = (unquote(text, errors="backslashreplace") for text in found.groups())
            cells[name] = None if value in ("", _HIVE_NULL) else value
    return cells
