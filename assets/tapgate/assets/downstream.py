"""The assets that depend on a source's streams."""

from collections.abc import Collection

import dagster as dg

from tapgate.assets.keys import stream_keys
from tapgate.project.source import Source


def downstream_assets(
    repository: dg.RepositoryDefinition, source: Source, streams: Collection[str]
) -> dict[str, list[str]]:
    """Return the assets that depend on each stream, however far down.

    A stream may have left the graph and still be another asset's dependency.
    """
    graph = repository.asset_graph
    found = {}
    for stream, key in stream_keys(source, streams).items():
        below: set[dg.AssetKey] = set()
        level = {key} if graph.has(key) else set()
        while level:
            level = {child for parent in level for child in graph.get(parent).child_keys} - below
            below |= level
        found[stream] = sorted(asset.to_user_string() for asset in below)
    return found
