"""The connection to the brokers, and reading spans of offsets from them."""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    TIMESTAMP_NOT_AVAILABLE,
    Consumer,
    KafkaError,
    KafkaException,
    TopicPartition,
)

from tapgate.core.errors import ConfigError, SourceError, SourceUnavailableError
from tapgate.core.report import Observer
from tapgate.core.schema_retriever import KafkaMessage
from tapgate.sources.kafka.config import FIXED_CLIENT_SETTINGS, KafkaConfig
from tapgate.sources.kafka.positions import Positions, SamplingFailures, Span, StreamFailures, stored_positions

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


_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)
# librdkafka connects again by itself, and reading needs no group. After other errors it may skip messages.
_HARMLESS = (KafkaError._TRANSPORT, KafkaError.GROUP_AUTHORIZATION_FAILED)
_REFUSALS = (KafkaError._AUTHENTICATION, KafkaError._SSL)
# What a broker's restart causes.
_PASSING = (
    KafkaError._TRANSPORT,
    KafkaError._RESOLVE,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._UNKNOWN_PARTITION,  # the client forgets those of a broker that it has lost
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.NETWORK_EXCEPTION,
)


_LOOKING_SECONDS = 10


# A connection to the brokers. Partitions are assigned by hand, so no consumer group is joined.


class Cluster:
    """Raises `SourceError`."""

    def __init__(self, config: KafkaConfig) -> None:
        self.config = config
        self._last_error: str | None = None
        self._is_refused = False  # so a timeout is no sign that the brokers are away
        self._in_use = threading.Lock()  # the thread that reads ahead may outlast the run
        self._is_closed = False
        place = {"bootstrap.servers": config.brokers, "group.id": config.group, "error_cb": self._note}
        defaults = dict(_DEFAULTS)
        if str(config.client.get("group.protocol")).lower() == "consumer":  # under which the broker sets it
            del defaults["session.timeout.ms"]
        try:
            self._consumer = Consumer(
                {**defaults, **config.client, **FIXED_CLIENT_SETTINGS, **place}, logger=_client_log(config)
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
            name: self.failure(f"describe topic {name}", topic.error.str(), topic.error.code())
            if topic.error
            else sorted(topic.partitions)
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

    def failure(self, task: str, cause: str, code: int = KafkaError._TIMED_OUT) -> SourceError:
        detail = f" ({self._last_error})" if self._last_error else ""
        kind = SourceUnavailableError if code in _PASSING and not self._is_refused else SourceError
        return kind(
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
                error = answer.error or KafkaError(KafkaError.LEADER_NOT_AVAILABLE, "it has no leader")
                raise self.failure(
                    f"give the offsets of {answer.topic}, partition {answer.partition}", error.str(), error.code()
                )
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
                code = error.args[0].code() if isinstance(error.args[0], KafkaError) else KafkaError.UNKNOWN
                raise self.failure(task, _said(error), code) from None

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # that only follows from the others
            self._last_error, self._is_refused = error.str(), error.code() in _REFUSALS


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


# Reads spans of offsets to their ends, though transactions and compaction leave offsets without a message.


def spans_from(
    cluster: Cluster, positions: Mapping[str, Positions], streams: Collection[str] | None, failures: StreamFailures
) -> list[Span]:
    """Give the spans from those positions to the present ends, of some streams or of all. A failed one has none."""
    topics: dict[str, tuple[str, list[int]]] = {}
    for topic, partitions in cluster.topics().items():
        stream = cluster.config.stream_of(topic) or topic
        if streams is not None and stream not in streams:
            continue
        if isinstance(partitions, SourceError):
            failures.add(stream, partitions)
        else:
            topics[topic] = stream, partitions
    bounds = cluster.bounds([(topic, number) for topic, (_, numbers) in topics.items() for number in numbers])
    spans = []
    for topic, (stream, numbers) in topics.items():
        known = positions.get(stream, {}).get(topic, {})
        if gone := known.keys() - numbers:
            failures.replaced(stream, topic, f"it has no partition {min(gone)}")
        for number in numbers:
            oldest, end = bounds[topic, number]
            # A partition that was added to a known topic began at 0, and all since then is owed.
            span = Span(stream, topic, number, oldest, 0 if known else oldest, end)
            if position := known.get(number):
                span.next, span.mark = position.next, position.last
            _keep_in_range(span, end, failures)
            spans.append(span)
    return [span for span in spans if span.stream not in failures.errors]


def lengthened(cluster: Cluster, spans: Sequence[Span], failures: StreamFailures) -> list[Span]:
    """Move the spans' ends to the present ones, and give those that then have more to read."""
    spans = [span for span in spans if span.stream not in failures.errors]
    bounds = cluster.bounds([(span.topic, span.partition) for span in spans])
    for span in spans:
        span.oldest, span.end = bounds[span.topic, span.partition]
        _keep_in_range(span, span.end, failures)
    return [span for span in spans if span.next < span.end and span.stream not in failures.errors]


def _keep_in_range(span: Span, end: int, failures: StreamFailures) -> None:
    if span.next > end:
        failures.replaced(
            span.stream, span.topic, f"partition {span.partition} ends at {end}, before offset {span.next}"
        )
        span.end = span.next
    elif span.next < span.oldest:
        failures.expired(span)
        if span.stream not in failures.errors:
            span.next = span.oldest


class Fetch:
    """Moves each span on as its messages are given out. Those of a stream that fails stay where they are."""

    def __init__(self, cluster: Cluster, spans: Collection[Span], failures: StreamFailures) -> None:
        self._cluster, self._failures = cluster, failures
        # Also those with only a mark to compare: a topic that was made again may end just where the old one did.
        self._open = {(span.topic, span.partition): span for span in spans if span.start < span.end}
        self._stream_of = {span.topic: span.stream for span in spans}
        self._ended: list[Partition] = []
        self._out_of_range: list[Span] = []

    def batches(self) -> Iterator[list[KafkaMessage]]:
        """Yield lists of messages, and empty ones while it waits."""
        cluster, waited = self._cluster, 0.0
        cluster.assign({partition: span.start for partition, span in self._open.items()})
        while self._open or self._out_of_range:
            self._resume_in_range()
            began, before = time.monotonic(), len(self._open)
            messages = self._take(cluster.batch())
            waited = 0 if messages or len(self._open) < before else waited + time.monotonic() - began
            if waited > cluster.config.timeout_seconds:
                cause = f"nothing came for {waited:.0f} seconds"
                for span in self._open.values():
                    self._failures.add(span.stream, cluster.failure(f"send offset {span.next} of {span}", cause))
            self._end_failed_streams()
            if self._ended:
                cluster.unassign(self._ended)
                self._ended = []
            yield messages

    def end(self, partition: Partition) -> None:
        """Read no more of a partition."""
        if self._open.pop(partition, None):
            self._ended.append(partition)

    def _end_failed_streams(self) -> None:
        if failed := self._failures.errors:
            for partition in [partition for partition, span in self._open.items() if span.stream in failed]:
                self.end(partition)
            self._out_of_range = [span for span in self._out_of_range if span.stream not in failed]

    def _take(self, batch: list[Any]) -> list[KafkaMessage]:
        messages, spans = [], self._open
        for raw in batch:
            topic, partition, offset = raw.topic(), raw.partition(), raw.offset()
            span = spans.get((topic, partition))
            if (error := raw.error()) is not None:
                self._take_event(error, topic, span, offset)
                self._end_failed_streams()
            elif span is None:
                pass
            elif offset >= span.end:
                self._finish(span)
            else:
                kind, stamp = raw.timestamp()
                stamp = None if kind == TIMESTAMP_NOT_AVAILABLE or stamp == -1 else stamp
                try:
                    headers = raw.headers() or ()
                except (UnicodeDecodeError, SystemError):
                    self._failures.add(span.stream, self._unreadable_headers(span, offset))
                    self._end_failed_streams()
                    continue
                message = KafkaMessage(topic, partition, offset, stamp, raw.key(), raw.value(), headers)
                if offset >= span.next:
                    messages.append(message)
                    span.next, span.last = offset + 1, message
                elif span.contradicts_mark(message):
                    sign = f"partition {partition} has another message at offset {offset}"
                    self._failures.replaced(span.stream, topic, sign)
                if span.next == span.end:
                    self._finish(span)
        return messages

    def _take_event(self, error: KafkaError, topic: str | None, span: Span | None, offset: int) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            if span and offset >= span.end:
                self._finish(span)
        elif error.code() in _OUT_OF_RANGE:
            if span:
                self.end((span.topic, span.partition))
                self._out_of_range.append(span)
        elif error.code() not in _HARMLESS:
            if topic not in self._stream_of:
                raise self._fetch_error(error, span)
            self._failures.add(self._stream_of[topic], self._fetch_error(error, span))

    def _fetch_error(self, error: KafkaError, span: Span | None) -> SourceError:
        if error.code() != KafkaError._BAD_MSG:
            return self._cluster.failure(f"send {span or 'messages'}", error.str(), error.code())
        return SourceError(
            f"{span or 'A partition'}: the broker sent damaged data ({error.str()}). Sync again. If it is only "
            "that these brokers write no checksums, set `check.crcs: false` under `client`."
        )

    def _finish(self, span: Span) -> None:
        span.next = span.end
        self.end((span.topic, span.partition))

    def _resume_in_range(self) -> None:
        while self._out_of_range:
            span = self._out_of_range.pop()
            partition, asked = (span.topic, span.partition), span.next if span.last else span.start
            span.oldest, end = self._cluster.bounds([partition])[partition]
            if end < span.end or span.oldest <= asked:  # so retention is not the cause
                self._failures.replaced(span.stream, span.topic, f"partition {span.partition} lost offset {asked}")
                continue
            _keep_in_range(span, end, self._failures)
            if span.next < span.end and span.stream not in self._failures.errors:
                self._open[partition] = span
                self._cluster.assign({partition: span.next})

    def _unreadable_headers(self, span: Span, offset: int) -> SourceError:
        return SourceError(
            f"{span}, offset {offset}: the name of a header is not UTF-8, so the client cannot read the message. "
            f"To pass over it, set the partition's `next` to {offset + 1} with `tapgate state set`."
        )


# How far the stored offsets are behind the brokers.


class TopicLag(NamedTuple):
    messages: int  # counted in offsets, so with the markers of transactions and what compaction removed
    oldest: float | None  # the timestamp of the oldest message that is next in its partition, in seconds


def unread_spans(cluster: Cluster, state: str | None, streams: Collection[str]) -> list[Span]:
    """Give what a run would read, or raise `SourceError` where a run would fail on lost offsets."""
    positions = stored_positions(state, streams, cluster.config.source)
    failures = StreamFailures(cluster.config, Observer())
    spans = spans_from(cluster, positions, streams, failures)
    if failures.errors:
        raise next(iter(failures.errors.values()))
    return [span for span in spans if span.next < span.end]


def lag_of(cluster: Cluster, state: str | None, streams: Collection[str], with_age: bool) -> TopicLag:
    behind = unread_spans(cluster, state, streams)
    count = sum(span.end - span.next for span in behind)
    return TopicLag(count, _oldest(cluster, behind) if count and with_age else None)


def _oldest(cluster: Cluster, spans: list[Span]) -> float | None:
    fetch = Fetch(cluster, spans, SamplingFailures(cluster.config, Observer()))
    deadline = time.monotonic() + _LOOKING_SECONDS
    stamps = []
    for messages in fetch.batches():
        firsts = {(message.topic, message.partition): message.timestamp_ms for message in reversed(messages)}
        stamps += [stamp / 1000 for stamp in firsts.values() if stamp is not None]
        for partition in firsts:
            fetch.end(partition)
        if time.monotonic() > deadline:
            break
    return min(stamps, default=None)
