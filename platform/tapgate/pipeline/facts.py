"""What each commit of a run tells the destination to remember of its source."""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from tapgate.core.stored import HiddenFields, SourceFacts
from tapgate.pipeline.mask_history import MaskHistory
from tapgate.pipeline.parts import Moment, Part
from tapgate.pipeline.stream import StreamLoader
from tapgate.pipeline.stream_registry import StreamRegistry


class Facts:
    def __init__(self, registry: StreamRegistry, history: MaskHistory) -> None:
        self.current = history.stored.facts
        self._registry = registry
        self._history = history

    def for_commit(self, moment: Moment, ready: list[StreamLoader], parts: Mapping[StreamLoader, Part]) -> SourceFacts:
        selected_streams, facts = self._registry.selected_streams, self.current
        landing = [loader for loader in self._registry.loaders.values() if moment is Moment.SUCCESS or not loader.held]
        homes: dict[str, str | None] = dict(facts.routed_to)
        for loader in ready:
            if loader in parts or (loader.route.is_by_record and loader in landing):
                homes[loader.plan.id] = loader.head.home
        key_hashes = facts.key_hashes | {loader.plan.id: loader.key_hash for loader in landing}
        facts = replace(
            self.with_hidden_fields(ready, swapped_streams(parts), stores=True),
            key_hashes={stream: key_hash for stream, key_hash in key_hashes.items() if key_hash},
            routed_to={stream: home for stream, home in homes.items() if home is not None},
        )
        if not any(plan.range for plan in selected_streams.plans.values()):
            facts = replace(facts, unfinished=moment is Moment.CHECKPOINT)
        if moment is not Moment.SUCCESS or facts.settled or not parts:
            return facts
        expected = tuple(stream for stream in selected_streams.selected if stream not in selected_streams.plans)
        return replace(facts, settled=True, expected=expected)

    def with_hidden_fields(
        self, loaders: Iterable[StreamLoader], swapped: Collection[str], stores: bool
    ) -> SourceFacts:
        """`stores` says that the records which these streams have read are being stored."""
        hidden, masks = dict(self.current.hidden), dict(self.current.masks)
        for head in dict.fromkeys(loader.head for loader in loaders if loader.head.spoke or loader.head.seen):
            stream = head.plan.id
            known = hidden.pop(stream, HiddenFields())
            rules = self._history.rules_after(stream, stream in swapped)
            if stores and (head.seen or stream in swapped):
                masks.pop(stream, None)
            else:
                rules = known.rules | rules  # what a lifted mask hid stays so until records come without it
            if rules:
                hidden[stream] = replace(self._registry.hidden.watch(stream).memory(), rules=rules)
        return replace(self.current, hidden=hidden, masks=masks)


def swapped_streams(parts: Mapping[StreamLoader, Part]) -> set[str]:
    return {loader.plan.id for loader, part in parts.items() if part.swap}
