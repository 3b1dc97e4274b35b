"""Asset keys of a source."""

from collections.abc import Iterable

import dagster as dg

from tapgate.project.catalog_cache import CATALOG_ASSET
from tapgate.project.source import Source


def catalog_key(source: Source) -> dg.AssetKey:
    return dg.AssetKey([source.name, CATALOG_ASSET])


def stream_keys(source: Source, streams: Iterable[str]) -> dict[str, dg.AssetKey]:
    return {stream: dg.AssetKey([source.name, name]) for stream, name in source.asset_names.of(streams).items()}
