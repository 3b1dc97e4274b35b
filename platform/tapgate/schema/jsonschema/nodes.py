"""JSON Schema of drafts 4 to 2020-12, mixed as taps mix them, read into one form with its references resolved."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from tapgate.schema.scalars import exact, shortest_form
from tapgate.schema.values import Number, is_unicode, printable

KINDS = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_UNCHECKED = ("unevaluatedItems", "$dynamicRef", "$recursiveRef")
UNDECLARED = "x-undeclared"  # in a contract file: the source sends this without declaring it
INFERRED = "x-inferred"  # at the root: the types are those of a sample, and promise nothing of other records
_BASE = "https://schema.invalid/root"  # lets relative ids be joined; nothing is ever fetched


class SchemaError(ValueError):
    pass


@dataclass(eq=False)
class Node:
    """One schema. References make the graph cyclic."""

    own_kinds: frozenset[str] = KINDS
    format: str | None = None
    description: str | None = None
    limits: dict[str, Any] = field(default_factory=dict)  # keywords that need no other schema
    properties: dict[str, "Node"] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    pattern_properties: list[tuple[re.Pattern[str], "Node"]] = field(default_factory=list)
    other_properties: "Node | None" = None
    closed: bool = False  # additionalProperties: false
    property_names: "Node | None" = None
    dependents: dict[str, "Node"] = field(default_factory=dict)
    prefix_items: list["Node"] = field(default_factory=list)
    items: "Node | None" = None
    contains: "tuple[Node, int, int | None] | None" = None
    all_of: list["Node"] = field(default_factory=list)  # a reference is one of these
    choices: dict[str, list["Node"]] = field(default_factory=dict)  # anyOf and oneOf
    negated: "Node | None" = None
    condition: "tuple[Node, Node, Node] | None" = None
    recursive: bool = False
    undeclared: bool = False
    raw: dict[str, Any] = field(default_factory=dict, repr=False)  # for the keywords that are no rule

    @cached_property
    def kinds(self) -> frozenset[str]:
        """Return the kinds of value that can be valid. `number` brings `integer` with it."""
        kinds = self.own_kinds.intersection(*(part.kinds for part in self.all_of))
        for branches in self.choices.values():
            kinds &= frozenset().union(*(branch.kinds for branch in branches))
        return kinds

    def parts(self) -> list["Node"]:
        """List this schema and all that allOf, anyOf, oneOf and references join to it."""
        found = {self: None}
        for node in (waiting := [self]):
            for part in (*node.all_of, *(branch for branches in node.choices.values() for branch in branches)):
                if part not in found:
                    found[part] = None
                    waiting.append(part)
        return list(found)

    def applied_in_place(self) -> Iterator["Node"]:
        yield from self.all_of
        for branches in self.choices.values():
            yield from branches
        yield from self.dependents.values()
        yield from self.condition or ()
        if self.negated:
            yield self.negated


@dataclass(frozen=True)
class JsonSchema:
    root: Node
    ignored: tuple[str, ...]  # rules that cannot be checked, in words


def parse_schema(document: Any) -> JsonSchema:
    try:
        reader = _SchemaParser(document)
        root = reader.node(document, _BASE)
        TopologicalSorter({node: list(node.applied_in_place()) for node in reader.nodes.values()}).prepare()
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    except CycleError:
        raise SchemaError("its references go round in a circle without describing a value") from None
    return JsonSchema(root, tuple(dict.fromkeys(reader.ignored)))


def _join(base: str, reference: str) -> str:
    try:
        return urldefrag(base).url + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _own_id(raw: dict[str, Any]) -> str | None:
    return next((raw[key] for key in ("$id", "id") if isinstance(raw.get(key), str)), None)


def _decimal(value: Any) -> Decimal | None:
    if type(value) not in (Number, int, Decimal):
        return None
    number = exact(value)
    return shortest_form(number) if number.is_finite() else None


def _count(value: Any) -> int | None:
    number = _decimal(value)
    return int(min(number, Decimal(2**62))) if number is not None and number >= 0 else None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _sequence(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _names(value: Any) -> tuple[str, ...]:
    return tuple(name for name in _sequence(value) if isinstance(name, str))


class _SchemaParser:
    """Keywords with a value of the wrong kind are skipped: real taps send such schemas."""

    def __init__(self, document: Any) -> None:
        self.nodes: dict[int, Node] = {}
        self.ignored: list[str] = []
        self._open: set[Node] = set()
        self._by_uri: dict[str, Any] = {_BASE: document}
        self._bases: dict[int, str] = {}
        self._index(document, _BASE)

    def _index(self, raw: Any, base: str) -> None:
        if isinstance(raw, dict):
            if own_id := _own_id(raw):
                uri = _join(base, own_id).removesuffix("#")
                self._by_uri.setdefault(uri, raw)
                base = urldefrag(uri).url
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(raw.get(keyword), str):
                    self._by_uri.setdefault(f"{base}#{raw[keyword]}", raw)
            self._bases[id(raw)] = base
        children = raw.values() if isinstance(raw, dict) else _sequence(raw)
        for child in children:
            self._index(child, base)

    def _resolve(self, reference: str, base: str) -> Any:
        uri = _join(base, reference).removesuffix("#")
        if uri in self._by_uri:
            return self._by_uri[uri]
        resource, _, pointer = uri.partition("#")
        if resource not in self._by_uri:
            raise SchemaError(f"it refers to {reference!r}, outside itself, and such a reference is never fetched")
        # Generators give subschemas an id and still point from the top, so the top is tried too.
        starts = [self._by_uri[resource], self._by_uri[_BASE]] if pointer.startswith("/") else []
        for target in starts:
            try:
                for step in unquote(pointer).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(name)] if isinstance(target, list) else target[name]
            except (LookupError, TypeError, ValueError):
                continue
            return target
        raise SchemaError(f"it refers to {reference!r}, which it does not define")

    def node(self, raw: Any, base: str) -> Node:
        if not isinstance(raw, dict):
            return Node(limits={"false": True}) if raw is False else Node()
        if known := self.nodes.get(id(raw)):
            known.recursive |= known in self._open
            return known
        node = self.nodes[id(raw)] = Node(raw=raw)
        base = self._bases.get(id(raw), base)
        self._open.add(node)
        self._read_scalar(node, raw)
        self._read_object(node, raw, base)
        self._read_array(node, raw, base)
        self._read_logic(node, raw, base)
        self._open.remove(node)
        self.ignored += [f"the keyword {keyword}" for keyword in _UNCHECKED if keyword in raw]
        return node

    def _pattern(self, text: str) -> re.Pattern[str] | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return re.compile(text)
        except (re.error, OverflowError) as error:
            self.ignored.append(f"the pattern {text!r} ({error})")
            return None

    def _read_scalar(self, node: Node, raw: dict[str, Any]) -> None:
        declared = raw.get("type")
        named = _names([declared] if isinstance(declared, str) else declared)
        if named and KINDS.issuperset(named):
            node.own_kinds = frozenset(named) | ({"integer"} if "number" in named else set())
        if isinstance(raw.get("format"), str):
            node.format = raw["format"]
        if isinstance(raw.get("description"), str):
            node.description = printable(raw["description"])
        node.undeclared = raw.get(UNDECLARED) is True
        limits = {keyword: _count(raw.get(keyword)) for keyword in _COUNTS}
        node.limits = {keyword: limit for keyword, limit in limits.items() if limit is not None}
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if (bound := _decimal(raw.get(inclusive))) is not None:
                node.limits[exclusive if raw.get(exclusive) is True else inclusive] = bound
            if (bound := _decimal(raw.get(exclusive))) is not None:
                node.limits[exclusive] = bound
        if (step := _decimal(raw.get("multipleOf"))) is not None and step > 0:
            node.limits["multipleOf"] = step
        if isinstance(raw.get("pattern"), str) and (pattern := self._pattern(raw["pattern"])):
            node.limits["pattern"] = pattern
        if isinstance(raw.get("enum"), list):
            node.limits["enum"] = raw["enum"]
        if "const" in raw:
            node.limits["const"] = raw["const"]
        if raw.get("uniqueItems") is True:
            node.limits["uniqueItems"] = True

    def _read_object(self, node: Node, raw: dict[str, Any], base: str) -> None:
        for name, child in _mapping(raw.get("properties")).items():
            if not is_unicode(name):
                raise SchemaError(f"the field name {name!a} holds half a surrogate pair")
            node.properties[name] = self.node(child, base)
        node.required = _names(raw.get("required"))
        for text, child in _mapping(raw.get("patternProperties")).items():
            if pattern := self._pattern(text):
                node.pattern_properties.append((pattern, self.node(child, base)))
        others = raw.get("additionalProperties")
        node.closed = others is False
        if _mapping(others):
            node.other_properties = self.node(others, base)
        if _mapping(raw.get("unevaluatedProperties")):
            self.ignored.append("the keyword unevaluatedProperties")
        if "propertyNames" in raw:
            node.property_names = self.node(raw["propertyNames"], base)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in _mapping(raw.get(keyword)).items():
                needed = Node(required=_names(needs)) if isinstance(needs, list) else self.node(needs, base)
                node.dependents.setdefault(name, Node()).all_of.append(needed)
        self.nodes.update({id(dependent): dependent for dependent in node.dependents.values()})

    def _read_array(self, node: Node, raw: dict[str, Any], base: str) -> None:
        prefix, rest = raw.get("prefixItems"), raw.get("items")
        if isinstance(rest, list):
            prefix, rest = rest, raw.get("additionalItems")
        node.prefix_items = [self.node(child, base) for child in _sequence(prefix)]
        if rest is not None:
            node.items = self.node(rest, base)
        if "contains" in raw:
            least = _count(raw.get("minContains"))
            most = _count(raw.get("maxContains"))
            node.contains = (self.node(raw["contains"], base), 1 if least is None else least, most)

    def _read_logic(self, node: Node, raw: dict[str, Any], base: str) -> None:
        node.all_of = [self.node(part, base) for part in _sequence(raw.get("allOf"))]
        if isinstance(raw.get("$ref"), str):
            node.all_of.append(self.node(self._resolve(raw["$ref"], base), base))
        for keyword in ("anyOf", "oneOf"):
            if branches := _sequence(raw.get(keyword)):
                node.choices[keyword] = [self.node(branch, base) for branch in branches]
        if isinstance(raw.get("not"), dict | bool):
            node.negated = self.node(raw["not"], base)
        if isinstance(raw.get("if"), dict | bool):
            test, then, otherwise = (self.node(raw.get(keyword), base) for keyword in ("if", "then", "else"))
            node.condition = (test, then, otherwise)
