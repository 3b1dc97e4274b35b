"""The streams that fail alone, as when a partition no longer has the messages that come next."""

from tapgate.core.errors import SourceError
from tapgate.core.report import Observer
from tapgate.sources.kafka.config import KafkaConfig
from tapgate.sources.kafka.positions import Span


class StreamFailures:
    def __init__(self, config: KafkaConfig, observer: Observer) -> None:
        self.errors: dict[str, SourceError] = {}  # the first of each stream
        self.untrusted: set[str] = set()  # streams whose last messages may be of another topic
        self._config, self._observer = config, observer

    def add(self, stream: str, error: SourceError) -> None:
        self.errors.setdefault(stream, error)

    def expired(self, span: Span) -> None:
        """Fail the stream of a span whose next offset is before the oldest, unless it may go on from there."""
        lost = f"{span}: offsets {span.next} to {span.oldest - 1} were deleted before they were read"
        if self._config.skips_lost:
            self._observer.warning(f"{lost}. They are passed over, as `lost_offsets: skip` is set.")
            return
        message = (
            f"{lost}, most likely by retention. To go on without them, sync once with `lost_offsets: skip` under "
            f"{self._config.where()}. Then sync more often, or have the topic keep its messages longer."
        )
        self.add(span.stream, SourceError(message))

    def replaced(self, stream: str, topic: str, sign: str) -> None:
        source = self._config.source
        message = (
            f"Topic {topic} is not the one that was read before: {sign}. It was deleted and made again, or cut back, "
            f"or these are other brokers. `tapgate state reset {source}/{stream}` reads the stream's topics from their "
            f"start and keeps the table's rows; `tapgate sync {source}/{stream} --full-refresh` replaces the rows."
        )
        self.add(stream, SourceError(message))
        self.untrusted.add(stream)


class SamplingFailures(StreamFailures):
    """For a look at some messages, which loads none and so passes over gaps."""

    def expired(self, span: Span) -> None:
        pass

    def replaced(self, stream: str, topic: str, sign: str) -> None:
        pass
