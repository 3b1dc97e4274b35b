"""How much Dagster keeps of a project's runs."""

from dataclasses import dataclass
from pathlib import Path

from tapgate.project.store import WORK_FOLDER

DAGSTER_HOME = "dagster_home"


@dataclass(frozen=True)
class Retention:
    days: int | None  # None for no limit
    megabytes: int | None
    folder: Path  # the project's
    sources: tuple[str, ...]
    is_asked_for: bool  # tapgate.yaml has `retention`

    def applies_to(self, home: Path) -> bool:
        """Tell whether to prune the Dagster instance in that folder. One of the user's own is left alone unasked."""
        own = (self.folder / DAGSTER_HOME, self.folder / WORK_FOLDER / DAGSTER_HOME)
        return self.is_asked_for or home.resolve() in {folder.resolve() for folder in own}
