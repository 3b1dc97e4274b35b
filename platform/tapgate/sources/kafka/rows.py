"""A message's key and value as one record."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tapgate.core.load import DELETED_AT
from tapgate.core.schema_retriever import KafkaMessage
from tapgate.schema.values import Number, encode_json, parse_json
from tapgate.sources.kafka.config import Side
from tapgate.sources.kafka.decoders import SideDecoder
from tapgate.sources.kafka.forms import Form, Undecodable, plain_properties, row_type
from tapgate.sources.kafka.logical_values import moment_of_millis

KEY_FIELD, VALUE_FIELD = "_key", "value"  # for a key or value that has no fields of its own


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


# The forms of the key and the value, the decoded key, the names of its fields, and the record.
Row = tuple[tuple[Form | None, Form | None], Any, tuple[str, ...], dict[str, Any]]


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
