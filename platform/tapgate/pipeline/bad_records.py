"""A stored bad record, read back for a replay."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tapgate.core.bad_records import KEPT_MESSAGE, ROUTING, UNREAD
from tapgate.core.events import Record, StreamSchema
from tapgate.core.load import EXTRACTED_AT, VERSION
from tapgate.schema.scalars import MISFIT, read_timestamp, spelt_time
from tapgate.schema.values import parse_json
from tapgate.singer import messages
from tapgate.sources.base import Decoder
from tapgate.transforms.records import Transformer, transform_record


class Kept(NamedTuple):
    stored: dict[str, Any]  # its row in the bad-records table
    stream: str | None
    record: dict[str, Any] | None  # None where it still cannot be read
    version: int | None = None
    extracted_at: int | None = None
    schema: StreamSchema | None = None  # these two only where it was decoded again, or kept for a router
    message: dict[str, Any] | None = None
    is_routable: bool = True  # false where masks kept those from being stored for a router

    def as_record(self) -> Record:
        time = spelt_time(self.extracted_at)
        return Record(self.stream or "", self.record or {}, self.version, time, message=self.message)

    @property
    def was_unread(self) -> bool:
        """It was kept as it came, before any transform."""
        return self.stored["reason"] in UNREAD and self.stored["field"] is None


def read_again(stored: dict[str, Any], decoder: Decoder | None) -> Kept:
    """A message that could not be read was kept whole; of any other, only the record."""
    stream, text, record = stored["stream"], stored["record"] or "", None
    if stored["truncated"]:
        return Kept(stored, stream, None)
    if Kept(stored, stream, None).was_unread:
        schema, message = (decoder and stream and decoder.decode_again(stream, text)) or (None, _parsed_line(text))
        if message:
            time = None if message.time_extracted in (None, "") else read_timestamp(message.time_extracted)
            version = messages.read_version(message.version)
            time = None if time is MISFIT else time
            return Kept(stored, stream or message.stream, message.record, version, time, schema, message.message)
        if stored["reason"] == "malformed" or messages.stream_named_in(text.encode()):
            return Kept(stored, stream, None)
    with suppress(ValueError, RecursionError):
        record = parse_json(text)
    kept = Kept(stored, stream, record if isinstance(record, dict) else None, stored[VERSION], stored[EXTRACTED_AT])
    if kept.record and stored["table_name"] is None:
        match kept.record.get(ROUTING, False):
            case None:
                del kept.record[ROUTING]
                return kept._replace(is_routable=False)
            case {"message": dict(around), "under": dict() | None as under}:
                del kept.record[ROUTING]
                return kept._replace(message=around, schema=_schema_kept(stream, under))
    return kept


def _schema_kept(stream: str, under: dict[str, Any] | None) -> StreamSchema | None:
    match under:
        case {"schema": dict(schema), "keys": list(keys), "origin": dict() | None as origin}:
            return StreamSchema(stream, schema, tuple(keys), 1, origin)
    return None


def _parsed_line(text: str) -> Record | None:
    record = messages.parse_message(text.encode())
    if not isinstance(record, Record):
        return None
    message = parse_json(text.removeprefix("\ufeff")).get(KEPT_MESSAGE)
    return replace(record, message=message) if isinstance(message, dict) else record


def transformed(kept: Kept, transformer: Transformer | None) -> Kept:
    if kept.record is None or not (transformer and kept.was_unread):
        return kept
    return kept._replace(record=transform_record(kept.as_record(), transformer).record)
