"""The tables of a contract file to be, from what is stored, from the catalog or from a sample."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from tapgate.contracts.rules import is_ours
from tapgate.core.encodings import NotText, decode
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.events import Record, StreamSchema, Unreadable
from tapgate.core.settings import LoadSettings
from tapgate.core.stored import Table, as_seen_by, is_routed_id
from tapgate.project.config.validation import nearest
from tapgate.schema import types as t
from tapgate.schema.evolve import pruned, sampled_row, walk
from tapgate.schema.field_names import FieldSet
from tapgate.schema.jsonschema.from_row import row_schema
from tapgate.schema.jsonschema.nodes import UNDECLARED, Node, SchemaError, parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row
from tapgate.schema.names import Naming
from tapgate.schema.values import dump_json, parse_json
from tapgate.singer.catalog import parse_edited_json
from tapgate.singer.messages import parse_message
from tapgate.singer.selection import Selection
from tapgate.transforms.records import Transformer
from tapgate.transforms.routes import Route
from tapgate.transforms.schemas import transformed_keys, transformed_schema

_GAP = re.compile(r"[\s\ufeff]*")
_skip_value = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
_FORMS = "A sample is JSON Lines or a JSON array, of records or of Singer messages."


# Read a sample of events: records or Singer messages, as JSON Lines, a JSON array or objects in a row.


@dataclass
class SampledStream:
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list)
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


# The tables of a contract file to be, from what is stored, from the catalog or from a sample.


@dataclass(frozen=True)
class Draft:
    stream: str
    keys: tuple[str, ...] | None  # None: left to the tap's SCHEMA
    schema: dict[str, Any]
    table: str | None = None  # where it has a name already


@dataclass(frozen=True)
class Drafter:
    settings: LoadSettings  # without any contract file
    selection: Selection | None  # None where the catalog is not known
    warn: Callable[[str], None]

    def from_stored(self, tables: Mapping[str, Table]) -> list[Draft]:
        """Draft the stored tables. Selected streams that have no table yet come from the catalog."""
        own = (table for table in tables.values() if not (table.members or self.is_routed(table.stream)))
        drafts = [self._stored(table) for table in own if self._is_wanted(table.stream)]
        drafts += [self._routed(table) for table in tables.values() if any(map(self._is_wanted, table.members))]
        return drafts + self.from_catalog(but=tables)

    def is_routed(self, stream: str) -> bool:
        """Say whether a stream is routed. If so, its tables are known only once they are stored."""
        return bool(Route(stream, self.settings.of(stream).route).rules)

    def _routed(self, table: Table) -> Draft:
        """Draft a routed table. Rules are kept only where all its streams have the same."""
        view = as_seen_by(next(iter(table.members)), table)
        is_shared = all(member.rules == view.rules for member in table.members.values())
        draft = self._stored(view if is_shared else msgspec.structs.replace(view, rules=()))
        return replace(draft, stream=table.stream)

    def from_catalog(self, but: Mapping[str, Table] | None = None) -> list[Draft]:
        streams = self.selection.streams.values() if self.selection else ()
        wanted = (stream for stream in streams if stream.id not in (but or {}) and not self.is_routed(stream.id))
        return [self._described(stream.id, stream.schema, (), []) for stream in wanted]

    def from_sample(self, path: Path, stream: str | None) -> list[Draft]:
        samples = read_sample(path)
        wanted = stream and self._id(stream)
        if None in samples:
            by_id = {wanted or self._only_stream(path): samples[None]}
        else:
            by_id = {self._id(str(name)): sample for name, sample in samples.items()}
            if wanted and wanted not in by_id:
                raise ConfigError(f"{path}: has no message of the stream `{stream}`. {nearest(wanted, by_id)}")
            by_id = {id: sampled for id, sampled in by_id.items() if (id == wanted if wanted else self._is_wanted(id))}
        return [self._sampled(id, sample) for id, sample in by_id.items() if not self.is_routed(id)]

    def table_names(self, drafts: list[Draft]) -> dict[str, str]:
        """Return the table name of each stream."""
        naming = Naming()
        names: dict[str, str] = {}
        for draft in drafts:
            chosen = None if is_routed_id(draft.stream) else self.settings.of(draft.stream).table
            if name := naming.distinct(chosen, ()) if chosen else draft.table:
                if name in names.values():
                    raise ConfigError(f"Two streams have the table {name}. Give `{draft.stream}` another `table`.")
                names[draft.stream] = name
        return names | naming.assign((draft.stream for draft in drafts if draft.stream not in names), names.values())

    def _is_wanted(self, stream: str) -> bool:
        selection = self.selection
        if selection is None or stream in selection.streams:
            return True
        return stream not in selection.catalog.streams and not selection.rules_out(stream)

    def _id(self, name: str) -> str:
        if self.selection is None or name in self.selection.catalog.streams:
            return name
        ids = [id for id in self.selection.catalog.aliases().get(name, ()) if id in self.selection.streams]
        return ids[0] if len(ids) == 1 else name

    def _only_stream(self, path: Path) -> str:
        streams = list(self.selection.streams) if self.selection else []
        if len(streams) != 1:
            choices = f" Choose from: {', '.join(streams)}." if streams else ""
            raise ConfigError(f"{path}: holds bare records. Say whose they are with --stream.{choices}")
        return streams[0]

    def _sampled(self, stream: str, sample: SampledStream) -> Draft:
        schema, keys = (sample.schema.schema, sample.schema.keys) if sample.schema else ({}, ())
        if self.selection and self.selection.catalog.streams and stream not in self.selection.catalog.streams:
            self.warn(f"the catalog has no stream `{stream}`. {nearest(stream, self.selection.streams)}")
        return self._described(stream, schema, keys, sample.records)

    def _described(self, stream: str, schema: Any, keys: tuple[str, ...], records: list[dict[str, Any]]) -> Draft:
        own = self.settings.of(stream)
        selected = self.selection.streams.get(stream) if self.selection else None
        known_keys = own.keys if own.keys is not None else keys or (selected and selected.keys) or None
        if own.transforms:
            known_keys = known_keys and transformed_keys(known_keys, own.transforms, stream)
            transformer = Transformer(own.transforms)
            schema, records = (
                transformed_schema(schema, own.transforms),
                [transformer(record, {}) for record in records],
            )
        choices = TypeChoices(
            known_keys or (), own.numbers == "decimal", own.text_widths, own.columns, self._excluded(stream)
        )
        try:
            root = self._rules(stream, schema)
            row = sampled_row(records, declared_row(root, choices), choices, self._warner(stream))
        except SchemaError as error:
            raise SourceError(
                f"Stream {stream!r}: its schema cannot be used: {error}. Deselect it, or freeze from a sample."
            ) from None
        return self._draft(stream, row, [root], known_keys)

    def _stored(self, table: Table) -> Draft:
        own, warn = self.settings.of(table.stream), self._warner(table.stream)
        excluded = self._excluded(table.stream)
        row = pruned(table.row, lambda path, _: path not in excluded)
        for path in sorted({path for path, _, field in walk(row) if field.variant and not is_ours(path)}):
            warn(f"{'.'.join(path)} has had values that its column cannot hold; frozen `types` write to no variant")
        for path, _, field in walk(row):
            chosen = own.columns.get(".".join(path))
            if chosen and not field.variant and t.describe(chosen) != t.describe(field.type):
                warn(f"{'.'.join(path)} is written as it is stored, though `columns` says {t.describe(chosen)}")
        rules = [self._rules(table.stream, parse_json(text)) for text in table.rules]
        keys = table.keys if own.keys is None else transformed_keys(own.keys, own.transforms, table.stream)
        return self._draft(table.stream, row, rules, keys, table.name)

    def _draft(
        self, stream: str, row: t.Struct, rules: list[Node], keys: tuple[str, ...] | None, table: str | None = None
    ) -> Draft:
        row = t.Struct(tuple(field for field in row.fields if not is_ours((field.source,))))
        if row.fields and (absent := [key for key in keys or () if key not in row.base_fields()]):
            self._warner(stream)(f"`keys` is left out, as the type of {absent[0]} is not known. Add both")
            keys = None
        schema = row_schema(row, rules, keys or (), self._warner(stream))
        if self.selection and stream not in self.selection.catalog.streams:
            schema = {"type": "object", UNDECLARED: True} | schema
        return Draft(stream, keys, schema, table)

    def _rules(self, stream: str, schema: Any) -> Node:
        parsed = parse_schema(schema)
        for rule in parsed.ignored:
            self._warner(stream)(f"{rule} is left out, as it cannot be checked")
        return parsed.root

    def _excluded(self, stream: str) -> FieldSet:
        selected = self.selection.streams.get(stream) if self.selection else None
        return FieldSet(self.settings.of(stream).exclude, paths=selected.deselected if selected else ())

    def _warner(self, stream: str) -> Callable[[str], None]:
        return lambda text: self.warn(f"{stream}: {text}")
