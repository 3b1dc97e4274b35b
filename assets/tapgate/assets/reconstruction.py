"""A run builds the assets that it was launched with, though its machine has another catalog or none."""

import msgspec

from tapgate.assets.dagster_compat import DefinitionsLoadContext, DefinitionsLoadType
from tapgate.assets.keys import stream_keys
from tapgate.assets.streams import KnownStreams, known_streams
from tapgate.project.source import Source


class _Outline(msgspec.Struct):
    """What decides the steps and keys. It is stored with each run, so it has no schemas."""

    names: dict[str, str]
    selected: list[str]


def streams_to_define(source: Source) -> KnownStreams:
    """Return the known streams or, in a run's process, those that the run was launched with.

    The code location notes its streams as reconstruction metadata, which Dagster hands to each run's process.
    """
    context, key = DefinitionsLoadContext.get(), f"tapgate/{source.name}"
    known = known_streams(source)
    outline = _Outline(source.asset_names.of(known.keys), list(known.selected))
    if context.load_type == DefinitionsLoadType.RECONSTRUCTION and key in context.reconstruction_metadata:
        launched = msgspec.json.decode(context.reconstruction_metadata[key], type=_Outline)
        if launched != outline:
            source.asset_names.adopt(launched.names)
            known = KnownStreams(stream_keys(source, launched.names), dict.fromkeys(launched.selected))
            outline = launched
    context.add_to_pending_reconstruction_metadata(key, msgspec.json.encode(outline).decode())
    return known
