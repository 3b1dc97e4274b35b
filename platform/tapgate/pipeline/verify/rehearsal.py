"""Dry runs of a source, which give the load that a sync would commit."""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

from tapgate.core.load import Load
from tapgate.core.report import Observer, RunReport
from tapgate.core.settings import CheckpointSettings, LoadSettings, Mode, StreamSettings
from tapgate.destinations.base import Destination
from tapgate.pipeline.sync import sync_source
from tapgate.singer.selection import Selection
from tapgate.sources.base import Reader

_NO_CHECKPOINTS = CheckpointSettings(rows=sys.maxsize, seconds=float("inf"))


class Rehearsal(NamedTuple):
    report: RunReport
    load: Load | None  # None where no stream was read to its end


@dataclass(frozen=True)
class VerifiedSource:
    """The caller holds its lock."""

    name: str
    reader: Reader
    selection: Selection
    settings: LoadSettings
    destination: Destination
    observer: Observer

    def read_whole(self, streams: list[str]) -> Rehearsal:
        """Read all rows of those streams, and no log."""
        # A tap's incremental stream starts from the beginning without its bookmark, and may know no other way.
        is_tap = self.selection.kind == "tap"
        kept = [id for id, stream in self.selection.streams.items() if is_tap and stream.replication != "log_based"]
        return self._rehearse({id: _replacing(self.settings.of(id)) for id in streams}, kept)

    def read_changes(self, streams: list[str]) -> Rehearsal:
        """Read what the next sync of those streams would. No position moves."""
        return self._rehearse({id: self.settings.of(id) for id in streams}, streams)

    def _rehearse(self, own: dict[str, StreamSettings], with_their_method: list[str]) -> Rehearsal:
        selected = {
            id: stream if id in with_their_method else replace(stream, replication="full_table")
            for id, stream in self.selection.streams.items()
        }
        streams = {**self.settings.streams, **{id: _lenient(settings) for id, settings in own.items()}}
        loads: list[Load] = []
        report = sync_source(
            self.reader,
            replace(self.selection, streams=selected),
            self.destination,
            self.name,
            replace(self.settings, streams=streams, checkpoint=_NO_CHECKPOINTS),
            self.observer,
            list(own),
            dry_run=True,
            on_load=loads.append,
        )
        return Rehearsal(report, loads[-1] if loads else None)


def _replacing(settings: StreamSettings) -> StreamSettings:
    key_scope = "table" if settings.write == "append" else settings.key_scope  # appended rows never move
    return replace(settings, write="replace", key_scope=key_scope, missing_fields=settings.missing_fields or "clear")


def _lenient(settings: StreamSettings) -> StreamSettings:
    """Give it a contract that sorts records as its own does, but neither stops nor fails the read."""
    stopping = {what: Mode.DISCARD for what, mode in settings.contract.modes.items() if mode is Mode.RAISE}
    return replace(settings, contract=replace(settings.contract, max_bad=None, **stopping))  # type: ignore[arg-type]
