"""A message that could not be decoded, as the text of a bad record from which it can be read again."""

import zlib

import msgspec

from tapgate.core.schema_retriever import KafkaMessage


def checksum(message: KafkaMessage, *more: object) -> str:
    return f"{zlib.crc32(msgspec.msgpack.encode([message.timestamp_ms, message.key, message.value, *more])):08x}"


class _Kept(msgspec.Struct):
    topic: str
    partition: int
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    checksum: str  # a secret's spelling is masked in any stored text, even in the middle of base64


def _seal(message: KafkaMessage) -> str:
    return checksum(message, message.topic, message.partition, message.offset, message.headers)


def kept_text(message: KafkaMessage) -> str:
    place = (message.topic, message.partition, message.offset, message.timestamp_ms)
    kept = _Kept(*place, message.key, message.value, list(message.headers), _seal(message))
    return msgspec.json.encode(kept).decode()


def kept_message(text: str) -> KafkaMessage | None:
    try:
        kept = msgspec.json.decode(text, type=_Kept)
    except (ValueError, RecursionError):
        return None
    message = KafkaMessage(kept.topic, kept.partition, kept.offset, kept.timestamp, kept.key, kept.value, kept.headers)
    return message if _seal(message) == kept.checksum else None
