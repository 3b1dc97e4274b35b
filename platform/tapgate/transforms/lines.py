"""Transforms on RECORD lines. Fields that they do not touch stay as they were spelt, and are never parsed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tapgate.core.transforms import HEADER
from tapgate.schema.values import dump_json, encode_json, parse_json
from tapgate.singer.messages import MESSAGE, NUMBER, SOURCE_FILE, Record, Schema, parse_message
from tapgate.transforms.records import Transformer

_NULL = msgspec.Raw(b"null")


class _Line(msgspec.Struct, gc=False, omit_defaults=True, rename={"number": NUMBER, "message": MESSAGE}):
    type: Literal["RECORD"]
    stream: str
    record: dict[str, msgspec.Raw]
    version: msgspec.Raw = _NULL
    time_extracted: msgspec.Raw = _NULL
    number: int | None = None
    message: msgspec.Raw = _NULL


_decode = msgspec.json.Decoder(_Line).decode
_decode_text = msgspec.json.Decoder(str).decode


def transformed_line(line: bytes, transformer_of: Callable[[str], Transformer | None]) -> bytes:
    """Any other line is given back as it is."""
    try:
        message = _decode(line)
        transformer = transformer_of(message.stream)
        if transformer is None:
            return line
        fields, names = message.record, tuple(message.record)
        if SOURCE_FILE in fields and transformer.watch:
            transformer.watch.enter_file(_value(fields[SOURCE_FILE]))
        read, if_nested, dropped = transformer.touched(names)
        if if_nested and (line.rfind(b"{", line.find(b"{", 1) + 1) > 0 or b"[" in line):  # else the record is flat
            read += tuple(name for name in if_nested if memoryview(fields[name])[0] in b"[{")
        if read or transformer.transforms:
            _transform(message, transformer, names, read)
        else:
            if transformer.watch:
                transformer.watch.see_record(names, {})
            if not dropped:
                return line
    except (ValueError, RecursionError):
        return _transformed_slowly(line, transformer_of)
    for name in dropped:
        del fields[name]
    return encode_json(message)


def _transform(message: _Line, transformer: Transformer, names: tuple[str, ...], read: tuple[str, ...]) -> None:
    fields, metadata = message.record, {}
    if transformer.reads_metadata:
        metadata = _metadata(message.stream, *map(_value, (message.version, message.time_extracted, message.message)))
    changed = transformer({name: _value(fields[name]) for name in read}, metadata, names)
    for name in read:
        if name not in changed:
            del fields[name]
    for name, value in changed.items():
        fields[name] = msgspec.Raw(dump_json(value))


def transformed_record(message: Record, transformer: Transformer) -> Record:
    metadata = _metadata(message.stream, message.version, message.time_extracted, message.message)
    return replace(message, record=transformer(message.record, metadata))


def _metadata(stream: str, version: Any, time_extracted: Any, message: Any) -> dict[str, Any]:
    found = {"stream": stream, "version": version, "time_extracted": time_extracted}
    if not isinstance(message, dict):
        return found
    headers = message["headers"] if isinstance(message.get("headers"), dict) else {}
    return message | {HEADER + name: value for name, value in headers.items()} | found


def _value(raw: msgspec.Raw) -> Any:
    text = bytes(raw)
    return _decode_text(text) if text[0] == ord('"') else parse_json(text.decode())


def _transformed_slowly(line: bytes, transformer_of: Callable[[str], Transformer | None]) -> bytes:
    message = parse_message(line)
    transformer = transformer_of(message.stream) if isinstance(message, Record | Schema) else None
    if transformer and transformer.watch and isinstance(message, Schema):
        transformer.watch.see_schema(message.schema)  # here, so that it comes in its place among the records
    if not (transformer and isinstance(message, Record)):
        return line
    new = transformed_record(message, transformer)
    envelope = {"type": "RECORD", "stream": new.stream, "version": new.version, "time_extracted": new.time_extracted}
    return dump_json(envelope | {"record": new.record, NUMBER: new.number, MESSAGE: new.message}).encode()
