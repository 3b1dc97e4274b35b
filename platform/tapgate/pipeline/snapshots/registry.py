"""The snapshots of a run's streams, from their events to the commits that need them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tapgate.core.errors import SourceError, SourceUnavailableError, TapgateError
from tapgate.core.events import SnapshotEnd, SnapshotEvent, SnapshotPart, SnapshotStart
from tapgate.core.load import NO_ROWS, TableLoad
from tapgate.core.report import StreamReport
from tapgate.core.stored import StoredSource, Table, shadow_id
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.snapshots import shadows
from tapgate.pipeline.snapshots.snapshot import Snapshot
from tapgate.pipeline.staging import Staging
from tapgate.pipeline.stream import Status, StreamLoader


class SnapshotRegistry:
    def __init__(self, plan: RunPlan, stored: StoredSource, staging: Staging) -> None:
        self._plan = plan
        self._stored = stored
        self._staging = staging
        self._found = {} if plan.dry_run else dict(stored.shadows)  # from earlier runs, and not taken up
        self._open: dict[StreamLoader, Snapshot] = {}
        self._ended: set[StreamLoader] = set()  # since the last checkpoint
        self._dropped: list[Table] = []  # by the next commit
        self._resumed = Counter[StreamLoader]()  # committed rows that an earlier run read

    def add(self, stream: StreamLoader, event: SnapshotEvent, sequence: int) -> int:
        """Take an event, and the next sequence number. Return how many numbers that has used up."""
        snapshot = self._uncommitted(stream)
        match event:
            case SnapshotStart():
                return self._start(stream, event, sequence)
            case SnapshotPart() if snapshot:
                snapshot.add_part(event.note, sequence)
            case SnapshotEnd():
                self._ended.add(stream)
        return 0

    def _uncommitted(self, stream: StreamLoader) -> Snapshot | None:
        snapshot = self._open.get(stream)
        return None if snapshot is None or snapshot.is_handed_over else snapshot

    def _start(self, stream: StreamLoader, event: SnapshotStart, sequence: int) -> int:
        stream.is_in_snapshot = True
        self._ended.discard(stream)
        found = {id: self._found.pop(id) for id in _ids_of(stream) if id in self._found}
        self._dropped += found.values()  # unless it is resumed
        if first := self._uncommitted(stream):
            first.hand_over()
        # Rows that pick their tables, and a second snapshot, wait in staging like any held stream's.
        if stream.route.is_by_record or stream in self._open:
            if event.kept:
                raise SourceError(f"Stream {stream.id!r} was rewritten while its snapshot was resumed. Run again.")
            return 0
        snapshot = Snapshot(stream, self._plan, self._stored, self._staging, sequence)
        snapshot.unique = event.unique
        used = 0
        if event.kept:
            used = snapshot.resume(found, event.kept)
            self._dropped = [shadow for shadow in self._dropped if shadow.stream not in found]
        self._open[stream] = snapshot
        return used

    def seal(self, stream: StreamLoader) -> None:
        """Seal the stream's work, unless that is the beginning of a part."""
        if stream in self._ended:
            self._ended.remove(stream)
            stream.is_in_snapshot, stream.has_new_snapshot = False, True
        if not (stream.is_in_snapshot and self._uncommitted(stream)):
            stream.seal()

    def held(self) -> list[Snapshot]:
        """List those that cannot commit yet."""
        snapshots = filter(None, map(self._uncommitted, self._open))
        reading = (snapshot for snapshot in snapshots if snapshot.stream.status is Status.READING)
        return [snapshot for snapshot in reading if snapshot.stream.is_held or self._plan.settings.can_stop]

    def whole(self, streams: Iterable[StreamLoader]) -> list[Snapshot]:
        ended = (stream for stream in streams if stream.keeps_sealed_work and not stream.is_in_snapshot)
        return list(filter(None, map(self._uncommitted, ended)))

    @property
    def has_staged_parts(self) -> bool:
        return any(snapshot.staged for snapshot in self._open.values())

    def unneeded(self, storing: Iterable[StreamLoader]) -> list[Table]:
        """List the shadows that can go with a commit of those streams."""
        found = list(self._dropped)
        for stream in storing:
            if (snapshot := self._open.get(stream)) and snapshot.is_handed_over:
                found += snapshot.shadows.values()
            if stream.status is Status.DONE and stream.plan.range is None:
                found += filter(None, map(self._found.get, _ids_of(stream)))
        return found

    def note_commit(self, storing: Iterable[StreamLoader], dropped: Sequence[Table]) -> None:
        self._dropped = []
        self._found = {id: shadow for id, shadow in self._found.items() if shadow not in dropped}
        for stream in storing:
            stream.has_new_snapshot = False
            if (snapshot := self._open.get(stream)) and snapshot.is_handed_over:
                self._resumed[stream] += snapshot.resumed_rows
                del self._open[stream]

    def as_failed(self, error: TapgateError) -> list[TableLoad]:
        """Give the loads that mark this run's refreshes as failed."""
        loads, taken_up = [], {stream.id: snapshot.shadows for stream, snapshot in self._open.items()}
        for id in () if isinstance(error, SourceUnavailableError) else self._plan.selected_streams.plans:
            shadow = taken_up.get(id, self._found).get(shadow_id(id, "rows"))
            if shadow and shadow.snapshot and self._plan.selected_streams.refreshes(id):
                marked = replace(shadow, snapshot=replace(shadow.snapshot, has_failed=True))
                loads.append(shadows.shadow_load(marked, shadow, NO_ROWS))
        return loads

    def count_for_this_run(self, stream: StreamLoader, report: StreamReport) -> None:
        """Have each row count in the run that read it, whichever run swaps it in."""
        snapshot, resumed = self._open.get(stream), self._resumed[stream]
        stored = snapshot.stored_rows if snapshot else 0
        report.read += stored - resumed
        report.written += stored
        for name in ("written", "superseded", "cancelled"):
            taken = min(resumed, getattr(report, name))
            setattr(report, name, getattr(report, name) - taken)
            resumed -= taken


def _ids_of(stream: StreamLoader) -> tuple[str, str]:
    return shadow_id(stream.id, "rows"), shadow_id(stream.id, "bad")
