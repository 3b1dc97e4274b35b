"""What a project remembers of a source's streams, so that definitions are built without running its tap."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tapgate.core.errors import TapgateError
from tapgate.schema.names import Naming
from tapgate.singer.catalog import Catalog

CATALOG_ASSET = "_catalog"


@dataclass(frozen=True)
class CatalogCache:
    """A file of the fingerprint of what was discovered with, a newline, and the catalog."""

    path: Path
    fingerprint: Callable[[], str]

    def read(self, allow_stale: bool = False) -> Catalog | None:
        """Read the cached catalog, if there is one. A damaged file counts as none, since discovery makes it again."""
        wanted = None if allow_stale else self.fingerprint()
        try:
            fingerprint, _, text = self.path.read_text(encoding="utf-8").partition("\n")
            return Catalog.parse(text, str(self.path)) if wanted in (None, fingerprint) else None
        except (OSError, UnicodeDecodeError, TapgateError):
            return None

    def write(self, catalog: Catalog) -> None:
        """Write the catalog, unless the file holds the same, as a change to it reloads the UI's definitions."""
        text = f"{self.fingerprint()}\n{catalog.to_json()}"
        with suppress(OSError, UnicodeDecodeError):
            if self.path.read_text(encoding="utf-8") == text:
                return
        replace_file(self.path, text)


@dataclass(frozen=True)
class AssetNames:
    """The last part of each stream's asset key. Names are remembered, so that a new stream never takes an old one's."""

    path: Path

    def of(self, streams: Iterable[str]) -> dict[str, str]:
        """Return the asset name of each stream. Give every stream of the catalog, so that `select` changes no name."""
        known, streams = self.known(), list(streams)
        new = [stream for stream in streams if stream not in known]
        names = known | Naming(max_bytes=120, ascii_only=True).assign(new, {CATALOG_ASSET, *known.values()})
        return {stream: names[stream] for stream in streams}

    def remember(self, streams: Iterable[str]) -> None:
        known = self.known()
        if (names := known | self.of(streams)) != known:
            replace_file(self.path, json.dumps(names, indent=1))

    def adopt(self, names: Mapping[str, str]) -> None:
        """Take the names that another machine has given, in place of any given here."""
        known, taken = self.known(), set(names.values())
        if (merged := {stream: name for stream, name in known.items() if name not in taken} | dict(names)) != known:
            replace_file(self.path, json.dumps(merged, indent=1))

    def known(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


def replace_file(path: Path, text: str) -> None:
    """Replace a file in one step. Writers take turns at one draft, so the next takes over what a killed one left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.partial")
    while True:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), draft.stat()):  # or the writer before has moved it
                    file.truncate()
                    file.write(text)
                    file.flush()
                    draft.replace(path)
                    return
