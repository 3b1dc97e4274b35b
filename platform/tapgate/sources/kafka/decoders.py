"""A message as one record: its key and value, each decoded under its schema."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from tapgate.core.encodings import decode
from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.load import DELETED_AT
from tapgate.core.schema_retriever import KafkaMessage, SchemaRetriever
from tapgate.processes.user_code import described, import_instance
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.schema.values import Number, dump_json, encode_json, parse_json
from tapgate.sources.kafka.avro_codec import avro_codec
from tapgate.sources.kafka.config import AVRO, FRAMED, KafkaConfig, Side
from tapgate.sources.kafka.json_codec import JsonCodec, TextCodec, with_references
from tapgate.sources.kafka.registry import Registered, Registry
from tapgate.sources.kafka.values import Codec, Form, Undecodable, moment_of_millis, plain_properties, row_type

_ID_BYTES = {b"\x00": 5, b"\x01": 17}  # by the first byte, which they include: a number, or a GUID


KEY_FIELD, VALUE_FIELD = "_key", "value"  # for a key or value that has no fields of its own


# The forms of the key and the value, the decoded key, the names of its fields, and the record.
Row = tuple[tuple[Form | None, Form | None], Any, tuple[str, ...], dict[str, Any]]


# Finds the schema of a key or value, and decodes it.
#
# The user's retriever is asked first. Then comes the schema file, and then what the message carries: an id in the
# registry, or Connect's envelope. JSON with none of these is left to inference.


class _Refusal:
    """Stands for a schema that cannot be had, so that it is not asked for with every message."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def decode(self, data: bytes) -> tuple[Form, Any]:
        raise Undecodable(self._cause)


class OwnRetriever:
    """Asks a user's `SchemaRetriever`."""

    def __init__(self, name: str, folder: Path, where: str) -> None:
        self.name, self._where = name, where
        try:
            found = import_instance("retriever", name, folder)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        if not isinstance(found, SchemaRetriever):
            raise ConfigError(f"{where}: {name} is no SchemaRetriever. Give it `key_schema` and `value_schema`.")
        self._asks = {"key": found.key_schema, "value": found.value_schema}

    def schema_text(self, side: Side, message: KafkaMessage) -> str | None:
        try:
            schema = self._asks[side](message)
            if isinstance(schema, str) and not schema.isalpha():  # a bare word is one of Avro's primitives
                return schema
            return None if schema is None else dump_json(schema)
        except LookupError as error:
            raise Undecodable(f"has no schema: {self.name} raised {type(error).__name__}") from None
        except (Exception, SystemExit) as error:
            raise SourceError(
                f"{self._where}: {self.name} failed on the {side} at offset {message.offset} of {message.topic}, "
                f"partition {message.partition}: {described(error)}. Mend it, or have it raise "
                "LookupError to keep such a message aside."
            ) from None


class SideDecoder:
    """Decodes the keys, or the values."""

    def __init__(self, side: Side, config: KafkaConfig, registry: Registry | None, own: OwnRetriever | None) -> None:
        self._side, self._format = side, config.formats[side]
        self._registry = registry
        self._own = None if self._format == "text" else own
        self._is_framed = self._format in FRAMED
        self._header = f"__{side}_schema_id"
        self._by_id: dict[tuple[str, bytes], Codec] = {}  # and by topic
        self._by_schema: dict[str, Codec] = {}
        self._by_text: dict[str, Codec] = {}
        self._fixed: Codec | None = None
        if file := config.schema_files.get(side):
            self._fixed = self._of_file(file, config.where(f"{side}_schema"))
        elif self._format in ("json", "text"):
            self._fixed = JsonCodec(unwraps=True) if self._format == "json" else TextCodec()

    def decode(self, data: bytes, message: KafkaMessage) -> tuple[Form, Any]:
        """Decode a key or value under its schema, or raise `Undecodable`."""
        id = b""
        if self._is_framed:
            id = (dict(message.headers).get(self._header) or b"") if message.headers else b""
            if not id:
                size = _ID_BYTES.get(data[:1], 0)
                id, data = data[:size], data[size:]
            if len(id) != _ID_BYTES.get(id[:1]):
                raise Undecodable("has no schema id in Confluent's framing")
        codec = (self._own and self._of_retriever(self._own, message)) or self._fixed
        codec = codec or self._by_id.get((message.topic, id))
        if codec is None:
            codec = self._by_id[message.topic, id] = self._of_registry(message.topic, id)
        return codec.decode(data)

    def _of_file(self, file: Path, where: str) -> Codec:
        try:
            return self._codec(Registered("", decode(file.read_bytes()), {}, 0))
        except OSError as error:
            raise ConfigError(f"{where}: {file} cannot be read: {error.strerror}. Correct the path.") from None
        except ValueError as error:
            raise ConfigError(f"{where}: {file} cannot be used: {error}. Correct the schema.") from None

    def _of_retriever(self, own: OwnRetriever, message: KafkaMessage) -> Codec | None:
        text = own.schema_text(self._side, message)
        if text is not None and text not in self._by_text:
            given = Registered("", text, {}, 0)
            self._by_text[text] = self._or_refusal(f"a schema from {own.name}", lambda: given)
        return None if text is None else self._by_text[text]

    def _of_registry(self, topic: str, framed: bytes) -> Codec:
        registry = self._registry
        if not (registry and framed):
            return _Refusal("has no schema: the `retriever` gave none")
        id = UUID(bytes=framed[1:]) if framed[0] else int.from_bytes(framed[1:])
        return self._or_refusal(f"the schema id {id}", lambda: registry.schema(id, f"{topic}-{self._side}"))

    def _or_refusal(self, name: str, find: Callable[[], Registered | None]) -> Codec:
        try:
            found = find()
            if found is None:
                return _Refusal(f"has {name}, which the registry lacks")
            # Topics that share a schema share its codec, so that a stream of many topics declares it once.
            if repr(found) not in self._by_schema:
                self._by_schema[repr(found)] = self._codec(found)
            return self._by_schema[repr(found)]
        except SchemaError as error:
            return _Refusal(f"has {name}, which cannot be used: {error}")

    def _codec(self, found: Registered) -> Codec:
        """Build the codec of a schema, or raise `SchemaError`."""
        is_avro = self._format in AVRO
        if found.language not in ("", "AVRO" if is_avro else "JSON"):
            raise SchemaError(f"it is {found.language}, and `{self._side}_format` is {self._format}")
        if is_avro:
            return avro_codec(_document(found), list(_avro_references(found)), found.id, self._is_framed)
        return JsonCodec(_json_schema(found), _document(found), found.id, unwraps=not self._is_framed)


def decoders(config: KafkaConfig, folder: Path) -> dict[Side, SideDecoder]:
    """Build the decoder of values, and that of keys where `key_format` is set."""
    registry = Registry(config.registry, config.where("registry"), config.timeout_seconds) if config.registry else None
    own = OwnRetriever(config.retriever, folder, config.where("retriever")) if config.retriever else None
    return {side: SideDecoder(side, config, registry, own) for side in config.formats}


def _document(found: Registered) -> Any:
    try:
        return parse_json(found.text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"it is not JSON ({error})") from None


def _avro_references(found: Registered) -> Iterator[Any]:
    for other in found.references.values():
        yield from _avro_references(other)
        yield _document(other)


def _json_schema(found: Registered) -> Any:
    return with_references(_document(found), {name: _json_schema(other) for name, other in found.references.items()})


# A message's key and value as one record.


class Forms(NamedTuple):
    key: Form | None
    value: Form | None  # None for a tombstone

    def schema(self) -> dict[str, Any] | None:
        """Give the record's schema, or None to leave it to inference."""
        main = self.value or self.key
        if main is None or main.schema is None:
            return None
        schema = self.value.row_schema(VALUE_FIELD) if self.value else {"type": "object"}
        if self.key is None or self.key.schema is None:
            return schema
        own = schema.get("properties")
        of_key = plain_properties(row_type(self.key.row_schema(KEY_FIELD)))
        return schema | {"properties": of_key | (own if isinstance(own, dict) else {}) | of_key}


class RowDecoder:
    def __init__(self, decoders: Mapping[Side, SideDecoder]) -> None:
        self._keys, self._values = decoders.get("key"), decoders["value"]

    @property
    def reads_keys(self) -> bool:
        return self._keys is not None

    def row(self, message: KafkaMessage) -> Row:
        """Decode a message, or raise `Undecodable` with a whole clause."""
        key_form = value_form = key = None
        side = "key"
        try:
            if self._keys and message.key is not None:
                key_form, key = self._keys.decode(message.key, message)
            side = "value"
            if message.value is not None:
                value_form, value = self._values.decode(message.value, message)
                if value is None:
                    raise Undecodable("is an encoded null, so neither a record nor a tombstone")
        except Undecodable as error:
            raise Undecodable(f"its {side} {error}") from None
        if value_form:
            record = value if value_form.is_record else {VALUE_FIELD: value}
        elif key is None:
            lacks = "it has no key" if self._keys else "the source has no `key_format`"
            raise Undecodable(f"it is a tombstone, and {lacks} to say which row it deletes")
        else:
            record = {DELETED_AT: time_of(message) or datetime.now(UTC)}
        if key_form is None or key is None:
            return (None, value_form), None, (), record
        fields = key if key_form.is_record else {KEY_FIELD: key}
        for name, own in fields.items():
            other = record.get(name)
            if not (other is None or (type(own) is type(other) and own == other) or _agree(own, other)):
                raise Undecodable("its key and its value give one field two values")
            record[name] = own
        return (key_form, value_form), key, tuple(fields), record


def time_of(message: KafkaMessage) -> datetime | None:
    moment = None if message.timestamp_ms is None else moment_of_millis(message.timestamp_ms)
    return moment if isinstance(moment, datetime) else None


def _agree(of_key: Any, of_value: Any) -> bool:
    """Compare a field in key and value. Their formats may differ, so 7 and "7" agree, as does a null value."""
    one, other = (parse_json(encode_json(part).decode()) for part in (of_key, of_value))
    if {type(one), type(other)} <= {str, int, Number}:
        return str(one) == str(other)
    return other is None or (type(one) is type(other) and one == other)
