"""Kafka messages as Singer lines."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from tapgate.core.schema_retriever import KafkaMessage
from tapgate.core.settings import LoadSettings
from tapgate.schema.values import dump_json
from tapgate.singer.messages import FAULT, MESSAGE, NUMBER, ORIGIN
from tapgate.sources.kafka.bad_records import kept_text
from tapgate.sources.kafka.forms import Form, Undecodable
from tapgate.sources.kafka.rows import Forms, Rows, time_of

_encode_lines = msgspec.json.Encoder().encode_lines


class _About(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int
    timestamp: datetime | None
    key: Any
    headers: dict[str, str | None]


class _Record(msgspec.Struct, tag="RECORD", omit_defaults=True, gc=False):
    stream: str
    record: dict[str, Any]
    time_extracted: str
    schema: int | None = msgspec.field(default=None, name=NUMBER)
    about: _About | None = msgspec.field(default=None, name=MESSAGE)


class Lines:
    """Of one run, in which each schema is sent once for each stream, before its first record."""

    def __init__(
        self, rows: Rows, keys: Mapping[str, tuple[str, ...]], settings: LoadSettings, with_messages: bool
    ) -> None:
        """`keys` are the catalog's, by stream. Where it has none, the first key that is read gives them."""
        self._rows, self._settings, self._with_messages = rows, settings, with_messages
        self._keys = {stream: names for stream, names in keys.items() if names}
        self._numbers: dict[tuple[str, tuple[Form | None, Form | None], tuple[str, ...]], int | None] = {}
        self._schemas: dict[tuple[str, int | None], msgspec.Raw] = {}

    def block(self, messages: Iterable[KafkaMessage], stream_of: Mapping[str, str]) -> bytes:
        lines: list[Any] = []
        now = _now()
        for message in messages:
            stream = stream_of[message.topic]
            try:
                lines.append(self._record(stream, message, now, lines))
            except Undecodable as error:
                fault = f"{message.topic}, partition {message.partition}, offset {message.offset}: {error}"
                lines.append(_spelt({"type": "RECORD", "stream": stream, "record": kept_text(message), FAULT: fault}))
        return _encode_lines(lines)

    def of_one(self, stream: str, message: KafkaMessage) -> list[bytes] | None:
        """Its SCHEMA and its RECORD, whatever came before."""
        try:
            record = self._record(stream, message, _now(), [])
        except Undecodable:
            return None
        return [_encode_lines([line]) for line in (self._schemas[stream, record.schema], record)]

    def _record(self, stream: str, message: KafkaMessage, now: str, lines: list[Any]) -> _Record:
        """Adds its SCHEMA to `lines`, if that is new."""
        forms, key, key_names, record = self._rows.row(message)
        try:
            number = self._numbers[stream, forms, key_names]
        except KeyError:
            number = self._numbers[stream, forms, key_names] = self._declare(lines, stream, Forms(*forms), key_names)
        return _Record(stream, record, now, number, self._about(message, key) if self._with_messages else None)

    def _declare(self, lines: list[Any], stream: str, forms: Forms, key_names: tuple[str, ...]) -> int | None:
        keys, schema = self._keys_of(stream, key_names), forms.schema()
        number = None if schema is None else len(self._schemas) + 1
        line: dict[str, Any] = {"type": "SCHEMA", "stream": stream, "schema": schema or {}, "key_properties": keys}
        if number:
            origin = {"key": forms.key and forms.key.origin, "value": forms.value and forms.value.origin}
            line |= {NUMBER: number, ORIGIN: origin | {"rank": forms.value.rank if forms.value else 0}}
        if (stream, number) not in self._schemas:
            self._schemas[stream, number] = _spelt(line)
            lines.append(self._schemas[stream, number])
        return number

    def _keys_of(self, stream: str, key_names: tuple[str, ...]) -> tuple[str, ...]:
        """A message with other key fields is kept aside, as it would else fail this run and every later one."""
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


def _spelt(line: dict[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(dump_json(line).encode())


def _now() -> str:
    return datetime.now(UTC).isoformat()
