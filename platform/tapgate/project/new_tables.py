"""Keep a database's catalog up to date with the tables that come and go.

The entries of the other tables stay as they were discovered. Each run reads their columns anyway, and a change to
them is for the drift review to judge.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tapgate.core.errors import ConfigError, SourceError, TapgateError
from tapgate.core.report import Observer
from tapgate.singer.catalog import Catalog, CatalogStream
from tapgate.sources.database.discovery import table_of


@dataclass
class CatalogUpdate:
    catalog: Catalog
    misfit: Callable[[Catalog], ConfigError | None]  # why the source's settings cannot be run with a catalog
    observer: Observer
    errors: list[TapgateError] = field(default_factory=list)  # of single tables, which stop no other

    def add(self, streams: Collection[CatalogStream]) -> None:
        """Add new tables, but for those that the settings of the source or of a glob do not fit."""
        together = self._with(streams)
        if self.misfit(together) and not self.misfit(self.catalog):
            for stream in streams:
                if error := self.misfit(self._with([stream])):
                    self.errors.append(ConfigError(f"The new table {table_of(stream)} is not loaded. {error}"))
                else:
                    self.catalog = self._with([stream])
        else:
            self.catalog = together
        if added := [stream.id for stream in streams if stream.id in self.catalog.streams]:
            self.observer.info(f"New at the source: {', '.join(added)}.")

    def drop(self, stream: CatalogStream) -> None:
        """Leave a dropped table out, and fail this one run so that it is noticed. Its stored rows stay."""
        rest = self._of([other for other in self.catalog.streams.values() if other.id != stream.id])
        if not self.misfit(rest):
            self.catalog = rest
            self.errors.append(
                SourceError(
                    f"Stream `{stream.id}`: {table_of(stream)} is gone, as it was dropped or renamed. Its loaded rows "
                    "stay. Later syncs leave it out until it is back, so nothing needs to be done."
                )
            )

    def _with(self, streams: Collection[CatalogStream]) -> Catalog:
        return self._of([*self.catalog.streams.values(), *streams])

    def _of(self, streams: list[CatalogStream]) -> Catalog:
        streams = sorted(streams, key=table_of)
        document = {**self.catalog.document, "streams": [stream.entry for stream in streams]}
        return Catalog(document, {stream.id: stream for stream in streams})
