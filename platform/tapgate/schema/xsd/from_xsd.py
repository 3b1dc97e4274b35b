"""The description of an element that xmlschema has read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from tapgate.schema import types as t
from tapgate.schema.description import CONTENT, NO_DEFAULT, Array, FieldShape, Leaf, Map, RecordShape, Shape
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.schema.xsd.scalars import XS, doc_of, simple_leaf, text_reader

MARKUP = Leaf(t.Text(), spelling="markup")
_TEXT = Leaf(t.Text())
_OTHER_ATTRIBUTES = FieldShape("other_attributes", Map(_TEXT), required=False, place="other attributes")
_XSI_TYPE = "{http://www.w3.org/2001/XMLSchema-instance}type"
_UNPARSED = "The entire element content, unparsed."
_NAMESPACE = "ns"


@dataclass(frozen=True)
class Occurrence:
    element: Any
    least: float
    most: float


def describe_element(element: Any, exact: bool = False, roomy: bool = False) -> RecordShape:
    """Describe an element as a record.

    An element with simple content becomes a record of one field. `exact` and `roomy` are `simple_leaf`'s.
    """
    describer = _XsdDescriber(element, exact, roomy)
    try:
        shape = describer.shape(element)
        describer.finish()
    except RecursionError:
        raise SchemaError("its groups are nested too deeply") from None
    if isinstance(shape, RecordShape):
        return shape
    default = _default(element, shape)
    place: Any = "markup" if shape is MARKUP else "text"
    content = FieldShape(CONTENT, shape, nullable=element.nillable, place=place, if_empty=default)
    return RecordShape(element.local_name, doc_of(element), [content], describer.namespace)


def children(type_: Any) -> dict[str, Occurrence]:
    """Return the elements that a type may hold, by tag. A wildcard has the tag `*`."""
    return _occurrences(type_.content) if type_.is_complex() and not type_.has_simple_content() else {}


def _occurrences(particle: Any) -> dict[str, Occurrence]:
    if particle.max_occurs == 0:
        return {}
    if hasattr(particle, "model"):
        found = _joined([_occurrences(part) for part in particle], particle.model == "choice")
    elif particle.name is None:
        found = {"*": Occurrence(particle, 1, 1)}
    else:
        head = particle.ref if particle.ref is not None else particle
        stand_ins = [substitute for substitute in (particle, *head.iter_substitutes()) if not substitute.abstract]
        found = _joined([{substitute.name: Occurrence(substitute, 1, 1)} for substitute in stand_ins], True)
    most = particle.max_occurs or math.inf
    return {tag: Occurrence(it.element, it.least * particle.min_occurs, it.most * most) for tag, it in found.items()}


def _joined(parts: list[dict[str, Occurrence]], is_choice: bool) -> dict[str, Occurrence]:
    by_tag: dict[str, list[Occurrence]] = {}
    for part in parts:
        for tag, occurrence in part.items():
            by_tag.setdefault(tag, []).append(occurrence)
    joined = {}
    for tag, found in by_tag.items():
        least, most = [occurrence.least for occurrence in found], [occurrence.most for occurrence in found]
        if is_choice:
            joined[tag] = Occurrence(found[0].element, min(least) if len(found) == len(parts) else 0, max(most))
        else:
            joined[tag] = Occurrence(found[0].element, sum(least), sum(most))
    return joined


def _default(declared: Any, shape: Shape) -> Any:
    text = declared.default if declared.default is not None else declared.fixed
    if text is None or not isinstance(shape, Leaf):
        return NO_DEFAULT
    try:
        return text_reader(shape)(text)
    except ValueError as error:
        raise SchemaError(f"the default of {declared.local_name} is wrong: {error}") from None


class _XsdDescriber:
    def __init__(self, root: Any, exact: bool, roomy: bool) -> None:
        self.namespace = _NAMESPACE if root.target_namespace else ""
        self._exact, self._roomy = exact, roomy
        self._records: dict[tuple[Any, ...], RecordShape] = {}
        self._waiting: list[tuple[RecordShape, Any, bool]] = []  # a queue, as chains of types can be long
        self._derived: dict[int, list[Any]] = {}
        for type_ in root.maps.types.values():
            if type_.is_complex() and type_.derivation == "extension" and not type_.name.startswith(XS):
                base = type_
                while (base := base.base_type) is not None and base.name != f"{XS}anyType":
                    self._derived.setdefault(id(base), []).append(type_)

    def finish(self) -> None:
        for record, element, nillable in self._waiting:
            record.members = _distinct(list(self._members(element, nillable)))

    def shape(self, element: Any) -> Shape:
        type_ = element.type
        if type_.is_simple():
            return self._leaf(type_, element.local_name)
        has_attributes = any(relative.attributes for relative in self._family(type_))
        if not has_attributes and type_.has_simple_content():
            return self._leaf(type_.content, element.local_name)
        if not has_attributes and _is_mixed(type_):
            return MARKUP
        nillable = element.nillable and has_attributes  # a nil element keeps its attributes
        key = (id(type_), nillable, element.default, element.fixed)
        if key not in self._records:
            name = element.local_name if (type_.name or XS).startswith(XS) else type_.local_name
            self._records[key] = RecordShape(name, doc_of(type_) or _element_doc(element), namespace=self.namespace)
            self._waiting.append((self._records[key], element, nillable))
        return self._records[key]

    def _leaf(self, simple: Any, name: str) -> Leaf:
        return simple_leaf(simple, name, self._exact, self._roomy)

    def _family(self, type_: Any) -> list[Any]:
        """List a type and its extensions.

        With `xsi:type` a document may choose any of them, so their fields join its own.
        """
        return [type_, *self._derived.get(id(type_), ())]

    def _members(self, element: Any, nillable: bool) -> Iterator[FieldShape]:
        family = self._family(element.type)
        yield from self._attributes(family)
        if len(family) > 1:
            yield FieldShape("xsi_type", _TEXT, required=False, place="attribute", tag=_XSI_TYPE)
        by_type = [children(relative) for relative in family]
        held = _joined(by_type, True)
        if element.type.has_simple_content():
            leaf = self._leaf(element.type.content, element.local_name)
            yield FieldShape(CONTENT, leaf, nullable=nillable, place="text", if_empty=_default(element, leaf))
        elif "*" in held or any(map(_is_mixed, family)):
            doc = _UNPARSED if "*" in held else None
            yield FieldShape(CONTENT, MARKUP, required=False, nullable=True, doc=doc, place="markup")
        else:
            for tag, occurrence in held.items():
                rivals = [] if tag in by_type[0] else [it[tag].element for it in by_type if tag in it]
                yield self._child(occurrence, occurrence.least > 0 and not nillable, rivals)

    def _common(self, declared: Any, rivals: list[Any]) -> Shape:
        """Find one shape for a name that several extensions add.

        Extensions of one type may each add the same name with a type of its own. Text holds them all.
        """
        shape = self.shape(declared)
        if all(rival.type is declared.type for rival in rivals):
            return shape
        shapes = [self.shape(rival) for rival in rivals]
        if all(isinstance(rival_shape, Leaf) and rival_shape is not MARKUP for rival_shape in shapes):
            return shape if shapes.count(shape) == len(shapes) else _TEXT
        content = FieldShape(CONTENT, MARKUP, required=False, nullable=True, doc=_UNPARSED, place="markup")
        return RecordShape(declared.local_name, None, [_OTHER_ATTRIBUTES, content], self.namespace)

    def _attributes(self, family: list[Any]) -> Iterator[FieldShape]:
        declared = {tag: declaration for type_ in reversed(family) for tag, declaration in type_.attributes.items()}
        for tag in dict.fromkeys(tag for type_ in family for tag in type_.attributes):
            if tag is not None and (attribute := declared[tag]).use != "prohibited":
                leaf = self._leaf(attribute.type, attribute.local_name)
                is_own = tag in family[0].attributes
                rivals = (
                    []
                    if is_own
                    else [relative.attributes[tag].type for relative in family if tag in relative.attributes]
                )
                if any(self._leaf(rival, attribute.local_name) != leaf for rival in rivals):
                    leaf = _TEXT
                yield FieldShape(
                    attribute.local_name,
                    leaf,
                    required=is_own and attribute.use == "required",
                    default=_default(attribute, leaf) if is_own and attribute.fixed is None else NO_DEFAULT,
                    doc=doc_of(attribute),
                    place="attribute",
                    tag=tag,
                )
        if None in declared:
            yield _OTHER_ATTRIBUTES

    def _child(self, found: Occurrence, required: bool, rivals: list[Any]) -> FieldShape:
        element = found.element
        shape = self._common(element, rivals)
        is_agreed = all((it.default, it.fixed) == (element.default, element.fixed) for it in rivals)
        default = _default(element, shape) if is_agreed else NO_DEFAULT
        nillable = any(candidate.nillable for candidate in (element, *rivals))
        member = FieldShape(
            element.local_name, shape, required, doc=_element_doc(element), tag=element.name, if_empty=default
        )
        if found.most > 1:
            return replace(member, shape=Array(shape, nillable), default=[])
        return replace(member, nullable=nillable, default=default if element.fixed is None else NO_DEFAULT)


def _is_mixed(type_: Any) -> bool:
    base = type_.base_type if type_.derivation == "extension" else None
    if base is not None and base.is_complex() and not base.mixed and children(base):
        return False  # an extension cannot add text between its base's elements
    return bool(type_.mixed and not type_.has_simple_content())


def _element_doc(element: Any) -> str | None:
    return doc_of(element) or (doc_of(element.ref) if element.ref is not None else None)


def _distinct(members: list[FieldShape]) -> list[FieldShape]:
    """Give the members distinct names. Of several with one name, the content or the first element keeps it."""
    spoken_for, taken = {member.name for member in members}, set()
    for index, member in sorted(enumerate(members), key=lambda numbered: "attribute" in numbered[1].place):
        if member.name in taken:
            name = next(name for turn in count(2) if (name := f"{member.name}_{turn}") not in spoken_for)
            original = f"@{member.tag}" if member.place == "attribute" else member.tag
            members[index] = replace(member, name=name, original=original or None)
            spoken_for.add(name)
        taken.add(member.name)
    return members
