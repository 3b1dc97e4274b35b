"""What is done when a partition no longer has the messages that come next."""

from tapgate.core.errors import SourceError
from tapgate.core.observer import Observer
from tapgate.sources.kafka.config import KafkaConfig
from tapgate.sources.kafka.positions import Span


class Gaps:
    def __init__(self, config: KafkaConfig, observer: Observer) -> None:
        self._config, self._observer = config, observer

    def expired(self, span: Span) -> None:
        """The span's next offset is before the oldest. Returns only if it may go on from there."""
        lost = f"{span}: offsets {span.next} to {span.oldest - 1} were deleted before they were read"
        if not self._config.skips_lost:
            raise SourceError(
                f"{lost}, most likely by retention. To go on without them, sync once with `lost_offsets: skip` under "
                f"{self._config.where()}. Then sync more often, or have the topic keep its messages longer."
            )
        self._observer.warning(f"{lost}. They are passed over, as `lost_offsets: skip` is set.")

    def replaced(self, stream: str, topic: str, sign: str) -> None:
        """Returns only if the topic may be passed over."""
        source = self._config.source
        raise SourceError(
            f"Topic {topic} is not the one that was read before: {sign}. It was deleted and made again, or cut back, "
            f"or these are other brokers. `tapgate state reset {source}/{stream}` reads the stream's topics from their "
            f"start and keeps the table's rows; `tapgate sync {source}/{stream} --full-refresh` replaces the rows."
        )


class IgnoredGaps(Gaps):
    """For a look at some messages, which loads none."""

    def __init__(self) -> None:
        pass

    def expired(self, span: Span) -> None:
        pass

    def replaced(self, stream: str, topic: str, sign: str) -> None:
        pass
