"""The last discovered catalog of a source, from which definitions are built without running its tap."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tapgate.model.errors import TapgateError
from tapgate.singer.catalog import Catalog


@dataclass(frozen=True)
class CatalogCache:
    """A file of the fingerprint of what was discovered with, a newline, and the catalog."""

    path: Path
    fingerprint: str

    def read(self, allow_stale: bool = False) -> Catalog | None:
        """None where there is none. A damaged file counts as none, since discovery makes it again."""
        try:
            fingerprint, _, text = self.path.read_text(encoding="utf-8").partition("\n")
            return Catalog.parse(text, str(self.path)) if allow_stale or fingerprint == self.fingerprint else None
        except (OSError, UnicodeDecodeError, TapgateError):
            return None

    def write(self, catalog: Catalog) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=self.path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(f"{self.fingerprint}\n{catalog.to_json()}")
            Path(name).replace(self.path)
        finally:
            Path(name).unlink(missing_ok=True)
