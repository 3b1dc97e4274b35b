"""A catalog's selected streams, for comparing. A setting that no longer fits is left out, as that is drift too."""

import glob
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from tapgate.contracts.drift import StreamOutline
from tapgate.core.settings import LoadSettings, StreamSettings
from tapgate.singer.catalog import Catalog, CatalogStream
from tapgate.singer.selection import SelectionError, select
from tapgate.singer.selection_fields import find_field


def outlines(catalog: Catalog, patterns: Sequence[str] | None, settings: LoadSettings) -> dict[str, StreamOutline]:
    return {id: _outline(catalog.streams[id], settings.of(id)) for id in _chosen(catalog, patterns)}


def _chosen(catalog: Catalog, patterns: Sequence[str] | None) -> Collection[str]:
    with suppress(SelectionError):
        return select(catalog, patterns, LoadSettings()).streams.keys()
    wanted = [pattern for pattern in patterns or () if not pattern.startswith("!")] or ["*"]
    unwanted = [pattern[1:] for pattern in patterns or () if pattern.startswith("!")]
    usable = [id for id, stream in catalog.streams.items() if stream.metadata().inclusion != "unsupported"]
    return [id for id in usable if _matches(id, wanted) and not _matches(id, unwanted)]


def _matches(id: str, patterns: Sequence[str]) -> bool:
    return any(id == pattern or fnmatchcase(id, pattern) for pattern in patterns)


def _outline(stream: CatalogStream, settings: StreamSettings) -> StreamOutline:
    alone = Catalog({}, {stream.id: stream})
    for tried in _ever_fewer(stream, settings):
        with suppress(SelectionError):
            chosen = select(alone, [glob.escape(stream.id)], LoadSettings(streams={stream.id: tried})).streams
            found = chosen[stream.id]
            return StreamOutline(found.schema, found.keys, found.replication_key, found.deselected)
    return StreamOutline(stream.schema, stream.keys)


def _ever_fewer(stream: CatalogStream, given: StreamSettings) -> Iterator[StreamSettings]:
    fitting = tuple(dotted for dotted in given.exclude if find_field(stream.schema, dotted, exact=False).possible)
    for exclude in (fitting, ()):
        for keys in (given.keys, None):
            settings = replace(given, exclude=exclude, keys=keys, write=None)
            yield settings
            yield replace(settings, replication=None, replication_key=None)
