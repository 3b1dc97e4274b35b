"""One run: every message up to the ends that the partitions had when it began."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from tapgate.core.errors import SourceError
from tapgate.core.events import Checkpoint, Event, StreamFailed
from tapgate.core.report import Observer
from tapgate.sources.base import Request
from tapgate.sources.checkpoints import CheckpointClock
from tapgate.sources.kafka.batcher import MessageBatcher
from tapgate.sources.kafka.cluster import Cluster
from tapgate.sources.kafka.failures import StreamFailures
from tapgate.sources.kafka.fetch import Fetch, spans_from
from tapgate.sources.kafka.positions import move_on, state_of, stored_positions

_NAMED_TOPICS = 10


class KafkaRun:
    def __init__(self, cluster: Cluster, batcher: MessageBatcher, request: Request, observer: Observer) -> None:
        self._cluster, self._batcher, self._request, self._observer = cluster, batcher, request, observer
        self._config = cluster.config
        self._positions = stored_positions(request.state, request.streams, self._config.source)
        self._stream_of: dict[str, str] = {}
        self._tells_group = True
        self._failures = StreamFailures(self._config, observer)
        self._reported: set[str] = set()  # failed streams

    def events(self) -> Iterator[Event | None]:
        spans = spans_from(self._cluster, self._positions, self._request.streams, self._failures)
        self._stream_of = {span.topic: span.stream for span in spans}
        self._warn_of_missing_topics()
        self._warn_of_new_topics()
        clock = CheckpointClock(self._request.settings.checkpoint)
        try:
            for messages in Fetch(self._cluster, spans, self._failures).batches():
                if messages:
                    self._batcher.add(messages, self._stream_of)
                    move_on(self._positions, spans)
                has_failures = len(self._failures.errors) > len(self._reported)
                if has_failures or (messages and (clock.is_due(self._batcher.count) or self._batcher.is_full)):
                    yield from self._flush()
                yield None
        except SourceError:  # what was decoded before it still commits
            if self._batcher.count:
                yield from self._flush()
            raise
        move_on(self._positions, spans)
        yield from self._flush()

    def _flush(self) -> Iterator[Event]:
        """Send what is gathered, a checkpoint, and the new failures. What a stream sends after its own is dropped."""
        yield from self._report_failures(self._failures.untrusted)
        yield from self._batcher.flush()
        yield Checkpoint(state_of(self._positions))
        yield from self._report_failures(self._failures.errors)

    def _report_failures(self, streams: Iterable[str]) -> Iterator[StreamFailed]:
        for stream in sorted(set(streams) - self._reported):
            self._reported.add(stream)
            yield StreamFailed(stream, self._failures.errors[stream])

    def acknowledge(self, state: str) -> None:
        """Tell the group, so that the usual tools show the lag. No run reads these offsets back."""
        positions = stored_positions(state, self._request.streams, self._config.source)
        offsets = {
            (topic, number): position.next
            for topic, stream in self._stream_of.items()
            for number, position in positions.get(stream, {}).get(topic, {}).items()
        }
        if not (offsets and self._tells_group):
            return
        try:
            with closing(Cluster(self._config)) as own:  # the other one may be reading ahead
                own.commit(offsets)
        except SourceError as error:
            self._tells_group = False  # each try may take seconds
            self._observer.warning(f"The rows and offsets are stored, but the consumer group was not told. {error}")

    def _warn_of_missing_topics(self) -> None:
        for stream in self._request.streams:
            if stream in self._failures.errors:
                continue
            read_before = [
                topic for topic in self._positions.get(stream, ()) if self._config.stream_of(topic) == stream
            ]
            missing = [topic for topic in read_before if topic not in self._stream_of]
            if missing or stream not in self._stream_of.values():
                self._observer.warning(
                    f"{stream}: the brokers list no topic {', '.join(missing) or 'for it'}. It was deleted, or the "
                    "login may not see it."
                )

    def _warn_of_new_topics(self) -> None:
        """Name the topics that wait for a discovery, as their retention runs meanwhile."""
        known = self._request.selection.catalog.streams
        if new := [topic for topic in self._cluster.topics() if self._config.stream_of(topic) not in known]:
            more = f" and {len(new) - _NAMED_TOPICS} more" if len(new) > _NAMED_TOPICS else ""
            self._observer.warning(
                f"New topics match, and are not read until they are in the catalog: {', '.join(new[:_NAMED_TOPICS])}"
                f"{more}. Run `tapgate discover {self._config.source}`."
            )
