"""Keeping hidden values out of a tap's log, where they stand after their field's name."""

import re
from collections.abc import Mapping

from tapgate.core.report import Observer
from tapgate.core.settings import LoadSettings
from tapgate.schema.field_names import FieldSet

# As in `'email': …`, `['email']:`, `email=…` and `(email)=(…)`.
_NAME = re.compile(r"""["'(]([^"'(){}:=]{1,100}?)\\?["')]\]?\s*[:=]|([\w-]{1,100})\s*[:=]""")
_DEBUG = re.compile(r"\b(?:DEBUG|TRACE)\b|\"level\": ?\"debug\"")
_LEFT_OUT = "(left out, as it may hold hidden values)"


class LogFilter(Observer):
    """Passes on what a source says, less its debug lines and all that follows a hidden field's name in a line."""

    def __init__(self, settings: LoadSettings, observer: Observer) -> None:
        patterns = {pattern for stream in settings.every for pattern in stream.exclude}
        names = {transform.field for transform in settings.transforms if transform.hides}
        last_names = {pattern.removesuffix(".*").rpartition(".")[2] for pattern in patterns}
        self._hidden = FieldSet(last_names, (name.rpartition(".")[2] for name in names))
        self._observer = observer

    def filtered(self, text: str) -> str:
        if not self._hidden:
            return text
        kept: list[str] = []
        cut_indent: int | None = None  # lines that are indented more than a cut one continue it
        for line in text.split("\n"):
            indent = len(line) - len(line.lstrip())
            if cut_indent is not None and indent > cut_indent:
                continue
            ends = [found.end() for found in _NAME.finditer(line) if (found[1] or found[2],) in self._hidden]
            ends += [found.end() for found in _DEBUG.finditer(line, 0, 160)]
            cut_indent = indent if ends else None
            kept.append(f"{line[: min(ends)]} {_LEFT_OUT}" if ends else line)
        return "\n".join(kept)

    def info(self, message: str) -> None:
        self._observer.info(self.filtered(message))

    def warning(self, message: str) -> None:
        self._observer.warning(self.filtered(message))

    def expect(self, rows: Mapping[str, int]) -> None:
        self._observer.expect(rows)

    def progress(self, read: Mapping[str, int]) -> None:
        self._observer.progress(read)
