"""pyarrow imports NumPy and pandas where they are installed. That takes longer than a small load."""

import sys

_hidden: set[str] = set()


class _Absent:
    def find_spec(self, name: str, *_: object) -> None:
        if name in _hidden:
            raise ModuleNotFoundError(f"This command runs without {name}", name=name)


def hide_dataframe_libraries() -> None:
    _hidden.update(("numpy", "pandas"))
    sys.meta_path.insert(0, _Absent())


def allow_numpy() -> None:
    """pyarrow may have given up on it by now, so `to_numpy` cannot be counted on."""
    _hidden.discard("numpy")
