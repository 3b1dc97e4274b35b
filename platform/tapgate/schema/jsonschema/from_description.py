"""The JSON Schema of the values under a description."""

from collections import Counter
from itertools import count
from typing import Any
from urllib.parse import quote

from tapgate.schema import types as t
from tapgate.schema.description import NO_DEFAULT, Array, Either, FieldShape, Leaf, Map, RecordShape, Shape, innermost

Schema = dict[str, Any]

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
_PLAIN: dict[type, Schema] = {
    t.Integer: {"type": "integer"},
    t.Double: {"type": "number"},
    t.Boolean: {"type": "boolean"},
    t.Text: {"type": "string"},
    t.Date: {"type": "string", "format": "date"},
    t.Time: {"type": "string", "format": "time"},
    t.Timestamp: {"type": "string", "format": "date-time"},
    t.Json: {},
}


def json_schema_of(shape: Shape, for_loading: bool = False) -> Schema:
    """Write a shape's JSON Schema.

    A record that is used twice is a definition. `for_loading` leaves out the rules that the reader has checked.
    """
    writer = _DescriptionWriter(shape, for_loading)
    schema = writer.record(shape) if isinstance(shape, RecordShape) else writer.schema(shape)
    return {"$schema": _DRAFT, **schema, **({"$defs": writer.definitions} if writer.definitions else {})}


def _uses(root: Shape) -> Counter[RecordShape]:
    uses: Counter[RecordShape] = Counter()
    for shape in (waiting := [root]):
        if isinstance(shape := innermost(shape), Either):
            waiting += shape.options
        elif isinstance(shape, RecordShape):
            uses[shape] += 1
            waiting += [member.shape for member in shape.members] if uses[shape] == 1 else []
    return uses


class _DescriptionWriter:
    def __init__(self, root: Shape, for_loading: bool) -> None:
        self.definitions: dict[str, Schema] = {}
        self._uses = _uses(root)
        self._references = {root: "#"} if isinstance(root, RecordShape) else {}
        self._for_loading = for_loading

    def schema(self, shape: Shape, nullable: bool = False) -> Schema:
        schema = self._not_null(shape)
        if not nullable or not schema:
            return schema
        if "type" not in schema:
            return {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}
        symbols = {"enum": [*schema["enum"], None]} if "enum" in schema else {}
        return schema | {"type": [schema["type"], "null"]} | symbols

    def record(self, record: RecordShape) -> Schema:
        required = [member.name for member in record.members if member.required and not self._for_loading]
        return {
            "type": "object",
            "title": record.name,
            **({"description": record.doc} if record.doc else {}),
            "properties": {member.name: self._member(member) for member in record.members},
            **({"required": required} if required else {}),
        }

    def _member(self, member: FieldShape) -> Schema:
        schema = self.schema(member.shape, member.optional)
        if member.doc:
            schema["description"] = member.doc
        if member.default is not NO_DEFAULT and member.default not in (None, []):
            schema["default"] = member.default
        return schema

    def _not_null(self, shape: Shape) -> Schema:
        match shape:
            case Leaf():
                return self._leaf(shape)
            case Array():
                return {"type": "array", "items": self.schema(shape.item, shape.null_items)}
            case Map():
                return {"type": "object", "additionalProperties": self.schema(shape.item, shape.null_items)}
            case Either():
                return {"anyOf": [self.schema(option) for option in shape.options] or [False]}
        if self._uses[shape] == 1:
            return self.record(shape)
        if shape not in self._references:
            names = (f"{shape.name}{turn if turn > 1 else ''}" for turn in count(1))
            name = next(name for name in names if name not in self.definitions)
            self._references[shape] = "#/$defs/" + quote(name.replace("~", "~0").replace("/", "~1"))
            self.definitions[name] = {}
            self.definitions[name] = self.record(shape)
        return {"$ref": self._references[shape]}

    def _leaf(self, leaf: Leaf) -> Schema:
        if isinstance(leaf.type, t.Numeric):
            if self._for_loading and leaf.type.precision > t.MAX_PRECISION:
                return {"type": "string"}  # no decimal column is this wide
            return {"type": "number" if leaf.type.scale else "integer", "format": t.describe(leaf.type)}
        schema = dict(_PLAIN[type(leaf.type)])
        if leaf.encoding:
            schema["contentEncoding"] = "base16" if leaf.encoding == "base16" else "base64"
        if leaf.symbols and not self._for_loading:
            schema |= {"title": leaf.name, "enum": list(leaf.symbols)}
        if leaf.narrow and isinstance(leaf.type, t.Integer) and not self._for_loading:
            schema |= {"minimum": -(2**31), "maximum": 2**31 - 1}
        return schema
