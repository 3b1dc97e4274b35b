"""Reads spans of offsets to their ends, though transactions and compaction leave offsets without a message."""

import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, KafkaError

from tapgate.core.errors import SourceError
from tapgate.core.schema_retriever import KafkaMessage
from tapgate.sources.kafka.cluster import Cluster, Partition
from tapgate.sources.kafka.failures import StreamFailures
from tapgate.sources.kafka.positions import Positions, Span

_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)
# librdkafka connects again by itself, and reading needs no group. After other errors it may skip messages.
_HARMLESS = (KafkaError._TRANSPORT, KafkaError.GROUP_AUTHORIZATION_FAILED)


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
            return self._cluster.failure(f"send {span or 'messages'}", error.str())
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
