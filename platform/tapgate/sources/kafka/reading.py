"""One run: every message up to the ends that the partitions had when it began."""

from collections.abc import Iterator
from contextlib import closing

from tapgate.core.errors import SourceError
from tapgate.core.observer import Observer
from tapgate.sources.base import Request
from tapgate.sources.kafka.cluster import Cluster
from tapgate.sources.kafka.fetching import Fetch, spans_from
from tapgate.sources.kafka.gaps import Gaps
from tapgate.sources.kafka.lines import Lines
from tapgate.sources.kafka.positions import state_line, stored_positions

_NAMED_TOPICS = 10


class KafkaReading:
    def __init__(self, cluster: Cluster, lines: Lines, request: Request, observer: Observer) -> None:
        self._cluster, self._lines, self._request, self._observer = cluster, lines, request, observer
        self._config = cluster.config
        self._positions = stored_positions(request.state, request.streams, self._config.source)
        self._stream_of: dict[str, str] = {}
        self._tells_group = True

    def blocks(self) -> Iterator[bytes]:
        gaps = Gaps(self._config, self._observer)
        spans = spans_from(self._cluster, self._positions, self._request.streams, gaps)
        self._stream_of = {span.topic: span.stream for span in spans}
        self._warn_of_missing_topics()
        self._warn_of_new_topics()
        for messages in Fetch(self._cluster, spans, gaps).batches():
            yield self._lines.block(messages, self._stream_of) + state_line(self._positions, spans) if messages else b""
        yield state_line(self._positions, spans)

    def acknowledge(self, state: str) -> None:
        """Tells the group, so that the usual tools show the lag. No run reads these offsets back."""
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
        """Their retention runs while they wait for a discovery."""
        known = self._request.selection.catalog.streams
        if new := [topic for topic in self._cluster.topics() if self._config.stream_of(topic) not in known]:
            more = f" and {len(new) - _NAMED_TOPICS} more" if len(new) > _NAMED_TOPICS else ""
            self._observer.warning(
                f"New topics match, and are not read until they are in the catalog: {', '.join(new[:_NAMED_TOPICS])}"
                f"{more}. Run `tapgate discover {self._config.source}`."
            )
