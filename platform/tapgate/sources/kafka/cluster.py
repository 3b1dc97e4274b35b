"""A connection to the brokers. Partitions are assigned by hand, so no consumer group is joined."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition

from tapgate.core.errors import ConfigError, SourceError
from tapgate.sources.kafka.config import FIXED_CLIENT_SETTINGS, KafkaConfig

Partition = tuple[str, int]

_DEFAULTS = {
    "client.id": "tapgate",
    "log_level": "0",
    "check.crcs": "true",
    "fetch.wait.max.ms": "100",
    "fetch.queue.backoff.ms": "10",  # by default it rests for a second whenever its queue is full
    "session.timeout.ms": "6000",  # outside a group, this is only how long a commit waits for the coordinator
}
_BATCH_MESSAGES = 2000
_BATCH_SECONDS = 0.05


class Cluster:
    """Raises `SourceError`."""

    def __init__(self, config: KafkaConfig) -> None:
        self.config = config
        self._last_error: str | None = None
        self._in_use = threading.Lock()  # the thread that reads ahead may outlast the run
        self._is_closed = False
        place = {"bootstrap.servers": config.brokers, "group.id": config.group, "error_cb": self._note}
        try:
            self._consumer = Consumer(
                {**_DEFAULTS, **config.client, **FIXED_CLIENT_SETTINGS, **place}, logger=_client_log(config)
            )
        except KafkaException as error:
            raise ConfigError(
                f"{config.where('client')}: {_said(error)}. Correct it; the settings are those of librdkafka."
            ) from None

    def close(self) -> None:
        with self._in_use:
            self._is_closed = True
            self._consumer.close()

    def topics(self) -> dict[str, list[int] | SourceError]:
        """Give the topics that are asked for, each with its partitions or with why the brokers did not tell them."""
        with self._asking("list their topics"):
            listed = self._consumer.list_topics(timeout=self.config.timeout_seconds).topics
            wanted = {name: topic for name, topic in sorted(listed.items()) if self.config.stream_of(name)}
        return {
            name: self.failure(f"describe topic {name}", topic.error.str()) if topic.error else sorted(topic.partitions)
            for name, topic in wanted.items()
        }

    def bounds(self, partitions: Sequence[Partition]) -> dict[Partition, tuple[int, int]]:
        """Give each partition's oldest offset, and the one after its last committed message."""
        oldest, ends = (self._offsets(partitions, side) for side in (OFFSET_BEGINNING, OFFSET_END))
        return {partition: (oldest[partition], ends[partition]) for partition in partitions}

    def assign(self, starts: Mapping[Partition, int]) -> None:
        with self._asking("start reading"):
            self._consumer.incremental_assign(
                [TopicPartition(*partition, offset) for partition, offset in starts.items()]
            )

    def unassign(self, partitions: Iterable[Partition]) -> None:
        with self._asking("stop reading"):
            self._consumer.incremental_unassign([TopicPartition(*partition) for partition in partitions])

    def batch(self) -> list[Any]:
        """Fetch some messages and events, waiting only a moment."""
        with self._asking("send messages"):
            return self._consumer.consume(_BATCH_MESSAGES, _BATCH_SECONDS)

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        with self._asking(f"store the offsets of group {self.config.group}"):
            given = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            for answer in self._consumer.commit(offsets=given, asynchronous=False):
                if answer.error:
                    raise KafkaException(answer.error)

    def failure(self, task: str, cause: str) -> SourceError:
        detail = f" ({self._last_error})" if self._last_error else ""
        return SourceError(
            f"{self.config.where('brokers')}: the brokers at {self.config.brokers} did not {task}: {cause}{detail}. "
            "Check that they are up, the login under `client` and its rights, then try again."
        )

    def _offsets(self, partitions: Sequence[Partition], side: int) -> dict[Partition, int]:
        if not partitions:
            return {}
        # The two ends are special timestamps, so this is one request for each broker and not for each partition.
        with self._asking("give their offsets"):
            asked = [TopicPartition(*partition, side) for partition in partitions]
            found = self._consumer.offsets_for_times(asked, timeout=self.config.timeout_seconds)
        for answer in found:
            if answer.error or answer.offset < 0:
                cause = answer.error.str() if answer.error else "it has no leader"
                raise self.failure(f"give the offsets of {answer.topic}, partition {answer.partition}", cause)
        return {(answer.topic, answer.partition): answer.offset for answer in found}

    @contextmanager
    def _asking(self, task: str) -> Iterator[None]:
        with self._in_use:
            if self._is_closed:
                raise SourceError("The run has ended.")
            try:
                yield
            except KafkaException as error:
                self._consumer.poll(0)  # which hands over the errors of its connections
                raise self.failure(task, _said(error)) from None

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # that only follows from the others
            self._last_error = error.str()


def _client_log(config: KafkaConfig) -> logging.Logger:
    """Return a logger that writes to stderr, as librdkafka would, but with the secrets masked."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = config.redactor(record.getMessage()), ()
        return True

    logger = logging.Logger("librdkafka")
    logger.addFilter(redact)
    logger.addHandler(logging.StreamHandler())
    return logger


def _said(error: KafkaException) -> str:
    cause = error.args[0]
    return (cause.str() if isinstance(cause, KafkaError) else str(cause)).rstrip(".")
