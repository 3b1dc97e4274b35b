"""What every format's decoder gives: a value that msgspec writes as exact JSON, and the form that it has."""

from dataclasses import dataclass
from typing import Any, Protocol

from tapgate.schema import types as t
from tapgate.schema.jsonschema.from_row import row_schema
from tapgate.schema.jsonschema.nodes import parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_row


class Undecodable(Exception):
    """The message is at fault, and the run goes on. The text follows "its key" or "its value", and quotes no value."""


@dataclass(frozen=True, eq=False)
class Form:
    is_record: bool  # its fields are the row's; any other value takes one field
    schema: dict[str, Any] | None = None  # JSON Schema; None leaves the types to inference
    origin: Any = None  # the schema as it was retrieved
    rank: int = 0

    def row_schema(self, field: str) -> dict[str, Any]:
        """Give the schema as a row's, in which a value that is no record becomes `field`."""
        if self.is_record or self.schema is None:
            return self.schema or {}
        refers = "$defs" in self.schema or "definitions" in self.schema
        # With an id of its own, its references still start from it.
        own = {"$id": field, **self.schema} if refers else self.schema
        return {"type": "object", "properties": {field: own}}


class Codec(Protocol):
    def decode(self, data: bytes) -> tuple[Form, Any]:
        """Decode a key or value, or raise `Undecodable`."""
        ...


def row_type(schema: dict[str, Any]) -> t.Struct:
    return declared_row(parse_schema(schema).root, TypeChoices())


def plain_properties(row: t.Struct) -> dict[str, Any]:
    """Give the fields with types only: no rules, and no references that would tie them to one document."""
    properties: dict[str, Any] = row_schema(row, (), (), lambda _: None)["properties"]
    return properties
