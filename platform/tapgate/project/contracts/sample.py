"""Read a sample of events: records or Singer messages, as JSON Lines, a JSON array or objects in a row."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapgate.core.encodings import NotText, decode
from tapgate.core.errors import ConfigError
from tapgate.core.events import Record, StreamSchema, Unreadable
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.catalog import parse_edited_json
from tapgate.singer.messages import parse_message

_GAP = re.compile(r"[\s\ufeff]*")
_skip_value = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
_FORMS = "A sample is JSON Lines or a JSON array, of records or of Singer messages."


@dataclass
class SampledStream:
    records: list[dict[str, Any]] = field(default_factory=list)
    schema: StreamSchema | None = None  # the last one


def read_sample(path: Path) -> dict[str | None, SampledStream]:
    """Read a sample's records by the `stream` of their messages; bare records are under None.

    Errors never quote the file.
    """
    events = list(_events(path))
    if not events:
        raise ConfigError(f"{path}: holds no record. {_FORMS}")
    if not any(_is_message(event) for _, event in events):
        return {None: SampledStream([event for _, event in events])}
    samples: dict[str | None, SampledStream] = {}
    for place, event in events:
        match parse_message(dump_json(event).encode()):
            case Record(stream, record):
                samples.setdefault(stream, SampledStream()).records.append(record)
            case StreamSchema(stream) as schema:
                samples.setdefault(stream, SampledStream()).schema = schema
            case Unreadable():
                raise ConfigError(f"{place}: is not a whole Singer message, as the others are. Correct or remove it.")
    return samples


def _is_message(event: dict[str, Any]) -> bool:
    """Tell a Singer message from a bare record. Events often have a `type` of their own, so that alone says nothing."""
    kind = str(event.get("type")).lower()
    return kind in ("record", "schema") and isinstance(event.get(kind), dict) and "stream" in event


def _events(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for line, value in _values(path, _read_text(path)):
        for number, event in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{path}:{line}: item {number}" if isinstance(value, list) else f"{path}:{line}"
            if not isinstance(event, dict):
                raise ConfigError(f"{place}: is not a JSON object. {_FORMS}")
            yield place, event


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    with suppress(ValueError):
        yield 1, parse_edited_json(text)
        return
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            end = _skip_value(text, start)[1]
            value = parse_json(text[start:end])
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise ConfigError(f"{path}:{error.lineno}: not valid JSON ({cause}). {_FORMS}") from None
        except RecursionError:
            raise ConfigError(f"{path}:{line}: is nested too deeply. Remove this event.") from None
        yield line, value


def _read_text(path: Path) -> str:
    try:
        return re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Give a file, or `--from catalog`.") from None
    except NotText as error:
        raise ConfigError(f"{path}: {error}. {_FORMS}") from None
