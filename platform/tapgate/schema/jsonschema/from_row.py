"""A row type and the rules that came with it as one plain JSON Schema, from which the same types are read back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.jsonschema.nodes import KINDS, UNDECLARED, Node, parse_schema
from tapgate.schema.jsonschema.to_row import TypeChoices, declared_type
from tapgate.schema.jsonschema.vocabulary import APPLIES_TO, OTHER_FORMATS, TYPING_FORMATS, allows
from tapgate.schema.values import Number, dump_json

Schema = dict[str, Any]

_KIND_ORDER = ("string", "number", "integer", "boolean", "object", "array", "null")
_FIRST = ("type", "format", "description", UNDECLARED, "const", "enum", *APPLIES_TO)
_LAST = ("required", "items", "properties")
_PLAIN: dict[type, Schema] = {
    t.Integer: {"type": ["integer"]},
    t.Double: {"type": ["number"]},
    t.Boolean: {"type": ["boolean"]},
    t.Date: {"type": ["string"], "format": "date"},
    t.Time: {"type": ["string"], "format": "time"},
    t.Timestamp: {"type": ["string"], "format": "date-time"},
    t.Struct: {"type": ["object"]},
    t.List: {"type": ["array"]},
}
_FAMILIES = (t.Integer | t.Double | t.Numeric, t.Text | t.Date | t.Time | t.Timestamp, t.Boolean, t.Struct, t.List)
_RETYPING = ("anyOf", "oneOf", "allOf", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MOST_NODES = 2_000  # of one field; references can multiply a small schema


# What a JSON Schema says for sure of one place in a record, however its references and branches spell it.


class Declaration:
    def __init__(self, nodes: Iterable[Node], mentions: Iterable[Node] = ()) -> None:
        """All `nodes` hold. `mentions` describe the place in some alternative, so they may not."""
        self.nodes = list(nodes)
        self._mentions = list(mentions)

    @cached_property
    def parts(self) -> list[Node]:
        """Return the schemas that every value but null must meet."""
        found = dict.fromkeys(self.nodes)
        for node in (waiting := list(found)):
            only_choices = (branches[0] for branches in map(not_null, node.choices.values()) if len(branches) == 1)
            for part in (*node.all_of, *only_choices):
                if part not in found:
                    found[part] = None
                    waiting.append(part)
        return list(found)

    @cached_property
    def every_part(self) -> list[Node]:
        return list(dict.fromkeys(part for node in (*self.nodes, *self._mentions) for part in node.parts()))

    @property
    def nullable(self) -> bool:
        return all("null" in node.kinds for node in self.nodes)

    def judges_null(self, part: Node) -> bool:
        """Say whether null must meet this part. It need not where another alternative lets it past."""
        reached = list(self.nodes)
        for node in reached:
            reached += [part for part in node.all_of if part not in reached]
        return part in reached

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.required))

    def limits(self) -> Iterator[tuple[str, Any]]:
        """Yield the limits as JSON Schema spells them, with numbers as `Decimal`."""
        for part in self.parts:
            for keyword, limit in part.limits.items():
                yield keyword, limit.pattern if keyword == "pattern" else limit

    def field(self, name: str) -> "Declaration":
        return Declaration(
            (part.properties[name] for part in self.parts if name in part.properties),
            (part.properties[name] for part in self.every_part if name in part.properties),
        )

    def items(self) -> "Declaration":
        return Declaration(
            (part.items for part in self.parts if part.items and not part.prefix_items),
            (part.items for part in self.every_part if part.items),
        )


def not_null(branches: list[Node]) -> list[Node]:
    return [branch for branch in branches if branch.kinds != {"null"}]


# A row type and the rules that came with it as one plain JSON Schema, from which the same types are read back.


def row_schema(row: t.Struct, rules: Sequence[Node], keys: Collection[str], warn: Callable[[str], None]) -> Schema:
    """Write a row's schema, never stricter than `rules`, all of which hold.

    `warn` hears of each rule that is left out.
    """
    return _RowSchemaWriter(keys, warn).value(row, Declaration(rules), ())


class _RowSchemaWriter:
    def __init__(self, keys: Collection[str], warn: Callable[[str], None]) -> None:
        self._keys = keys
        self._warn = warn

    def value(self, type_: t.Type, declared: Declaration, path: t.FieldPath, is_item: bool = False) -> Schema:
        if isinstance(type_, t.Json):
            return self._json(declared, path)
        declared, is_retyped = self._fitting(type_, declared, path) if path else (declared, False)
        schema = _base(type_, declared)
        is_key = len(path) == 1 and path[0] in self._keys
        # A null item breaks no rule, and a null key is kept aside whatever the schema says.
        if path and not is_item and not is_key and (declared.nullable or is_retyped):
            schema["type"] = [*schema["type"], "null"]
        if isinstance(type_, t.Struct):
            schema["properties"] = self._properties(type_, declared, path)
            if required := [name for name in schema["properties"] if name in declared.required]:
                schema["required"] = required
        elif isinstance(type_, t.List):
            schema["items"] = self.value(type_.item, declared.items(), path, is_item=True)
        for part, rule in self._rules(declared, path):
            spares_null = "null" in schema["type"] and (is_retyped or not declared.judges_null(part))
            _add(schema, _or_null(rule) if spares_null else rule)
        if isinstance(type_, t.Text) and type_.width:
            schema["maxLength"] = type_.width
        return _tidy(self._reading_as(type_, schema, path))

    def _properties(self, struct: t.Struct, declared: Declaration, path: t.FieldPath) -> Schema:
        declares_fields = any(part.properties for part in declared.every_part)
        fields = struct.base_fields()
        keys = [] if path else [key for key in self._keys if key in fields]
        properties = {}
        for name in (*keys, *sorted(fields.keys() - keys)):
            own = declared.field(name)
            schema = self.value(fields[name].type, own, (*path, name))
            if description := fields[name].description:
                schema["description"] = description
            if any(part.undeclared for part in own.parts) or (declares_fields and not own.every_part):
                schema[UNDECLARED] = True
            properties[name] = _tidy(schema)
        return properties

    def _fitting(self, column: t.Type, declared: Declaration, path: t.FieldPath) -> tuple[Declaration, bool]:
        """Keep the declarations that fit the column.

        Rules see a value as its declared type reads it, so those of another kind of type cannot be carried over.
        """
        types = {node: declared_type(node, TypeChoices(), path) for node in declared.nodes}
        is_retyped = any(
            type(declared_as) is not type(column) and not _reads_alike(declared_as, column)
            for declared_as in types.values()
        )
        fitting = [node for node, declared_as in types.items() if _is_akin(declared_as, column) or node.kinds == KINDS]
        if len(fitting) == len(types):
            return declared, is_retyped
        if any(not _is_bare(node) for node in types if node not in fitting):
            self._note(path, f"its rules are left out: they are for another type than its {_name(column)} column")
        return Declaration(fitting, types), True

    def _json(self, declared: Declaration, path: t.FieldPath) -> Schema:
        spelt = [_ReferenceInliner(lambda text: self._note(path, text)).schema(node) for node in declared.nodes]
        spelt = [part for index, part in enumerate(spelt) if part not in spelt[:index]]
        schema = {"allOf": spelt} if len(spelt) > 1 else next(iter(spelt), {})
        if self._is_read_as(t.Json(), schema, path):
            return schema
        if any(not _is_bare(node) for node in declared.nodes):
            self._note(path, "its rules are left out: they are for another type than its json column")
        return {}

    def _rules(self, declared: Declaration, path: t.FieldPath) -> Iterator[tuple[Node, Schema]]:
        speller = _ReferenceInliner(lambda text: self._note(path, text))
        for part in declared.parts:
            yield from ((part, rule) for rule in (*_limits(part), *speller.conditions(part)))
            for keyword, branches in part.choices.items():
                if len(not_null(branches)) > 1 and not all(map(_is_bare, branches)):
                    yield part, {keyword: [speller.schema(branch) for branch in branches]}

    def _reading_as(self, type_: t.Type, schema: Schema, path: t.FieldPath) -> Schema:
        """Return the schema without the rules that would give the column another type than it has."""
        suspects = [keyword for keyword in _RETYPING if keyword in schema]
        if not suspects or self._is_read_as(type_, schema, path):
            return schema
        plain = {keyword: value for keyword, value in schema.items() if keyword not in suspects}
        if not self._is_read_as(type_, plain, path):  # a double that is a key: no rule is to blame
            return schema
        for keyword in suspects:
            if self._is_read_as(type_, plain | {keyword: schema[keyword]}, path):
                plain[keyword] = schema[keyword]
            else:
                self._note(path, f"`{keyword}` is left out: it does not agree with its {_name(type_)} column")
        return plain

    def _is_read_as(self, type_: t.Type, schema: Schema, path: t.FieldPath) -> bool:
        keys = self._keys if path else ()
        read = declared_type(parse_schema(schema).root, TypeChoices(keys), path or ("",))
        return bool(_outline(read) == _outline(type_))

    def _note(self, path: t.FieldPath, text: str) -> None:
        self._warn(f"{'.'.join(path)}: {text}" if path else text)


class _ReferenceInliner:
    """Writes a schema as it is, with its references filled in."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._open: set[Node] = set()
        self._count = 0

    def schema(self, node: Node) -> Schema:
        self._count += 1
        if node in self._open or self._count > _MOST_NODES:
            self._note("rules are left out where its schema refers to itself or grows too long")
            return {}
        self._open.add(node)
        schema: Schema = {}
        if node.own_kinds != KINDS:
            schema["type"] = list(node.own_kinds)
        if node.format in OTHER_FORMATS or (node.format in TYPING_FORMATS and "string" in node.own_kinds != KINDS):
            schema["format"] = node.format
        if node.description:
            schema["description"] = node.description
        if node.properties:
            schema["properties"] = {name: self.schema(node.properties[name]) for name in sorted(node.properties)}
        if node.required:
            schema["required"] = sorted(set(node.required))
            if node.properties:
                schema["properties"] = {name: {} for name in schema["required"]} | schema["properties"]
        if node.closed:
            schema["additionalProperties"] = False
        if node.items:
            schema["items"] = self.schema(node.items)
        for keyword, parts in (("prefixItems", node.prefix_items), ("allOf", node.all_of), *node.choices.items()):
            if parts:
                schema[keyword] = [self.schema(part) for part in parts]
        for rule in (*_limits(node), *self.conditions(node)):
            _add(schema, rule)
        self._open.remove(node)
        if schema.keys() == {"allOf"} and len(schema["allOf"]) == 1:
            return dict(schema["allOf"][0])
        return _tidy(schema)

    def conditions(self, node: Node) -> Iterator[Schema]:
        """Yield the rules with schemas of their own that have no say in a column's type."""
        if node.negated:
            yield {"not": self.schema(node.negated)}
        if node.condition:
            parts = zip(("if", "then", "else"), map(self.schema, node.condition), strict=True)
            yield {keyword: part for keyword, part in parts if part or keyword == "if"}
        if node.contains:
            wanted, least, most = node.contains
            counts = {"minContains": None if least == 1 else least, "maxContains": most}
            yield {"contains": self.schema(wanted)} | {key: n for key, n in counts.items() if n is not None}
        if node.dependents:
            yield {"dependentSchemas": {name: self.schema(node.dependents[name]) for name in sorted(node.dependents)}}
        if node.property_names:
            yield {"propertyNames": self.schema(node.property_names)}
        if node.pattern_properties:
            yield {"patternProperties": {_pattern(p.pattern): self.schema(own) for p, own in node.pattern_properties}}
        if node.other_properties:
            yield {"additionalProperties": self.schema(node.other_properties)}


def _base(type_: t.Type, declared: Declaration) -> Schema:
    kinds = frozenset().union(*(node.kinds for node in declared.nodes if node.kinds != KINDS))
    if isinstance(type_, t.Numeric):
        number = "integer" if not type_.scale and "number" not in kinds else "number"
        text_only = kinds and kinds.isdisjoint({"number", "integer"})
        names = [number]
        if type_.takes_text:
            names = ["string"] if text_only else ["string", number]
        return {"type": names, "format": t.describe(type_)}
    if isinstance(type_, t.Text):
        schema: Schema = {"type": ["string", "number"] if type_.takes_numbers else ["string"]}
    else:
        schema = dict(_PLAIN[type(type_)])
    if described := next((part.format for part in declared.parts if part.format in OTHER_FORMATS), None):
        schema.setdefault("format", described)
    return schema


def _limits(node: Node) -> Iterator[Schema]:
    for keyword, limit in node.limits.items():
        if keyword == "false" or limit == []:
            yield {"not": {}}
        elif keyword == "pattern":
            yield {keyword: _pattern(limit.pattern)}
        else:
            yield {keyword: _number(limit) if isinstance(limit, Decimal) else limit}


def _or_null(rule: Schema) -> Schema:
    """Let null pass a rule that stood in a branch beside one for null."""
    if rule.keys() & {"enum", "const"}:
        return {"enum": [*(rule["enum"] if "enum" in rule else [rule["const"]]), None]}
    if rule.keys() & {"not", "if", "anyOf", "oneOf"}:
        return {"if": {"type": "null"}, "else": rule}
    return rule


def _pattern(text: str) -> str:
    return text.replace("\b", r"\x08")


def _number(number: Decimal) -> int | Number:
    if abs(number.adjusted()) > 2 * t.MAX_PRECISION:
        return Number(str(number))
    return int(number) if number == int(number) else Number(f"{number:f}".rstrip("0"))


def _add(schema: Schema, rule: Schema) -> None:
    """Add a rule. A second rule of one keyword goes under allOf."""
    if all(schema.get(keyword, ...) == value for keyword, value in rule.items()) or rule in schema.get("allOf", ()):
        return
    if schema.keys().isdisjoint(rule):
        schema.update(rule)
    else:
        schema["allOf"] = [*schema.get("allOf", ()), rule]


def _tidy(schema: Schema) -> Schema:
    """Return the keywords in a fixed order, and without what the type makes idle."""
    schema = dict(schema)
    if "type" in schema:
        named = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
        kinds = named | {"integer"} if "number" in named else named
        names = [kind for kind in _KIND_ORDER if kind in named and not (kind == "integer" and "number" in named)]
        schema = {key: value for key, value in schema.items() if not kinds.isdisjoint(APPLIES_TO.get(key, KINDS))}
        schema["type"] = names[0] if len(names) == 1 else names
        if "const" in schema and not allows(kinds, schema["const"]):
            del schema["const"]
            _add(schema, {"not": {}})
        if "enum" in schema:
            schema["enum"] = list(
                {dump_json(choice): choice for choice in schema["enum"] if allows(kinds, choice)}.values()
            )
            if not schema["enum"]:
                del schema["enum"]
                _add(schema, {"not": {}})
    order = [key for key in _FIRST if key not in _LAST] + sorted(schema.keys() - {*_FIRST, *_LAST}) + list(_LAST)
    return {key: schema[key] for key in order if key in schema}


def _is_bare(node: Node) -> bool:
    """Say whether a schema gives nothing but types."""
    return not any(
        any((part.limits, part.required, part.negated, part.condition, part.dependents, part.contains))
        or any((part.property_names, part.pattern_properties, part.other_properties))
        or (not part.recursive and not all(map(_is_bare, (*part.properties.values(), *filter(None, [part.items])))))
        for part in node.parts()
    )


def _is_akin(one: t.Type, other: t.Type) -> bool:
    return any(isinstance(one, family) and isinstance(other, family) for family in _FAMILIES)


def _reads_alike(one: t.Type, other: t.Type) -> bool:
    return isinstance(one, _FAMILIES[0]) and isinstance(other, _FAMILIES[0])


def _name(type_: t.Type) -> str:
    return type(type_).__name__.lower() if isinstance(type_, t.Struct | t.List) else t.describe(type_)


def _outline(type_: t.Type) -> Any:
    """Return a type without what a schema does not decide: names, order, variants and widths."""
    if isinstance(type_, t.Struct):
        return {source: _outline(field.type) for source, field in type_.base_fields().items()}
    if isinstance(type_, t.List):
        return [_outline(type_.item)]
    return t.Text(None, type_.takes_numbers) if isinstance(type_, t.Text) else type_
