"""Names and paths as users type them."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """The question with a space after it, or nothing where no choice is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"Did you mean `{by_lower_case[near[0]]}`? " if near else ""


def with_home(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, leaves a `~name` that is no user's as it is."""
    return Path(os.path.expanduser(Path(path)))  # noqa: PTH111
