"""One run: every message up to the ends that the partitions had when it, or its last round, began."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from tapgate.core.errors import SourceError, SourceUnavailableError
from tapgate.core.events import (
    ARRIVAL,
    MESSAGE,
    SCHEMA_ID,
    TIME_EXTRACTED,
    ChangeBatch,
    Checkpoint,
    Event,
    Record,
    StreamFailed,
    StreamSchema,
    Unreadable,
)
from tapgate.core.report import Observer
from tapgate.core.schema_retriever import KafkaMessage
from tapgate.core.settings import LoadSettings
from tapgate.formats.batches import BATCH_BYTES, MOST_NAMES
from tapgate.formats.tokens import ObjectSplitter, as_lines, token_column
from tapgate.schema.values import dump_json, parse_json, printable
from tapgate.sources.base import CheckpointClock, Request
from tapgate.sources.kafka.bad_records import kept_text
from tapgate.sources.kafka.cluster import Cluster, Fetch, lengthened, spans_from
from tapgate.sources.kafka.decoders import Forms, RowDecoder, time_of
from tapgate.sources.kafka.positions import Span, StreamFailures, move_on, state_of, stored_positions
from tapgate.sources.kafka.values import Form, Undecodable

_NAMED_TOPICS = 10


_BYTES_BESIDE_A_RECORD = 64  # its metadata
_EMPTY_CELL_BYTES = 4  # a field that a record lacks still takes room in its column


# Kafka messages as events: a large batch for each stream, whatever schemas its messages have.


class _About(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int
    timestamp: datetime | None
    key: Any
    headers: dict[str, str | None]


class _Decoded(NamedTuple):
    record: dict[str, Any]
    schema_id: int | None
    about: _About | None
    arrival: int


class _StreamRecords:
    """One stream's records since the last flush."""

    def __init__(self) -> None:
        self.splitter = ObjectSplitter()
        self._schema_ids: list[int | None] = []
        self._arrivals: list[int] = []
        self._messages: list[bytes] = []
        self._times: list[bytes] = []

    def add(self, decoded: list[_Decoded]) -> int:
        """Return about how many bytes they take."""
        records, schema_ids, messages, arrivals = zip(*decoded, strict=True)
        lines = as_lines(records)
        self.splitter.add(lines.split(b"\n")[:-1])
        self._schema_ids += schema_ids
        self._arrivals += arrivals
        self._times.append(as_lines([_now()]) * len(decoded))
        size = max(len(lines), _EMPTY_CELL_BYTES * len(self.splitter.names) * len(decoded))
        if messages[0]:
            self._messages.append(as_lines(messages))
            size += len(self._messages[-1])
        return size + _BYTES_BESIDE_A_RECORD * len(decoded)

    def batch(self, stream: str) -> ChangeBatch:
        meta = {
            ARRIVAL: pa.array(self._arrivals, pa.int64()),
            SCHEMA_ID: pa.array(self._schema_ids, pa.int64()),
            TIME_EXTRACTED: token_column(b"".join(self._times)),
        }
        if self._messages:
            meta[MESSAGE] = token_column(b"".join(self._messages))
        return ChangeBatch(stream, len(self._arrivals), *self.splitter.take().fields(), meta)


class MessageBatcher:
    """Serves one run, in which each schema is sent once for each stream, before its first record."""

    def __init__(self, rows: RowDecoder, keys: Mapping[str, tuple[str, ...]], settings: LoadSettings) -> None:
        """Take the catalog's `keys`, by stream. Where it has none, the first key that is read gives them."""
        self.count = 0  # of messages so far
        self._rows, self._settings = rows, settings
        self._keys = {stream: names for stream, names in keys.items() if names}
        self._schema_ids: dict[tuple[str, tuple[Form | None, Form | None], tuple[str, ...]], int | None] = {}
        self._schemas: dict[tuple[str, int | None], StreamSchema] = {}
        self._new_schemas: list[StreamSchema] = []
        self._streams: dict[str, _StreamRecords] = {}
        self._unreadable: list[Unreadable] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        is_too_wide = any(len(records.splitter.names) > MOST_NAMES for records in self._streams.values())
        return is_too_wide or self._bytes >= BATCH_BYTES

    def add(self, messages: Sequence[KafkaMessage], stream_of: Mapping[str, str]) -> None:
        """Add all the messages, or none where the registry or the retriever raises `SourceError`."""
        decoded: dict[str, list[_Decoded]] = {}
        unreadable = []
        with_message = self._settings.reads_messages
        for arrival, message in enumerate(messages, self.count):
            stream = stream_of[message.topic]
            try:
                record = self._decode(stream, message, arrival, with_message)
            except Undecodable as error:
                cause = printable(f"{message.topic}, partition {message.partition}, offset {message.offset}: {error}")
                unreadable.append(Unreadable(cause, kept_text(message), stream, is_whole=True, arrival=arrival))
            else:
                decoded.setdefault(stream, []).append(record)
        self.count += len(messages)
        self._unreadable += unreadable
        self._bytes += sum(len(message.text) for message in unreadable)
        for stream, records in decoded.items():
            if stream not in self._streams:
                self._streams[stream] = _StreamRecords()
            self._bytes += self._streams[stream].add(records)

    def flush(self) -> Iterator[Event]:
        yield from self._new_schemas
        for stream in list(self._streams):
            yield self._streams.pop(stream).batch(stream)
        yield from self._unreadable
        self._new_schemas, self._unreadable, self._bytes = [], [], 0

    def decode_alone(self, stream: str, message: KafkaMessage) -> tuple[StreamSchema, Record] | None:
        """Give one message's schema and record, whatever came before, or None where it cannot be decoded."""
        try:
            decoded = self._decode(stream, message, 0, with_message=True)
        except Undecodable:
            return None
        fields, about = (parse_json(as_lines([part]).decode()) for part in (decoded.record, decoded.about))
        return self._schemas[stream, decoded.schema_id], Record(stream, fields, None, _now(), decoded.schema_id, about)

    def _decode(self, stream: str, message: KafkaMessage, arrival: int, with_message: bool) -> _Decoded:
        forms, key, key_names, record = self._rows.row(message)
        try:
            schema_id = self._schema_ids[stream, forms, key_names]
        except KeyError:
            schema_id = self._schema_ids[stream, forms, key_names] = self._declare(stream, Forms(*forms), key_names)
        return _Decoded(record, schema_id, self._about(message, key) if with_message else None, arrival)

    def _declare(self, stream: str, forms: Forms, key_names: tuple[str, ...]) -> int | None:
        keys, schema = self._keys_of(stream, key_names), forms.schema()
        if schema is None:
            declared = StreamSchema(stream, {}, keys)
        else:
            origin = {"key": forms.key and forms.key.origin, "value": forms.value and forms.value.origin}
            origin["rank"] = forms.value.rank if forms.value else 0
            # Copies that hold only JSON values, as a tap's schema does.
            schema_copy, origin_copy = parse_json(dump_json([schema, origin]))
            declared = StreamSchema(stream, schema_copy, keys, len(self._schemas) + 1, origin_copy)
        if (stream, declared.id) not in self._schemas:
            self._schemas[stream, declared.id] = declared
            self._new_schemas.append(declared)
        return declared.id

    def _keys_of(self, stream: str, key_names: tuple[str, ...]) -> tuple[str, ...]:
        """Give the stream's keys. A message with others is kept aside, as it would else fail every run."""
        if (chosen := self._settings.of(stream).keys) is not None or not self._rows.reads_keys:
            return chosen or ()
        if not key_names:
            raise Undecodable("it has no key, and `key_format` is set. Set `keys: []` to append such messages")
        keys = self._keys.setdefault(stream, key_names)
        if set(keys) != set(key_names):
            raise Undecodable(f"its key has other fields than the stream's keys ({', '.join(keys)})")
        return keys

    def _about(self, message: KafkaMessage, key: Any) -> _About:
        headers = {name: _text(data) for name, data in message.headers}
        key = key if self._rows.reads_keys else _text(message.key)
        return _About(message.topic, message.partition, message.offset, time_of(message), key, headers)


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")


def _now() -> str:
    return datetime.now(UTC).isoformat()


# One run: every message up to the ends that the partitions had when it began.


class KafkaRun:
    def __init__(self, cluster: Cluster, batcher: MessageBatcher, request: Request, observer: Observer) -> None:
        self._cluster, self._batcher, self._request, self._observer = cluster, batcher, request, observer
        self._config = cluster.config
        self._positions = stored_positions(request.state, request.streams, self._config.source)
        self._stream_of: dict[str, str] = {}
        self._tells_group = True
        self._has_ended = False
        self._failures = StreamFailures(self._config, observer)
        self._reported: set[str] = set()  # failed streams

    def events(self) -> Iterator[Event | None]:
        spans = spans_from(self._cluster, self._positions, self._request.streams, self._failures)
        self._stream_of = {span.topic: span.stream for span in spans}
        self._warn_of_missing_topics()
        self._warn_of_new_topics()
        try:
            yield from self._fetch(spans)
            while (following := self._request.following) and self._may_go_on():
                yield from self._flush(is_caught_up=True)
                if not following.next_round():
                    break
                yield from self._fetch(lengthened(self._cluster, spans, self._failures))
        except SourceError:  # what was decoded before it still commits
            if self._batcher.count:
                yield from self._flush()
            raise
        self._has_ended = True
        yield from self._flush()

    def _fetch(self, spans: Sequence[Span]) -> Iterator[Event | None]:
        clock, before = CheckpointClock(self._request.settings.checkpoint), self._batcher.count
        for messages in Fetch(self._cluster, spans, self._failures).batches() if spans else ():
            if messages:
                self._batcher.add(messages, self._stream_of)
                move_on(self._positions, spans)
            has_failures = len(self._failures.errors) > len(self._reported)
            if has_failures or (messages and (clock.is_due(self._batcher.count - before) or self._batcher.is_full)):
                yield from self._flush()
            yield None
        move_on(self._positions, spans)

    def _may_go_on(self) -> bool:
        """Tell whether nothing waits for the end of the run: a commit, or another try at the brokers."""
        settings, errors = self._request.settings, self._failures.errors
        reading = [id for id in self._request.streams if id not in errors]
        is_held = any(map(self._request.is_held, reading)) or (settings.can_stop and self._batcher.count)
        is_away = any(isinstance(error, SourceUnavailableError) for error in errors.values())
        return bool(reading) and not (is_held or is_away)

    def _flush(self, is_caught_up: bool = False) -> Iterator[Event]:
        """Send what is gathered, a checkpoint, and the new failures. What a stream sends after its own is dropped."""
        yield from self._report_failures(self._failures.untrusted)
        yield from self._batcher.flush()
        yield Checkpoint(state_of(self._positions), is_caught_up)
        yield from self._report_failures(self._failures.errors)

    def _report_failures(self, streams: Iterable[str]) -> Iterator[StreamFailed]:
        for stream in sorted(set(streams) - self._reported):
            self._reported.add(stream)
            yield StreamFailed(stream, self._failures.errors[stream])

    def acknowledge(self, state: str) -> None:
        """Tell the group, so that the usual tools show the lag. No run reads these offsets back."""
        if self._request.following and not self._has_ended:  # it takes a connection of its own
            return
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
