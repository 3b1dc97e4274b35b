"""What each commit of a run tells the destination to remember of its source."""

import time
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from tapgate.core.stored import HiddenFields, SourceFacts
from tapgate.pipeline.mask_history import MaskHistory
from tapgate.pipeline.parts import Part
from tapgate.pipeline.stream import Status, StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry
from tapgate.pipeline.table import TableLoader


class Facts:
    def __init__(self, registry: StreamRegistry, history: MaskHistory) -> None:
        self.current = history.stored.facts
        self._registry = registry
        self._history = history

    def for_commit(
        self, is_final: bool, ready: list[TableLoader], parts: Mapping[TableLoader, Part], is_live: bool
    ) -> SourceFacts:
        selected, streams = self._registry.selected_streams, self._registry.streams.values()
        storing = dict.fromkeys(loader.stream for loader in ready)
        failed = [stream for stream in streams if stream.status is Status.FAILED and stream not in storing]
        landing = [
            stream for stream in streams if stream.status is Status.DONE or not (stream.is_held or stream in failed)
        ]
        homes: dict[str, str | None] = dict(self.current.routed_to)
        for loader in ready:
            if loader in parts or (loader.stream.route.is_by_record and loader.stream in landing):
                homes[loader.plan.id] = loader.stream.home
        key_hashes = self.current.key_hashes | {stream.id: stream.key_hash for stream in landing}
        facts = replace(
            self.with_hidden_fields([*storing, *failed], swapped_streams(parts), storing),
            key_hashes={stream: key_hash for stream, key_hash in key_hashes.items() if key_hash},
            routed_to={stream: home for stream, home in homes.items() if home is not None},
        )
        if not any(plan.range for plan in selected.plans.values()):
            # A followed stream that has caught up is current at each commit.
            followed = {stream for stream in landing if is_live and stream.status is Status.READING and stream.spoke}
            current = (stream.id for stream in landing if stream.status is Status.DONE or stream in followed)
            synced = facts.synced | dict.fromkeys(current, round(time.time(), 3))
            facts = replace(facts, unfinished=not is_final, synced=synced)
        if facts.settled or not parts or any(stream.status is not Status.DONE for stream in streams):
            return facts
        expected = tuple(stream for stream in selected.selected if stream not in selected.plans)
        return replace(facts, settled=True, expected=expected)

    def with_hidden_fields(
        self, streams: Iterable[StreamLoader], swapped: Collection[str], storing: Collection[StreamLoader]
    ) -> SourceFacts:
        """`storing` are the streams whose records are being stored."""
        hidden, masks = dict(self.current.hidden), dict(self.current.masks)
        for stream in streams:
            if not (stream.spoke or stream.seen):
                continue
            known = hidden.pop(stream.id, HiddenFields())
            rules = self._history.rules_after(stream.id, stream.id in swapped)
            if stream in storing and (stream.seen or stream.id in swapped):
                masks.pop(stream.id, None)
            else:
                rules = known.rules | rules  # what a lifted mask hid stays so until records come without it
            if rules:
                hidden[stream.id] = replace(self._registry.hidden.watch(stream.id).memory(), rules=rules)
        return replace(self.current, hidden=hidden, masks=masks)


def swapped_streams(parts: Mapping[TableLoader, Part]) -> set[str]:
    return {loader.plan.id for loader, part in parts.items() if part.swap}
