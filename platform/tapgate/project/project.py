"""Find and read a project."""

from dataclasses import dataclass
from pathlib import Path

from tapgate.core.errors import ConfigError
from tapgate.project.config.document import Document, read_document
from tapgate.project.config.file import DestinationOptions, ProjectOptions, RetentionOptions
from tapgate.project.config.validation import nearest, validate
from tapgate.project.config.workers import Workers
from tapgate.project.retention import Retention
from tapgate.project.source import Source
from tapgate.project.store import Store, TargetSetup

PROJECT_FILE = "tapgate.yaml"


@dataclass(frozen=True)
class Project:
    file: Path
    stores: dict[str, Store]
    sources: dict[str, Source]
    workers: Workers | None = None

    @property
    def folder(self) -> Path:
        return self.file.parent

    def source(self, name: str) -> Source:
        if name not in self.all_sources():
            raise ConfigError(f"{self.file} has no source `{name}`. {nearest(name, self.sources)}")
        return self.sources[name]

    def all_sources(self) -> dict[str, Source]:
        if not self.sources:
            raise ConfigError(f"{self.file} has no sources yet. Add one under `sources`.")
        return self.sources


def read_project(file: Path) -> Project:
    file = file.absolute()
    document = read_document(file)
    options = validate(ProjectOptions, document)
    kept = options.retention or RetentionOptions()
    retention = Retention(
        kept.limit("days"), kept.limit("megabytes"), file.parent, tuple(options.sources), options.retention is not None
    )
    stores = {
        name: _store(name, destination, file.parent, document, kept.limit("loads"))
        for name, destination in options.destinations.items()
    }
    sources = {}
    for name, source in options.sources.items():
        if problem := options.misdirected(name):
            raise document.error(("sources", name, "destination"), problem)
        if other := options.sharing_slot(name):
            problem = f"is also the slot of `{other}`, and each would take the other's changes. Name one of its own."
            raise document.error(("sources", name, "database", "slot"), problem)
        destination = options.destination_of(name)
        sources[name] = Source(name, file.parent, destination, stores[destination], source, document, retention)
    workers = Workers(file.parent, options.workers, document) if options.workers else None
    return Project(file, stores, sources, workers)


def _store(name: str, options: DestinationOptions, folder: Path, document: Document, kept_loads: int | None) -> Store:
    def where(key: str) -> str:
        return document.where(("destinations", name, key))

    target = TargetSetup(options.target, options.config or {}, where("config")) if options.target else None
    # Not NAME.duckdb, which may hold the state of the warehouse that this name stood for before.
    url = options.url or f"duckdb:///{name}-state.duckdb"
    return Store(url, folder, where("url" if options.url else "target"), options.settings, target, kept_loads)


def find_project() -> Project:
    """Read the project of the current folder, or of the nearest one above it."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / PROJECT_FILE).is_file():
            return read_project(folder / PROJECT_FILE)
    raise ConfigError(
        f"There is no {PROJECT_FILE} in {here} or above it. Go to a project's folder, or make one: `tapgate init DIR`."
    )
