"""What a target is told of swaps and activations. One that would retire the wrong rows is held back."""

from collections.abc import Callable
from dataclasses import dataclass

from tapgate.core.load import Load, TableLoad
from tapgate.destinations.base import Destination


@dataclass(frozen=True)
class VersionPlan:
    of_all: int | None = None  # in place of every record's version
    of_unversioned: int | None = None  # for those from `since` on
    since: int = 0
    activate: int | None = None

    def version(self, own: int | None, sequence: int) -> int | None:
        if self.of_all is not None:
            return self.of_all
        return self.of_unversioned if own is None and sequence >= self.since else own


class Versions:
    """What must outlast a run is a note in the companion, made before the target hears of it."""

    def __init__(self, companion: Destination) -> None:
        self._companion = companion
        self._unversioned: dict[tuple[str, str], int] = {}  # by source and stream, the last run that sent such rows

    def sent_unversioned(self, load: Load, part: TableLoad) -> None:
        self._unversioned[load.source, part.table.stream] = load.run_sequence

    def plan(self, load: Load, part: TableLoad, spares_rows: bool, warn: Callable[[str], None]) -> VersionPlan:
        # A swap at a checkpoint only clears the bad records of a table that starts anew.
        if part.is_swapped and not load.facts.unfinished:
            version = self._for_swap(load, part)
            return VersionPlan(of_all=version, activate=version)
        wanted = part.activation or part.table.pending
        if wanted is None:
            return VersionPlan()
        came_early = self._unversioned.get((load.source, part.table.stream), 0) >= wanted.since
        if came_early:
            self._note(load, part, "unversioned", wanted.since)
        if not part.activation:
            return VersionPlan(of_unversioned=wanted.version, since=wanted.since)
        obstacle = None
        if came_early or self._noted(load, part, "unversioned") == wanted.since:
            obstacle = "current rows went to the target with no version, at a checkpoint before it. Raise `checkpoint`"
        elif spares_rows:
            obstacle = "it would retire rows whose new record was kept aside. Mend those records or the contract"
        elif wanted.version < (swapped := self._noted(load, part, "swap")):
            obstacle = f"the target has the later version {swapped}, from a replace. Use `write: replace`"
        if obstacle:
            warn(f"the target keeps rows that the source no longer has. ACTIVATE_VERSION is not sent, as {obstacle}")
        return VersionPlan(None, wanted.version, wanted.since, None if obstacle else wanted.version)

    def _for_swap(self, load: Load, part: TableLoad) -> int:
        """Choose a swap's version: the tap's own if that is new, so that its later ones pass it."""
        last = max(self._noted(load, part, "swap"), (part.before and part.before.active_version) or 0)
        own = part.activation.version if part.activation else 0
        version = own if own > last else max(int(load.time.timestamp() * 1000), last + 1)
        self._note(load, part, "swap", version)
        return version

    def _noted(self, load: Load, part: TableLoad, what: str) -> int:
        return int(next(iter(self._companion.notes(load.source, f"target {what} {part.table.name}")), 0))

    def _note(self, load: Load, part: TableLoad, what: str, number: int) -> None:
        if self._noted(load, part, what) != number:
            self._companion.add_note(load.source, f"target {what} {part.table.name}", str(number))
